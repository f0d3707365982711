"""A model in GGUF, whether it is one file or split into several."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilefill.checkpoint.gguf.header import Header, read_header
from tilefill.checkpoint.gguf.tensor import GgufTensor
from tilefill.checkpoint.stored import FETCH_AGAIN, GGUF_SIGNATURE, read_bytes, refuse_lookalikes, signature
from tilefill.errors import CorruptFile

__all__ = ["Gguf", "GgufTensor", "is_gguf", "read_gguf"]

_PART, _PARTS, _TENSORS = "split.no", "split.count", "split.tensors.count"
_MAX_PARTS = 99_999
_SAME_SPLIT = "download all of the model's parts again, from one place"


@dataclass(frozen=True)
class Gguf:
    paths: tuple[Path, ...]
    """Every part, in order."""
    metadata: Mapping[str, Any]
    tensors: dict[str, GgufTensor]


def is_gguf(path: Path) -> bool:
    """By content, whatever its name."""
    return path.is_file() and signature(path).startswith(GGUF_SIGNATURE)


def read_gguf(path: Path) -> Gguf:
    """The whole model, given any one of its parts. No weights are read."""
    parts = _parts(_open(path))
    tensors: dict[str, GgufTensor] = {}
    for part in parts:
        for tensor in part.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CorruptFile(f"{part.path} repeats the tensor {tensor.name}; {FETCH_AGAIN}")
    return Gguf(tuple(part.path for part in parts), parts[0].metadata, tensors)


def _open(path: Path) -> Header:
    refuse_lookalikes(path)
    if not signature(path):
        if read_bytes(path, 0, 1):
            raise CorruptFile(f"{path} is a safetensors file, not GGUF; name it .safetensors and give its folder")
        raise CorruptFile(f"{path} is empty; {FETCH_AGAIN}")
    if not GGUF_SIGNATURE.startswith(read_bytes(path, 0, len(GGUF_SIGNATURE))):
        raise CorruptFile(f"{path} does not begin as a GGUF file does; {FETCH_AGAIN}")
    return read_header(path)


def _place(part: Header) -> tuple[int, int]:
    """Which part this is, from 1, and of how many."""
    # Merging leaves the keys in place, with a count of 0.
    index, count = part.metadata.get(_PART, 0), part.metadata.get(_PARTS, 0)
    if type(index) is not int or type(count) is not int or not 0 <= index < (count or 1) <= _MAX_PARTS:
        raise CorruptFile(f"{part.path} has an invalid {_PART} or {_PARTS}; {FETCH_AGAIN}")
    return index + 1, count or 1


def _parts(given: Header) -> list[Header]:
    place, count = _place(given)
    if count == 1:
        return [given]

    def ending(number: int) -> str:
        return f"-{number:05}-of-{count:05}.gguf"

    # Links stay unresolved: in the hub's cache, only a link has the part's name and its siblings.
    stem = given.path.name.removesuffix(ending(place))
    if stem == given.path.name:
        raise CorruptFile(
            f"{given.path} is part {place} of {count}; end its name in {ending(place)} and keep the others beside it"
        )
    parts = []
    for number in range(1, count + 1):
        path = given.path.with_name(stem + ending(number))
        if not path.is_file():
            raise CorruptFile(f"{path} is missing; download all {count} parts of the model into one folder")
        part = given if number == place else _open(path)
        if _place(part) != (number, count) or part.metadata.get(_TENSORS) != given.metadata.get(_TENSORS):
            raise CorruptFile(f"{path} is not part {number} of the same split as {given.path.name}; {_SAME_SPLIT}")
        parts.append(part)
    if (found := sum(len(part.tensors) for part in parts)) != given.metadata.get(_TENSORS):
        raise CorruptFile(f"the parts of {given.path} hold {found} tensors, unlike its {_TENSORS}; {_SAME_SPLIT}")
    return parts
