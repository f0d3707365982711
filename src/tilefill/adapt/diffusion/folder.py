"""An adapter's folder. Until training ends it also holds the training text and the last checkpoint."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tilefill.errors import InvalidOption
from tilefill.files import read_json, write_atomically
from tilefill.loading.packing import check_new_folder

_VERSION = 1


class AdapterFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._work = path, path / "training"
        self.text, self.checkpoint = self._work / "text", self._work / "checkpoint.pt"
        self._record = self._work / "run.json"

    def check(self, settings: Mapping[str, Any] | None = None) -> None:
        """It must be new, or hold an unfinished run with these settings."""
        if not self._record.exists():
            check_new_folder(self.path)
            return
        record = read_json(self._record)
        if record.get("version") != _VERSION:
            raise InvalidOption(f"{self.path} was begun by a newer tilefill; upgrade this one, or name a new folder")
        for name, value in (settings or {}).items():
            if record.get(name) != value:
                raise InvalidOption(
                    f"{self.path} holds an unfinished run with another {name}; give the same to resume it, "
                    "or name a new folder"
                )

    @contextmanager
    def training(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Holds the folder for one process, and clears away the working files if the run reaches its end."""
        self.check(settings)
        write_atomically(self._record, json.dumps({"version": _VERSION, **settings}))
        try:
            with FileLock(self._work / "lock", timeout=0):
                yield
        except Timeout:
            raise InvalidOption(f"another process is training in {self.path}; stop it, or name a new folder") from None
        shutil.rmtree(self._work, ignore_errors=True)
