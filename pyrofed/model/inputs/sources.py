"""Data whose rows become dense tensors only as they are needed: datasets and sparse matrices."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils import data as torch_data

from pyrofed.errors import DataError, PyrofedError
from pyrofed.gaussians.global_seeds import seeded
from pyrofed.gaussians.noise import derive_seed
from pyrofed.io.records import tensors_in
from pyrofed.support.dtypes import default_dtype

#: A prediction gets a sparse matrix as a dense one up to this many numbers, and loads about
#: this many of a dataset at a time.
DENSE_PREDICTION = 2**24
#: A part is tried again with fewer rows, and a model that squeezes its output may not run on one.
LEAST_PART = 3
#: A method that takes all rows at once refuses a larger sparse matrix: 1 GB in float64.
DENSE_FIT = 2**27
#: The rows that are loaded twice, to see whether a dataset's transforms are random.
COMPARED_ROWS = 256


class RowSource(ABC):
    """One client's rows. What it gives is a mapping or a tuple of arguments, as users' data is."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: np.ndarray) -> Any:
        """The same rows in the same order always give the same values."""

    @abstractmethod
    def for_fit(self) -> Any:
        """All rows, for a method that takes no minibatches."""

    def for_prediction(self) -> Any:
        return self.take(np.arange(len(self)))

    @cached_property
    def parts(self) -> list[np.ndarray]:
        """The rows that a prediction or a score loads together."""
        return [np.arange(len(self))]

    @property
    def is_plain(self) -> bool:
        """Whether holding all its rows as tensors would lose nothing but memory."""
        return False


def row_source(data: Any, owner: str) -> RowSource | None:
    """None for data that is in dense arrays already."""
    if isinstance(data, torch_data.DataLoader | torch_data.Dataset):
        return DatasetRows.of(data, owner)
    data = (data,) if _is_sparse(data) else data
    values = data.values() if isinstance(data, Mapping) else data if type(data) is tuple else ()
    return SparseRows.of(data, owner) if any(map(_is_sparse, values)) else None


