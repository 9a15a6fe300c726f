"""One column's cells as numbers, truth values, dates or labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd

from pyrofed.dictionary.spelling import INVISIBLE, ascii_key, label_key
from pyrofed.tables.formats.cells import MISSING, Cells
from pyrofed.tables.messages import quote
from pyrofed.tables.options import TableOptions
from pyrofed.tables.values.dates import OPEN_ORDER, date_readings
from pyrofed.tables.values.numbers import MARKS, NUMBER, narrowed, parse_numbers

#: Text with more distinct values than this is not a category, and its spelling is not checked.
MOST_LABELS = 10_000
#: This many distinct texts show whether a column holds mostly dates.
DATES_TRIED = 1000


@dataclass(frozen=True)
class Column:
    values: pd.Series
    #: Why the values may be wrong. It becomes an error only if the model uses this column.
    doubt: str | None = None
    #: Another possible reading. There is no error if `prepare` gives the same result on both.
    other: pd.Series | None = None
    #: Whether the user has asked for its text as it is spelled, with --text.
    as_spelled: bool = False
    #: If the values are codes that the file gives labels: label → code, and the column of labels.
    codes: Mapping[str, str] = field(default_factory=dict)
    labelled: Column | None = None


@dataclass(frozen=True)
class Conventions:
    """What the file, the user and the model file say about cells."""

    cells: Cells
    options: TableOptions
    #: The text that the model file spells out. A cell that equals one is meant as that text.
    words: Collection[str] = ()
    #: Whether a data dictionary says that the column holds numbers, so that nothing is guessed.
    holds_numbers: bool = False


def interpret(raw: pd.Series, conventions: Conventions, as_text: bool = False) -> Column:
    """``raw`` is indexed by row number. Text is worked on once for each distinct value."""
    if _holds_arrays(raw) or (raw.dtype.kind in "bMm" and not as_text):
        return Column(raw)
    if raw.dtype.kind in "iuf" and not as_text:
        return _finite(raw, conventions)
    codes, distinct = pd.factorize(raw)
    texts = _texts(narrowed(pd.Series(distinct)))
    marks = {"", *conventions.options.missing}
    if not as_text:
        marks |= MISSING - set(conventions.words)
    texts = texts[~texts.isin(marks)]
    reading = (
        Column(texts) if as_text else _Distinct(texts, distinct, raw, codes, conventions).read()
    )

    def spread(values: pd.Series) -> pd.Series:
        if values.dtype == bool and (len(values) < len(distinct) or (codes < 0).any()):
            values = values.astype(float)
        full = values.reindex(range(len(distinct))).array
        return pd.Series(full.take(codes, allow_fill=True), index=raw.index)

    values = spread(reading.values)
    if values.dtype.kind == "f" and reading.doubt is None:
        return _finite(values, conventions)
    other = None if reading.other is None else spread(reading.other)
    return Column(values, reading.doubt, other, as_text)


def _holds_arrays(cells: pd.Series) -> bool:
    """Parquet can have a list or a record in each cell."""
    row = cells.first_valid_index() if cells.dtype == object else None
    return row is not None and isinstance(cells[row], (np.ndarray, list, dict, bytes))


def _texts(cells: pd.Series) -> pd.Series:
    texts = cells.astype(str)
    if not texts.str.contains(r"[^\x00-\x7f]").any():
        return texts.str.strip()
    return texts.str.normalize("NFC").str.strip().str.strip(INVISIBLE)


def _finite(values: pd.Series, conventions: Conventions) -> Column:
    if conventions.options.missing:
        marks = pd.Series(conventions.options.missing).str.replace(",", ".")
        values = values.mask(values.isin(pd.to_numeric(marks, errors="coerce")))
    endless = values.index[np.isinf(values.to_numpy())]
    return Column(narrowed(values), f"is infinite in row {endless[0]}." if len(endless) else None)


class _Distinct:
    """The distinct texts of a column, indexed by their code."""

    def __init__(
        self,
        texts: pd.Series,
        distinct: pd.Index,
        raw: pd.Series,
        codes: np.ndarray,
        conventions: Conventions,
    ) -> None:
        self.texts = texts
        self.rows = raw.index
        self.codes = codes
        self.conventions = conventions
        self.counts = pd.Series(np.bincount(codes[codes >= 0]))[texts.index]
        # A workbook's numbers are numbers already, whatever mark its text cells use.
        mixed = distinct if distinct.dtype == object else ()
        typed = {k: v for k, v in enumerate(mixed) if isinstance(v, (Real, Decimal))}
        self.typed = pd.Series(typed, dtype=object).astype(float).reindex(texts.index)

    def read(self) -> Column:
        if self.texts.empty:
            return Column(self.typed)
        if self.texts.head(9).str.lower().isin(["true", "false"]).all():
            truth = self.texts.str.lower().map({"true": True, "false": False})
            if truth.notna().all():
                return Column(truth.astype(bool))
        if self.conventions.holds_numbers:
            return self._numbers() or Column(self.texts)
        return self._numbers() or self._dates() or self._labels()

    def _cell(self, code: int) -> str:
        return f"{quote(self.texts[code])} in row {self.rows[np.argmax(self.codes == code)]}"

    def _numbers(self) -> Column | None:
        if not self.texts.str.fullmatch(NUMBER).any() and self.typed.isna().all():
            return None
        stated = self.conventions.options.decimal
        marks = [stated] if stated else MARKS
        readings = {m: self.typed.fillna(parse_numbers(self.texts, m)) for m in marks}
        known = pd.concat(readings, axis=1).notna().any(axis=1)
        spelled = self.texts.isin(list(self.conventions.words))
        is_code = not known.all() and spelled[~known].all()
        if is_code or self.texts[spelled].str.match("0[0-9]").any():
            return None
        is_mostly_text = self.counts[known].sum() < self.counts[~known].sum()
        if is_mostly_text and not self.conventions.holds_numbers:
            return None
        whole = {mark: values for mark, values in readings.items() if values.notna().all()}
        if not whole:
            return self._unreadable(max(readings.values(), key=pd.Series.count), known)
        first, *rest = whole.values()
        if not rest or first.equals(rest[0]):
            return Column(first)
        return self._either_mark(whole)

    def _unreadable(self, best: pd.Series, known: pd.Series) -> Column:
        if known.all():
            cell = self._cell(best.isna().idxmax())
            return Column(best, f"mixes decimal points and decimal commas: it has {cell}.")
        as_text = "" if self.conventions.holds_numbers else ", or --text if the column is text"
        return Column(
            best,
            f"has {self._cell((~known).idxmax())}, which is not a number. Correct it, or use "
            f"--missing if it marks a missing value or --skip-row if the row is not data{as_text}.",
        )

    def _either_mark(self, readings: dict[str, pd.Series]) -> Column:
        """Every cell reads both ways, as 1,234 does. The rest of the file may settle it."""
        differs = readings["."] != readings[","]
        mark = self.conventions.cells.decimal
        is_decimal = mark is not None and mark in self.texts[differs.idxmax()]
        if mark is not None and (is_decimal or self.conventions.cells.groups_thousands):
            return Column(readings[mark])
        return Column(
            readings["."],
            f"has {self._cell(differs.idxmax())}, which could hold a decimal mark or a thousands "
            "separator. Name the decimal mark with --decimal . or --decimal ,",
        )

    def _dates(self) -> Column | None:
        readings = date_readings(self.texts, self.conventions.options.dates)
        if len(readings) == 1:
            return Column(readings[0])
        if readings:
            cell = self._cell((readings[0] != readings[1]).idxmax())
            doubt = f"has {cell}, which could have the day or the month first."
            return Column(readings[0], f"{doubt} Use --dates dmy or --dates mdy.")
        unclear = self.texts.head(DATES_TRIED).str.fullmatch(OPEN_ORDER)
        if unclear.mean() < 0.5:
            return None
        return Column(
            self.texts,
            f"has dates such as {self._cell(unclear.idxmax())}, but they do not all have one "
            "order and a full year. Write them as 2024-01-31, or use --text if `prepare` reads "
            "them.",
        )

    def _labels(self) -> Column:
        """Text, in doubt if `prepare` could take two spellings of one label for two labels."""
        texts = self.texts
        words = self.conventions.words
        if len(texts) > MOST_LABELS:
            return Column(texts)
        usual = {label_key(text): text for text in texts[self.counts.sort_values().index]}
        usual |= {label_key(word): word for word in words}
        respelled = texts.map(lambda text: text if text in words else usual[label_key(text)])
        differs = respelled != texts
        if not differs.any():
            return self._in_other_code_page() or Column(texts)
        code = differs.idxmax()
        where = "the model file has" if respelled[code] in words else "other rows have"
        return Column(
            texts,
            f"has {self._cell(code)}, where {where} {quote(respelled[code])}. Spell them alike, "
            "or use --text if they really differ.",
            respelled,
        )

    def _in_other_code_page(self) -> Column | None:
        """A doubt, if a label differs from the model file's only in letters that were assumed."""
        if not self.conventions.cells.assumed_encoding:
            return None
        texts = self.texts
        words = self.conventions.words
        absent = {ascii_key(word): word for word in sorted(set(words) - set(texts))}
        respelled = texts.map(lambda t: t if t in words else absent.get(ascii_key(t), t))
        differs = respelled != texts
        if not differs.any():
            return None
        code = differs.idxmax()
        return Column(
            texts,
            f"has {self._cell(code)} if it is read as Windows-1252, where the model file has "
            f"{quote(respelled[code])}. Name the file's encoding with --encoding.",
            respelled,
        )
