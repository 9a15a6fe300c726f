"""Fit an ordinary Pyro model across sites that cannot pool their data."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from pyrofed.public import *  # noqa: F403
else:
    # Importing torch takes seconds, which commands such as `pyrofed --help` must not pay.
    def __getattr__(name: str) -> object:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if _find_spec(f"{__name__}.{name}"):
                return _import_module(f"{__name__}.{name}")
            extras = _import_module("pyrofed.support.extras")
            with extras.collector_paused():
                extras.check_install()
                public = _import_module("pyrofed.public")
            if name in (*public.__all__, "__all__"):
                return getattr(public, name)
        raise AttributeError(f"module 'pyrofed' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*_import_module("pyrofed.public").__all__, "__version__"]
