"""Trees of tensors in files: safetensors, versioned, checksummed and written atomically."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pyrofed.errors import FileError
from pyrofed.io.atomic import FilePath, write_atomically
from pyrofed.io.records import flatten, unflatten


@dataclass(frozen=True)
class Format:
    #: What users call such a file.
    kind: str
    version: int
    #: The permissions of a new file, before the umask.
    mode: int

    def write(self, path: FilePath, tree: Any) -> None:
        """Whenever this is interrupted, ``path`` holds the old content or the new."""
        outline, tensors = flatten(tree)
        metadata = {
            "format": f"pyrofed {self.kind}",
            "version": str(self.version),
            "outline": outline,
            "sha256": digest(outline, tensors),
        }
        write_atomically(path, safetensors.torch.save(tensors, metadata), self.kind, self.mode)

    def read(self, path: FilePath) -> Any:
        name = repr(str(path))
        try:
            with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
                metadata = file.metadata() or {}
                self._check_header(name, metadata)
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise FileError(f"Cannot read the {self.kind} {name}: {error}.") from error
        except safetensors.SafetensorError as error:
            raise FileError(f"{name} is truncated, or is not a pyrofed {self.kind}.") from error
        if digest(metadata.get("outline", ""), tensors) != metadata.get("sha256"):
            raise FileError(f"{name} is damaged: its content does not match its checksum.")
        return unflatten(metadata["outline"], tensors)

    def _check_header(self, name: str, metadata: dict[str, str]) -> None:
        kind = metadata.get("format", "")
        version = metadata.get("version", "")
        if kind != f"pyrofed {self.kind}" or not version.isdigit():
            other = f"a {kind}, " if kind.startswith("pyrofed ") else ""
            raise FileError(f"{name} is {other}not a pyrofed {self.kind}.")
        if int(version) > self.version:
            raise FileError(
                f"{name} has format version {version}, which is newer than this pyrofed's "
                f"({self.version}). Upgrade pyrofed."
            )


def digest(outline: str, tensors: dict[str, Tensor]) -> str:
    """The SHA-256 of a flattened tree."""
    hashed = hashlib.sha256(outline.encode())
    for key, tensor in sorted(tensors.items()):
        hashed.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def is_tensor_file(path: FilePath) -> bool:
    """Whether it begins as safetensors does: with the length of its header, and then a brace."""
    with open(Path(path).expanduser(), "rb") as file:
        return file.read(9)[5:] == b"\0\0\0{"
