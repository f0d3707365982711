"""Hugging Face repositories, through the hub's own cache.

Importing huggingface_hub takes longer than the rest of a warm start, so a cached model is found without it.
"""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilefill.errors import ModelNotFound, TilefillError
from tilefill.files import write_atomically

TIMEOUT_S = 8.0

_PART = r"\w(?:[\w.-]*\w)?"
_REFERENCE = re.compile(
    rf"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repo>{_PART}/{_PART})"
    rf"(?:@(?P<revision>{_PART}(?:/{_PART})*))?(?::(?P<quant>[\w.-]+))?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Reference:
    repo: str
    revision: str = "main"
    quant: str | None = None


def parse_reference(name: str) -> Reference | None:
    """Read `[hf.co/]org/name[@revision][:QUANT]`; None if the name has another form."""
    match = _REFERENCE.fullmatch(name)
    return Reference(match["repo"], match["revision"] or "main", match["quant"]) if match else None


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser().absolute()


class Snapshot:
    """One commit of a repository. `names` lists its top-level files, and `folder` holds those fetched so far.

    The listing is saved, since nothing else tells a file that the repository lacks from one not yet downloaded.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self._storage = cache_folder() / f"models--{reference.repo.replace('/', '--')}"
        # A cached commit stays pinned, so that completing it never mixes two versions of a model.
        self._commit = self._cached_commit()
        self.names = self._saved_names() or self._list_names()

    @property
    def folder(self) -> Path:
        return self._storage / "snapshots" / self._commit

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def download_size(self, names: Iterable[str]) -> int:
        """The bytes that `fetch` would download."""
        size = 0
        for name in self.missing(names):
            with self._transfer(name):
                from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

                url = hf_hub_url(self._reference.repo, name, revision=self._commit, endpoint=self._endpoint)
                size += get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
        return size

    def fetch(self, names: Iterable[str], *, show_progress: bool = False) -> None:
        for name in self.missing(names):
            with self._transfer(name, show_progress):
                from huggingface_hub import hf_hub_download

                hf_hub_download(
                    self._reference.repo,
                    name,
                    revision=self._commit,
                    cache_dir=self._storage.parent,
                    endpoint=self._endpoint,
                )

    @property
    def _ref_path(self) -> Path:
        return self._storage / "refs" / self._reference.revision

    @property
    def _listing_path(self) -> Path:
        return self._storage / "tilefill" / f"{self._commit}.json"

    def _cached_commit(self) -> str:
        """Empty if this revision has never been fetched."""
        commit = self._reference.revision
        with suppress(OSError, ValueError):
            commit = self._ref_path.read_text().strip()
        return commit if _COMMIT.fullmatch(commit) else ""

    def _saved_names(self) -> frozenset[str]:
        with suppress(OSError, ValueError, TypeError):
            return frozenset(map(str, json.loads(self._listing_path.read_bytes())))
        return frozenset()

    def _list_names(self) -> frozenset[str]:
        try:
            self._commit, names = self._remote_listing
        except ModelNotFound:
            # Another program may have cached the model, and without the hub those files are all there is to go by.
            cached = frozenset(path.name for path in self.folder.glob("*") if path.is_file())
            if self._commit and cached:
                return cached
            raise
        # A read-only cache costs no more than asking again next time.
        with suppress(TilefillError):
            write_atomically(self._listing_path, json.dumps(sorted(names)))
            if self._reference.revision != self._commit:
                write_atomically(self._ref_path, self._commit)
        return names

    @cached_property
    def _remote_listing(self) -> tuple[str, frozenset[str]]:
        """The commit and its top-level files, from one request that is not retried."""
        repo = self._reference.repo
        for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
                raise ModelNotFound(
                    f"{repo} is not a folder, is not fully downloaded, and {variable} is set; unset it to download"
                )
        with self._refusals(repo), _quiet_library(show_progress=False):
            from huggingface_hub import HfApi

            revision = self._commit or self._reference.revision
            info = HfApi(self._endpoint).model_info(repo, revision=revision, timeout=TIMEOUT_S)
            if not info.sha or not _COMMIT.fullmatch(info.sha):
                raise ValueError("the reply names no commit")
            return info.sha, frozenset(file.rfilename for file in info.siblings or () if "/" not in file.rfilename)

    @contextmanager
    def _transfer(self, name: str, show_progress: bool = False) -> Iterator[None]:
        # Downloads retry for minutes when there is no network; asking for the listing finds that out at once.
        _, names = self._remote_listing
        repo = self._reference.repo
        if name not in names:
            raise ModelNotFound(f"{repo} has no {name} on the hub; choose a repository with the whole model")
        with self._refusals(f"{name} of {repo}"), _quiet_library(show_progress):
            yield

    @contextmanager
    def _refusals(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library's HTTP client, and so its errors, differ between versions.
            raise ModelNotFound(self._explain(subject, error)) from error

    def _explain(self, subject: str, error: BaseException) -> str:
        from huggingface_hub import errors

        repo, revision = self._reference.repo, self._reference.revision
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return f"{repo} is gated; accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{repo} has no revision {revision}; give a branch, tag or commit that exists after the @"
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"{repo} is neither a folder nor a model that the hub will serve; check the spelling, "
                "or run `hf auth login` if it is private"
            )
        if status:
            return f"the hub answered HTTP {status} for {subject}; try again later"
        if isinstance(error, OSError) and error.strerror:
            return f"cannot save {subject} in {self._storage.parent} ({error.strerror}); fix that, or set HF_HUB_CACHE"
        return (
            f"cannot reach the hub to download {subject} ({str(error) or type(error).__name__}); "
            "check the network, or give a local folder"
        )


@contextmanager
def _quiet_library(show_progress: bool) -> Iterator[None]:
    """Hold back the library's log lines and warnings. It draws bars only on a terminal."""
    from huggingface_hub.utils.logging import get_logger
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logger = get_logger("huggingface_hub")
    level, hide_bars = logger.level, not show_progress and not are_progress_bars_disabled()
    with warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.CRITICAL)
        if hide_bars:
            disable_progress_bars()
        try:
            yield
        finally:
            logger.setLevel(level)
            if hide_bars:
                enable_progress_bars()
