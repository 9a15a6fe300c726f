"""`Page`: sections as one HTML file, which needs nothing beside it and runs nothing."""

from __future__ import annotations

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pyrofed.errors import require
from pyrofed.io.atomic import FilePath, write_atomically
from pyrofed.io.private import OPEN_FILE, PRIVATE_FILE
from pyrofed.reports.blocks import Block, Code, Section

#: What HTML and SVG cannot hold, and the marks that turn the text after them around.
UNSHOWN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


@dataclass(frozen=True, repr=False)
class Page:
    """One self-contained HTML page. A notebook shows it in a frame."""

    #: The whole of it.
    html: str
    #: Whether only its owner may read the saved file.
    is_private: bool = False

    def save(self, path: FilePath) -> None:
        """Write it to a file whose name ends in .html."""
        check_name(path)
        mode = PRIVATE_FILE if self.is_private else OPEN_FILE
        write_atomically(path, self.html.encode(), "report", mode)

    def __repr__(self) -> str:
        return f"Page of {len(self.html):,} characters"

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 40rem; border: 1px solid #ccc"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'


def check_name(path: FilePath) -> None:
    """So a slip cannot put a page in the place of rows, a key or a result."""
    require(
        Path(path).suffix.lower() in (".html", ".htm"),
        f"The name of a report must end in .html, unlike {str(path)!r}.",
    )


def render(subject: str, title: str, opening: Sequence[Block], sections: Sequence[Section]) -> str:
    page = _template().render(subject=subject, title=title, opening=opening, sections=sections)
    return _shown(page)


@cache
def _template() -> Any:
    import jinja2  # it is slow to import, and only pages need it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pyrofed.reports", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["code"] = _is_code
    environment.filters["image"] = _image
    return environment.get_template("page.html")


def _is_code(text: Any) -> bool:
    return isinstance(text, Code)


def _image(svg: str) -> str:
    """A browser keeps an image apart from its page, whatever the image holds."""
    return f"data:image/svg+xml;base64,{base64.b64encode(_shown(svg).encode()).decode()}"


def _shown(text: str) -> str:
    return UNSHOWN.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))