@dataclass(frozen=True, eq=False)
class DatasetRows(RowSource):
    dataset: Any
    collate: Callable[[list[Any]], Any]
    owner: str

    @classmethod
    def of(cls, data: Any, owner: str) -> DatasetRows:
        loader = data if isinstance(data, torch_data.DataLoader) else torch_data.DataLoader(data)
        dataset = loader.dataset
        if isinstance(dataset, torch_data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise DataError(f"The dataset of {owner} needs `__len__` and `__getitem__`.")
        usual = (torch_data.SequentialSampler, torch_data.RandomSampler)
        is_usual = type(loader.sampler) in usual and len(loader.sampler) == len(dataset)  # type: ignore[arg-type]
        if not is_usual or loader.batch_size is None:
            raise DataError(
                f"The DataLoader of {owner} chooses its own rows or batches, but pyrofed draws the "
                "minibatches. To use only some rows, give it a `torch.utils.data.Subset`."
            )
        if not len(dataset):
            raise DataError(f"The data of {owner} has no rows. Leave that client out.")
        return cls(dataset, loader.collate_fn, owner)

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, index: np.ndarray, turn: int = 0) -> Any:
        """Another ``turn`` gives other random transforms."""
        rows = index.tolist()
        seed = derive_seed("transforms", self.owner, turn, repr(rows))
        try:
            # Transforms are written for torch's own defaults, and not for those of a fit.
            with seeded(seed, None), default_dtype(torch.float32), torch.device("cpu"):
                batch = self.collate([self.dataset[row] for row in rows])
        except PyrofedError:
            raise
        except Exception as error:  # its message may quote data, so is only chained
            raise DataError(
                f"Loading rows of {self.owner} raised {type(error).__name__}; see above. Rows of "
                "unequal length need a `DataLoader(dataset, collate_fn=...)` that pads them."
            ) from error
        return _as_arguments(batch) if isinstance(batch, Mapping | list | tuple) else (batch,)

    def for_fit(self) -> Any:
        if self._is_random:
            raise DataError(
                f"The dataset of {self.owner} gives other values each time, which only a method "
                "on minibatches can use. Pass `method=pyrofed.IVONADMM()`."
            )
        return self.take(np.arange(len(self)))

    @cached_property
    def parts(self) -> list[np.ndarray]:
        rows = np.arange(len(self))
        size = sum(tensor.numel() for tensor in tensors_in(self.take(rows[:1])))
        parts = min(math.ceil(len(self) * size / DENSE_PREDICTION), len(self) // LEAST_PART)
        return np.array_split(rows, max(1, parts))

    @property
    def is_plain(self) -> bool:
        alone = (tensors_in(self.take(row[None])) for row in self._compared)
        shapes = {tuple(tensor.shape for tensor in tensors) for tensors in alone}
        return len(shapes) == 1 and not self._is_random

    @property
    def _compared(self) -> np.ndarray:
        count = min(len(self), COMPARED_ROWS)
        return np.arange(count) * len(self) // count

    @cached_property
    def _is_random(self) -> bool:
        for index in np.array_split(self._compared, min(len(self), 8)):
            pairs = zip(*(tensors_in(self.take(index, turn)) for turn in (0, 1)), strict=True)
            if not all(a.shape == b.shape and a.allclose(b, 0, 0, True) for a, b in pairs):
                return True
        return False


def _as_arguments(batch: Any) -> Any:
    """A collated list holds positional arguments, and a tokenizer's mapping is no plain dict."""

    def plain(value: Any) -> Any:
        return {k: plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value

    return plain(batch) if isinstance(batch, Mapping) else tuple(map(plain, batch))


@dataclass(frozen=True, eq=False)
class SparseRows(RowSource):
    #: A mapping or a tuple of arguments, in which each sparse matrix is in scipy's CSR form.
    data: Any
    rows: int
    owner: str

    @classmethod
    def of(cls, data: Any, owner: str) -> SparseRows:
        values = data.values() if isinstance(data, Mapping) else data
        shapes = [value.shape for value in values if _is_sparse(value)]
        if any(len(shape) != 2 or shape[0] != shapes[0][0] or not shape[0] for shape in shapes):
            raise DataError(
                f"Each sparse argument of {owner} must be a matrix with a row for each of its "
                f"rows, but they have the shapes {[tuple(shape) for shape in shapes]}."
            )
        converted = _map_arguments(lambda value: _csr(value) if _is_sparse(value) else value, data)
        return cls(converted, shapes[0][0], owner)

    def __len__(self) -> int:
        return self.rows

    def take(self, index: np.ndarray) -> Any:
        def rows_of(value: Any) -> Any:
            if _is_sparse(value):
                return torch.from_numpy(value[index].toarray())
            if isinstance(value, Mapping):
                return _map_arguments(rows_of, value)
            shape = getattr(value, "shape", ())
            if not (shape or isinstance(value, list)):
                return len(index) if type(value) is int and value == self.rows else value
            if len(value) != self.rows:
                return value
            if isinstance(value, pd.Series | pd.DataFrame):
                return value.iloc[index]
            return [value[row] for row in index] if isinstance(value, list) else value[index]

        return _map_arguments(rows_of, self.data)

    def for_fit(self) -> Any:
        if self._numbers > DENSE_FIT:
            raise DataError(
                f"This method needs all rows of {self.owner} at once, and their sparse matrix has "
                f"{self._numbers:,} entries. Use one that takes minibatches: `IVONADMM()` or "
                "`FedCEF(batch_size=...)`."
            )
        return self.take(np.arange(self.rows))

    def for_prediction(self) -> Any:
        if self._numbers <= DENSE_PREDICTION:
            return self.take(np.arange(self.rows))
        return _map_arguments(lambda value: _coo(value) if _is_sparse(value) else value, self.data)

    @property
    def _numbers(self) -> int:
        values = self.data.values() if isinstance(self.data, Mapping) else self.data
        return sum(self.rows * value.shape[1] for value in values if _is_sparse(value))


def _is_sparse(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided
    return hasattr(type(value), "tocsr")  # without the time that importing scipy.sparse takes


def _map_arguments(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: function(value) for key, value in data.items()}
    return tuple(map(function, data))


def _csr(matrix: Any) -> Any:
    """Counts become floats, since a layer multiplies them."""
    import scipy.sparse

    if isinstance(matrix, Tensor):
        entries = matrix.detach().cpu().to_sparse_coo().coalesce()
        matrix = scipy.sparse.coo_array((entries.values(), entries.indices()), entries.shape)
    matrix = scipy.sparse.csr_array(matrix)
    return matrix if matrix.dtype == np.float64 else matrix.astype(np.float32, copy=False)


def _coo(matrix: Any) -> Tensor:
    entries = matrix.tocoo()
    places = torch.from_numpy(np.stack([entries.row, entries.col])).long()
    return torch.sparse_coo_tensor(places, entries.data, matrix.shape, check_invariants=True)
