"""The record of a tasks run: JSON Lines, a header and then one line for each answer."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tilefill.errors import CorruptFile, InvalidOption, TilefillError
from tilefill.files import decode_text, parse_json

_FORMAT, _VERSION = "tilefill-eval", 1
_START_AFRESH = "give another --output"


@dataclass(frozen=True)
class Outcome:
    index: int
    """The task's place in its file, from 0."""
    prompt: str
    answer: str
    output: str
    correct: bool
    finish_reason: str
    output_tokens: int
    passes: int
    rows: int
    seconds: float
    """An equal share of its batch's time."""
    seed: int


class Journal:
    def __init__(self, path: Path, settings: Mapping[str, Any], fingerprint: str, *, resume: bool) -> None:
        """Checks the file and reads what it holds. Nothing is written until there is an answer to record."""
        self._path = path
        self._header = {"format": _FORMAT, "version": _VERSION, "tasks": fingerprint, "settings": settings}
        self._sound_bytes: int | None = None
        self.earlier: dict[int, Outcome] = {}
        if not path.exists():
            if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise InvalidOption(f"cannot write {path}: its folder is missing or read-only; {_START_AFRESH}")
        elif not path.is_file():
            raise InvalidOption(f"{path} is not a plain file; {_START_AFRESH}")
        elif not resume:
            raise InvalidOption(f"{path} already exists; add --resume to carry on with it, or {_START_AFRESH}")
        else:
            self._read(path.read_bytes())

    def append(self, outcomes: Sequence[Outcome]) -> None:
        records = [*([] if self._sound_bytes else [self._header]), *map(asdict, outcomes)]
        try:
            with self._path.open("xb" if self._sound_bytes is None else "ab") as file:
                file.truncate(self._sound_bytes or 0)  # drops a torn last line
                file.write(b"".join(map(_line, records)))
                file.flush()
                os.fsync(file.fileno())
                self._sound_bytes = file.tell()
        except OSError as cause:
            raise TilefillError(
                f"cannot write {self._path}: {cause.strerror}; check its permissions and the free space, then --resume"
            ) from None

    def _read(self, data: bytes) -> None:
        self._sound_bytes = data.rfind(b"\n") + 1
        if not self._sound_bytes and _line(self._header).startswith(data):
            return  # the run ended while it wrote the header
        header, *lines = decode_text(data[: self._sound_bytes], str(self._path)).split("\n")
        self._check_header(self._parsed(header))
        for number, line in enumerate(lines, 2):
            if not line.strip():
                continue
            record = self._parsed(line)
            if {key: type(value) for key, value in record.items()} != {f.name: f.type for f in fields(Outcome)}:
                raise CorruptFile(f"{self._path}, line {number}: not a recorded answer; delete that line and --resume")
            self.earlier[record["index"]] = Outcome(**record)

    def _parsed(self, line: str) -> dict[str, Any]:
        """Empty unless the line is a JSON object."""
        try:
            value = parse_json(line, str(self._path))
        except CorruptFile:
            return {}
        return value if isinstance(value, dict) else {}

    def _check_header(self, header: dict[str, Any]) -> None:
        path, now, then = self._path, json.loads(_line(self._header))["settings"], header.get("settings")
        if header.get("format") != _FORMAT or not isinstance(then, dict):
            raise InvalidOption(f"{path} was not written by tilefill eval; {_START_AFRESH}")
        if header.get("version") != _VERSION:
            raise InvalidOption(f"{path} has version {header.get('version')!r}, unknown here; {_START_AFRESH}")
        if header.get("tasks") != self._header["tasks"]:
            raise InvalidOption(f"{path} holds answers to other tasks; use the same --tasks, or {_START_AFRESH}")
        for key in now | then:
            if _set_part(now.get(key)) != _set_part(then.get(key)):
                raise InvalidOption(
                    f"{path} was made with {key} {json.dumps(then.get(key))}, not {json.dumps(now.get(key))}; "
                    f"use the same settings, or {_START_AFRESH}"
                )


def _set_part(setting: Any) -> Any:
    """Without unset keywords, so that one added since the file was written is no difference."""
    if not isinstance(setting, dict):
        return setting
    return {key: _set_part(value) for key, value in setting.items() if value is not None}


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
