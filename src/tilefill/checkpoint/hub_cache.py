"""A repository's folder in the hub's own cache. Nothing here touches the network.

`blobs/` holds contents, `snapshots/COMMIT/` links to them by name, and `refs/` gives each branch's commit. `tilefill/`
is our addition: each commit's listing, and unfinished downloads.
"""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilefill.files import write_atomically

COMMIT = re.compile(r"[0-9a-f]{40}")
_PREFIX = "models--"


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser().absolute()


class Listing(NamedTuple):
    names: frozenset[str] = frozenset()
    has_subfolders: bool = False
    """Version 0.1 saved the top level alone."""


@dataclass(frozen=True)
class Storage:
    folder: Path

    @classmethod
    def of(cls, repo: str) -> "Storage":
        return cls(cache_folder() / f"{_PREFIX}{repo.replace('/', '--')}")

    @classmethod
    def holding(cls, path: Path) -> "Storage | None":
        """The repository in one of whose snapshots a path lies."""
        snapshots = (up for up in path.parents if up.name == "snapshots" and up.parent.name.startswith(_PREFIX))
        return next((cls(up.parent) for up in snapshots), None)

    @property
    def repo(self) -> str:
        return self.folder.name.removeprefix(_PREFIX).replace("--", "/")

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, etag: str) -> Path:
        return self.folder / "blobs" / etag

    def lock(self, etag: str) -> Path:
        return self.folder.parent / ".locks" / self.folder.name / f"{etag}.lock"

    def unfinished(self, name: str) -> Path:
        """The folder that holds the start of each version of a file."""
        return self.folder / "tilefill" / "unfinished" / name

    def commit(self, revision: str) -> str:
        """Empty if this revision has never been fetched."""
        commit = revision
        with suppress(OSError, ValueError):
            commit = (self.folder / "refs" / revision).read_text().strip()
        return commit if COMMIT.fullmatch(commit) else ""

    def pin(self, revision: str, commit: str) -> None:
        if self.commit(revision) != commit:
            write_atomically(self.folder / "refs" / revision, commit)

    def files(self, commit: str) -> frozenset[str]:
        """Those that have been downloaded, by any program."""
        folder = self.snapshot(commit)
        return frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    def listing(self, commit: str) -> Listing:
        with suppress(OSError, ValueError, TypeError):
            saved = json.loads(self._listing_path(commit).read_bytes())
            return Listing(frozenset(map(str, saved)), isinstance(saved, dict))
        return Listing()

    def save_listing(self, commit: str, names: Iterable[str]) -> None:
        # An object, where version 0.1 wrote an array; that version reads its keys just as well.
        write_atomically(self._listing_path(commit), json.dumps(dict.fromkeys(sorted(names))))

    def link(self, commit: str, name: str, etag: str) -> None:
        """Give a blob its name in a snapshot."""
        blob, path = self.blob(etag), self.snapshot(commit) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link whose blob was deleted
        try:
            path.symlink_to(os.path.relpath(blob, path.parent))
        except OSError:  # a file system without links, such as a memory card's
            blob.replace(path)

    def _listing_path(self, commit: str) -> Path:
        return self.folder / "tilefill" / f"{commit}.json"
