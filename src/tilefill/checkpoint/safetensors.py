"""Safetensors files: a checked header, then tensors read a few rows at a time.

The library's reader maps the whole file, which counts as resident memory, and cannot say what is wrong with one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefill.errors import CorruptFile, UnsupportedModel
from tilefill.files import parse_json

MAX_HEADER_BYTES = 100 << 20
FETCH_AGAIN = "delete it and download it again"
GGUF_REMEDY = "which is not supported yet; use the model's safetensors version"
PICKLE_REMEDY = "which can run code and is never loaded; convert the weights to safetensors"

_LENGTH_BYTES = 8
_STORAGE: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies in its file."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _STORAGE[self.dtype].itemsize

    def read(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Consecutive rows, in fresh memory. Each call opens the file itself, so threads share nothing."""
        count, *row_shape = self.shape or (1,)
        wanted = range(count)[rows]
        if wanted.step != 1:
            raise ValueError(f"rows must be consecutive, not {rows}")
        stored = np.empty((len(wanted), *row_shape), _STORAGE[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + wanted.start * math.prod(row_shape) * stored.itemsize)
                received = file.readinto(stored.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if received < stored.nbytes:
            raise CorruptFile(f"{self.path} shrank while {self.name} was being read; try again once it is complete")
        values: NDArray[np.float32]
        if self.dtype == "BF16":
            values = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        else:
            values = stored.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise CorruptFile(f"{self.path} has NaN or infinity in {self.name}; download or export it again")
        return values


def read_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """The tensors of a model's shards, once each file is known to hold exactly what its header says."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for tensor in _read_header(path):
            first = tensors.setdefault(tensor.name, tensor)
            if first is not tensor:
                raise CorruptFile(f"{tensor.name} is in both {first.path} and {path}; keep one model to a folder")
    return tensors


def refuse_other_formats(path: Path) -> None:
    """Name what a file really is, if it is one of the things that get mistaken for safetensors."""
    start = _read_bytes(path, 0, 64)
    # Any bytes can begin a real header's length, so look at what follows it before believing a signature.
    if start[4:9] == b"\0\0\0\0{":
        return
    if start.startswith(b"GGUF"):
        raise UnsupportedModel(f"{path} is a GGUF file, {GGUF_REMEDY}")
    if start.startswith((b"PK\x03\x04", b"\x80\x02\x8a", b"\x80\x04\x95")):
        raise UnsupportedModel(f"{path} is a zip archive or PyTorch pickle, {PICKLE_REMEDY}")
    if start.startswith(b"version https://git-lfs"):
        raise CorruptFile(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its repository")
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CorruptFile(f"{path} is a web page, not the weights; download from the /resolve/ link, not /blob/")


def unreadable(path: Path, error: OSError) -> CorruptFile:
    if isinstance(error, FileNotFoundError):
        return CorruptFile(f"{path} is missing; download the whole model again")
    return CorruptFile(f"cannot read {path} ({error.strerror}); check the file and its permissions")


def _read_bytes(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
    except OSError as error:
        raise unreadable(path, error) from error


def _read_header(path: Path) -> list[Tensor]:
    refuse_other_formats(path)
    file_size = path.stat().st_size

    def require(size: int, part: str) -> None:
        if file_size < size:
            raise CorruptFile(f"{path} is truncated: {size - file_size:,} bytes of {part} are missing; {FETCH_AGAIN}")

    require(_LENGTH_BYTES, "its header")
    length = int.from_bytes(_read_bytes(path, 0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise CorruptFile(
            f"{path} declares a header of {length:,} bytes, over the limit of 100 MiB, so it is damaged or not "
            f"safetensors; {FETCH_AGAIN}"
        )
    data_start = _LENGTH_BYTES + length
    require(data_start, "its header")
    try:
        header = parse_json(_read_bytes(path, _LENGTH_BYTES, length).decode(), str(path))
    except (UnicodeDecodeError, CorruptFile) as error:
        raise CorruptFile(f"{path} has no valid safetensors header; {FETCH_AGAIN}") from error
    if not isinstance(header, dict):
        raise CorruptFile(f"{path} has a header that lists no tensors; {FETCH_AGAIN}")

    tensors = [_tensor(path, data_start, name, entry) for name, entry in header.items() if name != "__metadata__"]
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset != end:
            raise CorruptFile(f"{path} has a gap or an overlap before {tensor.name}; {FETCH_AGAIN}")
        end += tensor.size
    require(end, "tensor data")
    if file_size > end:
        raise CorruptFile(f"{path} has {file_size - end:,} stray bytes after its last tensor; {FETCH_AGAIN}")
    return tensors


def _tensor(path: Path, data_start: int, name: str, entry: object) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if dtype not in _STORAGE:
                raise UnsupportedModel(
                    f"{path} stores {name} as {dtype}, and only BF16, F16 and F32 are supported; "
                    "use the unquantized model, which tilefill quantizes itself"
                )
            tensor = Tensor(name, path, dtype, tuple(shape), data_start + begin)
            if tensor.size == end - begin:
                return tensor
    raise CorruptFile(f"{path} gives an invalid type, shape or extent for {name}; {FETCH_AGAIN}")
