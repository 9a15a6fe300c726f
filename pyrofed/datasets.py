"""The image data sets of federated benchmarks, from a folder or through torchvision."""

from __future__ import annotations

import gzip
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrofed.errors import FileError, require
from pyrofed.io.atomic import FilePath
from pyrofed.support.extras import import_extra

CACHE = Path("~/.cache/pyrofed")
CIFAR_SHAPE = (3, 32, 32)
_UNSIGNED_BYTES = b"\0\0\x08"

#: Pixels as bytes, (rows, channels, height, width), and labels.
Raw = tuple[np.ndarray, np.ndarray]


class Images(NamedTuple):
    """Images and their classes."""

    #: (rows, channels, height, width), in float32 from 0 to 1.
    x: Tensor
    #: The class of each row, in int64.
    y: Tensor


def load(name: str, folder: FilePath | None = None, train: bool = True) -> Images:
    """The training or the test part of "mnist", "fashion-mnist", "cifar-10" or "cifar-100".

    Args:
        name: The data set.
        folder: Where its files are: IDX files, gzipped or not, those of CIFAR's binary version,
            or an earlier download of torchvision's. With None, torchvision downloads it to
            ``~/.cache/pyrofed``.
        train: False gives the test part.

    Raises:
        FileError: A file is missing or damaged, or cannot be downloaded.
    """
    require(name in tuple(_SOURCES), f"`name` must be one of {list(_SOURCES)}, not {name!r}.")
    source = _SOURCES[name]
    root = Path(CACHE if folder is None else folder).expanduser()
    if folder is None or (root / source.subfolder).is_dir():
        pixels, labels = _by_torchvision(source.torchvision, root, train, download=folder is None)
    else:
        pixels, labels = source.read(root, train)
    return Images(
        torch.from_numpy(pixels.astype(np.float32, "C")).div_(255), torch.tensor(labels).long()
    )


def _by_torchvision(name: str, root: Path, train: bool, download: bool) -> Raw:
    kind = getattr(import_extra("torchvision.datasets", "vision"), name)
    try:
        dataset = kind(str(root), train=train, download=download)
    except (OSError, RuntimeError) as error:
        advice = " If you have its files, pass their `folder`." if download else ""
        raise FileError(
            f"torchvision cannot get {name} in {str(root)!r}: {error}{advice}"
        ) from error
    pixels = np.asarray(dataset.data)
    # It keeps colour images with their channels last, and grey ones without any.
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    return pixels, np.asarray(dataset.targets)


def _read_mnist(folder: Path, train: bool) -> Raw:
    part = "train" if train else "t10k"
    pixels = _read_idx(folder / f"{part}-images-idx3-ubyte", axes=3)
    labels = _read_idx(folder / f"{part}-labels-idx1-ubyte", axes=1)
    if len(pixels) != len(labels):
        raise FileError(f"{str(folder)!r} has {len(pixels)} images but {len(labels)} labels.")
    return pixels[:, None], labels


def _read_idx(path: Path, axes: int) -> np.ndarray:
    content = _content(path)
    header = 4 + 4 * axes
    shape = [int.from_bytes(content[start : start + 4]) for start in range(4, header, 4)]
    if content[:4] != _UNSIGNED_BYTES + bytes([axes]) or len(content) != header + math.prod(shape):
        raise FileError(f"{str(path)!r} is truncated, or is not an IDX file of bytes.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def _read_cifar(files: tuple[list[str], str], labels: int, folder: Path, train: bool) -> Raw:
    """Each record is ``labels`` bytes, of which the last is the class, and then the pixels."""
    size = labels + math.prod(CIFAR_SHAPE)
    parts = []
    for name in files[0] if train else [files[1]]:
        content = _content(folder / name)
        if not content or len(content) % size:
            raise FileError(f"{str(folder / name)!r} is truncated, or is not a binary CIFAR file.")
        parts.append(np.frombuffer(content, np.uint8).reshape(-1, size))
    records = np.concatenate(parts)
    return records[:, labels:].reshape(-1, *CIFAR_SHAPE), records[:, labels - 1]


def _content(path: Path) -> bytes:
    zipped = path.with_name(f"{path.name}.gz")
    try:
        return gzip.decompress(zipped.read_bytes()) if zipped.exists() else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"Cannot read {str(path)!r}, plain or gzipped: {error}.") from error


@dataclass(frozen=True)
class _Source:
    #: Its class there, and the folder that the class downloads to.
    torchvision: str
    subfolder: str
    read: Callable[[Path, bool], Raw]


_CIFAR_10_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)], "test_batch.bin"
_SOURCES = {
    "mnist": _Source("MNIST", "MNIST", _read_mnist),
    "fashion-mnist": _Source("FashionMNIST", "FashionMNIST", _read_mnist),
    "cifar-10": _Source("CIFAR10", "cifar-10-batches-py", partial(_read_cifar, _CIFAR_10_FILES, 1)),
    "cifar-100": _Source(
        "CIFAR100", "cifar-100-python", partial(_read_cifar, (["train.bin"], "test.bin"), 2)
    ),
}
