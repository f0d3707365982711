"""From a model's name to its configs and its weights, with adapters merged."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefill.checkpoint import hub, lora
from tilefill.checkpoint.safetensors import (
    GGUF_REMEDY,
    PICKLE_REMEDY,
    Tensor,
    read_tensors,
    refuse_other_formats,
    unreadable,
)
from tilefill.errors import CorruptFile, InvalidOption, ModelNotFound, UnsupportedModel
from tilefill.files import read_json

DEMO_NAME = "demo-diffusion"
DEMO_FOLDER = Path(__file__).parent.parent / "demo"

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_DIFFUSION_CONFIG = "diffusion_config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CONFIG_FILES = (_CONFIG, _GENERATION_CONFIG, _DIFFUSION_CONFIG, _INDEX, lora.CONFIG_FILE)
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class _Location:
    """A folder, or a hub snapshot whose small files have been fetched."""

    label: str
    folder: Path
    names: frozenset[str]
    snapshot: hub.Snapshot | None = None

    @property
    def is_adapter(self) -> bool:
        return lora.CONFIG_FILE in self.names

    def model_files(self) -> list[str]:
        """The names of the model's weight files; empty if it has no safetensors."""
        if _WEIGHTS in self.names:
            return [_WEIGHTS]
        if _INDEX in self.names:
            return _shard_names(self.folder / _INDEX)
        # Mistral's `consolidated` files repeat the weights under other tensor names.
        others = ("adapter_", "consolidated", ".")
        return sorted(name for name in self.names if name.endswith(".safetensors") and not name.startswith(others))

    def refuse_other_weights(self) -> None:
        """Explain a lack of safetensors by what is there instead."""
        for name in sorted(self.names):
            if name.endswith(".gguf"):
                raise UnsupportedModel(f"{self.label} has its weights as GGUF, {GGUF_REMEDY}")
            if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin":
                raise UnsupportedModel(f"{self.label} has its weights in a pickle ({name}), {PICKLE_REMEDY}")


