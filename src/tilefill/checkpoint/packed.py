"""A packed folder: a manifest, and one file of tiles. See docs/formats.md."""

import contextlib
import errno
import json
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilefill import host
from tilefill.checkpoint.recipe import packed_size
from tilefill.checkpoint.stored import unreadable
from tilefill.errors import CorruptFile, TilefillError, UnsupportedModel
from tilefill.files import cache_key, cache_root, read_json
from tilefill.graph.residency import ALIGNMENT
from tilefill.graph.spec import ModelSpec
from tilefill.progress import progress_bar, size_text
from tilefill.tiles.formats import FORMATS, Format
from tilefill.tiles.layout import Bytes, Tensor

MANIFEST, WEIGHTS = "tilefill.json", "weights.bin"
_FORMAT, _VERSION = "tilefill-packed", 1
_CHECKED_BYTES = 1 << 20
_CLOCK_TICK_NS = 20_000_000


@dataclass(frozen=True)
class Packed:
    spec: ModelSpec
    origin: str
    """Identifies what the weights were made from."""
    tensors: dict[str, Tensor]
    """Mapped, so they take no memory until they are read."""
    path: Path
    offsets: dict[str, int]


class Manifest(NamedTuple):
    spec: ModelSpec
    quant: str
    origin: str
    entries: dict[str, tuple[Format, int, int]]
    """Each tensor's format, offset and checksum."""


@contextlib.contextmanager
def new_folder(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Fill `scratch`, which then becomes `target` at once, or is removed if anything goes wrong."""
    scratch = scratch or target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        with contextlib.suppress(OSError):
            target.rmdir()  # Windows will not replace even an empty folder
        scratch.replace(target)
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check its permissions"
        raise TilefillError(f"cannot write {target}: {error.strerror}; {remedy} or use another folder") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_packed(
    folder: Path,
    spec: ModelSpec,
    quant: str,
    origin: str,
    formats: Mapping[str, Format],
    bands: Iterable[tuple[str, Bytes]],
) -> None:
    """`bands` streams each tensor's bytes in turn, so that memory stays small whatever the model's size."""
    total = packed_size(spec, formats)
    if total > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the weights take {size_text(total)} and {size_text(free)} is free")
    entries: dict[str, dict[str, Any]] = {}
    with (folder / WEIGHTS).open("wb") as file, progress_bar(f"Packing to {quant}", total) as advance:
        for name, band in bands:
            if name not in entries:
                file.write(bytes(-file.tell() % ALIGNMENT))
                entries[name] = {"format": formats[name].name, "offset": file.tell(), "crc32": 0}
            file.write(band.data)
            entries[name]["crc32"] = zlib.crc32(band.data, entries[name]["crc32"])
            advance(len(band))
        file.flush()
        os.fsync(file.fileno())
    model = {"spec": spec.to_json(), "quant": quant, "origin": origin, "tensors": entries}
    manifest = {"format": _FORMAT, "version": _VERSION, "crc32": json_checksum(model), "model": model}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def json_checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format") == _FORMAT and manifest.get("version") != _VERSION:
        raise UnsupportedModel(f"{path} has format version {manifest.get('version')!r}; upgrade tilefill to open it")
    model = manifest.get("model")
    if not isinstance(model, dict) or manifest.get("crc32") != json_checksum(model):
        raise CorruptFile(f"{path} is damaged or has been edited; copy or pack the model again")
    try:
        spec, stored = ModelSpec.from_json(model["spec"]), model["tensors"]
        listed = {name: stored[name] for name in spec.tensor_shapes()}
        entries = {name: (FORMATS[at["format"]], at["offset"], at["crc32"]) for name, at in listed.items()}
        return Manifest(spec, model["quant"], model["origin"], entries)
    except (KeyError, TypeError) as error:  # a sound checksum over fields that another release wrote
        raise UnsupportedModel(f"{path} has unknown or missing fields; upgrade tilefill, or pack again") from error


def open_packed(folder: Path) -> Packed:
    """Map the weights, after checking that they are the bytes that were written."""
    manifest, path = read_manifest(folder), folder / WEIGHTS
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise CorruptFile(f"cannot read {path} ({error}); copy or pack the model again") from error
    host.prefer_huge_pages(mapping)
    data, tensors = np.frombuffer(mapping, np.uint8), {}
    for name, shape in manifest.spec.tensor_shapes().items():
        format, start, _ = manifest.entries[name]
        if (end := start + format.packed_bytes(shape)) > len(data):
            raise CorruptFile(f"{path} is cut short inside {name}; copy or pack the model again")
        tensors[name] = Tensor(data[start:end], format, shape)

    # Any write changes the file's times, so a file that has passed once need not be read again.
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, manifest)
    stamp = cache_root() / "verified" / cache_key(identity)
    if not os.path.exists(stamp):  # noqa: PTH110 (unlike pathlib, it raises nothing for an unreadable cache)
        _verify(path, manifest, tensors)
        # File times are coarse: a write within the same tick as the last would leave them as they are.
        if abs(time.time_ns() - host.last_change_ns(status)) > _CLOCK_TICK_NS:
            with contextlib.suppress(OSError):
                stamp.parent.mkdir(parents=True, exist_ok=True)
                stamp.touch()
    offsets = {name: offset for name, (_, offset, _) in manifest.entries.items()}
    return Packed(manifest.spec, manifest.origin, tensors, path, offsets)


def _verify(path: Path, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    """By reading, since going through the mapping would make the whole file resident."""
    try:
        with path.open("rb") as file:
            for name, (_, offset, expected) in manifest.entries.items():
                file.seek(offset)
                checksum, size = 0, len(tensors[name].data)
                for done in range(0, size, _CHECKED_BYTES):
                    checksum = zlib.crc32(file.read(min(_CHECKED_BYTES, size - done)), checksum)
                if checksum != expected:
                    raise CorruptFile(f"{path} is damaged inside {name}; copy or pack the model again")
    except OSError as error:
        raise unreadable(path, error) from error