class Checkpoint:
    """A base model and its adapters. Weight files are left alone until they are asked about."""

    def __init__(self, name: str, base: _Location, adapters: Sequence[_Location]) -> None:
        self.name = name
        self._base, self._adapters = base, adapters
        self.folders: tuple[Path, ...] = tuple(location.folder for location in (base, *adapters))
        self.config: dict[str, Any] = read_json(base.folder / _CONFIG)
        self.generation_config: dict[str, Any] = _read_last(self.folders[:1], _GENERATION_CONFIG) or {}
        self.diffusion_config: dict[str, Any] | None = _read_last(self.folders, _DIFFUSION_CONFIG)

    def fingerprint(self) -> str:
        """Changes whenever the merged weights might, without reading them."""
        digest = hashlib.sha256()
        for location, weight_files in self._weight_files:
            for name in (*sorted(location.names.intersection(_CONFIG_FILES)), *weight_files):
                path = location.folder / name
                try:
                    status = path.stat()
                except OSError as error:
                    raise unreadable(path, error) from error
                digest.update(ascii((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()[:32]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor's shape, once all headers and adapters have been checked."""
        return {name: tensor.shape for name, (tensor, _) in self._tensors.items()}

    def is_adapted(self, name: str) -> bool:
        _, deltas = self._tensors[name]
        return bool(deltas)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Consecutive rows of a tensor, with the adapters merged. Threads may call this together."""
        tensor, deltas = self._tensors[name]
        values = tensor.read(rows)
        for delta in deltas:
            with np.errstate(over="ignore", invalid="ignore"):
                values += delta.read(rows)
            if not np.isfinite(values).all():
                raise CorruptFile(f"merging {delta.up.path} makes {name} NaN or infinite; check its lora_alpha")
        return values

    @cached_property
    def _weight_files(self) -> list[tuple[_Location, list[str]]]:
        model_files = self._base.model_files()
        if not model_files:
            self._base.refuse_other_weights()
        for adapter in self._adapters:
            if lora.WEIGHTS_FILE not in adapter.names:
                adapter.refuse_other_weights()
        # With nothing better to go on, the usual name is the file to fetch or to report as missing.
        return [(self._base, model_files or [_WEIGHTS]), *((each, [lora.WEIGHTS_FILE]) for each in self._adapters)]

    @cached_property
    def _tensors(self) -> dict[str, tuple[Tensor, list[lora.Delta]]]:
        base, files = self._weight_files[0]
        tensors = read_tensors(base.folder / name for name in files)
        adapters = [lora.read_deltas(adapter.folder, tensors) for adapter in self._adapters]
        return {name: (tensor, [each[name] for each in adapters if name in each]) for name, tensor in tensors.items()}

    def _fetch_weights(self, before_download: Callable[["Checkpoint", int], None] | None) -> None:
        wanted = [(location.snapshot, names) for location, names in self._weight_files if location.snapshot]
        if before_download and any(snapshot.missing(names) for snapshot, names in wanted):
            before_download(self, sum(snapshot.download_size(names) for snapshot, names in wanted))
        for snapshot, names in wanted:
            snapshot.fetch(names, show_progress=True)


def open_checkpoint(
    name: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
    *,
    weights: bool = True,
    before_download: Callable[[Checkpoint, int], None] | None = None,
) -> Checkpoint:
    """Find a model on disk or on the hub. If `name` is itself an adapter, `adapter` stacks after it.

    `before_download` is given the checkpoint, with its configs, and the bytes of weights about to be fetched.
    """
    base, adapters = _with_base(_locate(name))
    if adapter is not None:
        extra = _locate(adapter)
        if not extra.is_adapter:
            raise InvalidOption(f"{extra.label} has no {lora.CONFIG_FILE}; give a PEFT LoRA folder as the adapter")
        adapters.append(extra)
    for location in adapters:
        lora.read_config(location.folder)  # Refuses other kinds of adapter before any weights move.
    checkpoint = Checkpoint(os.fspath(name), base, adapters)
    if weights:
        checkpoint._fetch_weights(before_download)
    return checkpoint


def _with_base(location: _Location) -> tuple[_Location, list[_Location]]:
    """Follow adapters down to the model under them. A folder may hold both."""
    adapters: list[_Location] = []
    while location.is_adapter:
        if any(location.folder == seen.folder for seen in adapters):
            raise CorruptFile(f"{location.label} is its own base; correct base_model_name_or_path in its config")
        adapters.insert(0, location)
        if _CONFIG in location.names and location.model_files():
            break
        try:
            location = _locate(lora.base_model(location.folder))
        except ModelNotFound as error:
            raise ModelNotFound(f"{location.label} needs its base model: {error}") from error
    if _CONFIG not in location.names:
        location.refuse_other_weights()
        if location.snapshot:
            location.snapshot.fetch([_CONFIG])  # Says whether the hub lacks it or is out of reach.
        raise ModelNotFound(f"{location.label} has no {_CONFIG}; give the folder that holds the model's own files")
    return location, adapters


def _locate(name: str | os.PathLike[str]) -> _Location:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InvalidOption(f"{name!r} does not name a model or adapter; give a folder or a hub id such as org/name")
    label = os.fspath(name)
    # Unlike pathlib, these raise nothing for an unknown ~user or a name too long to be a path.
    path = os.path.expanduser(label)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return _local(label, Path(path))
    if label == DEMO_NAME:
        return _local(label, DEMO_FOLDER)
    reference = hub.parse_reference(name) if isinstance(name, str) else None
    if reference is None:
        raise ModelNotFound(f"{label} does not exist; give a model's folder, a hub id such as org/name, or {DEMO_NAME}")
    if reference.quant:
        raise UnsupportedModel(f"{label} names a GGUF file, {GGUF_REMEDY}")
    snapshot = hub.Snapshot(reference)
    snapshot.fetch(file for file in (*_CONFIG_FILES, *_TEXT_FILES) if file in snapshot.names)
    return _Location(label, snapshot.folder, snapshot.names, snapshot)


def _local(label: str, path: Path) -> _Location:
    if path.is_file():
        refuse_other_formats(path)
        if path.suffix in _PICKLE_SUFFIXES:
            raise UnsupportedModel(f"{label} is a pickle, {PICKLE_REMEDY}")
        if path.suffix != ".safetensors":
            raise CorruptFile(f"{label} is not a model file; give the folder with {_CONFIG} and the safetensors files")
        # Taken before links are resolved: in the hub's cache, a file is a link out of its model's folder.
        path = path.parent
    try:
        return _Location(label, path.resolve(), frozenset(entry.name for entry in path.iterdir()))
    except OSError as error:
        raise ModelNotFound(f"cannot list {label} ({error.strerror}); give a folder that you can read") from error


def _read_last(folders: Sequence[Path], name: str) -> dict[str, Any] | None:
    return next((read_json(folder / name) for folder in reversed(folders) if (folder / name).exists()), None)


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names):
        raise CorruptFile(f"{index} has no weight_map of files in its own folder; download it again")
    return sorted(set(names))
