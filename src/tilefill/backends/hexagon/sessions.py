"""Keeps groups open within the address budget, and opens the next one on another thread while one runs."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

from tilefill.backends.hexagon.binaries import Image
from tilefill.backends.hexagon.groups import staged_groups
from tilefill.backends.hexagon.library import Session, library, without_chatter


class _Opened:
    def __init__(self, image: Image, soc: str) -> None:
        self.sessions: dict[str, Session] = {}
        paths = [image.folder / f"{graph}.onnx" for graph in image.graphs]
        self.sessions.update(zip(image.graphs, library().open(paths, soc, image.shared), strict=True))

    def close(self) -> None:
        while self.sessions:
            with without_chatter():
                self.sessions.popitem()  # last first

    __del__ = close


class OpenGroups:
    def __init__(self, soc: str, budget: int) -> None:
        self._soc, self._budget = soc, budget
        self._staged = cache(staged_groups)
        self._open: dict[Image, Future[_Opened]] = {}
        """The longest unused comes first."""
        # One thread closes and opens, in order, so room is free before it is taken.
        self._thread = ThreadPoolExecutor(1, "tilefill-hexagon")

    def in_turn(self, images: Sequence[Image], kv_bytes: int) -> Iterator[Mapping[str, Session]]:
        """Each group's sessions by name, which last until the next group is asked for."""
        staged = self._staged(tuple(image.size for image in images), kv_bytes, self._budget)
        resident = {image for group, image in enumerate(images) if group not in staged}
        for group, image in enumerate(images):
            # After the last of them comes the first, for the next pass.
            ahead = [images[other] for other in sorted(staged, key=lambda other: other <= group)[:1]]
            self._request([image, *ahead], resident, self._budget - kv_bytes)
            if self._open[image].exception():
                self._open.pop(image).result()
            yield self._open[image].result().sessions

    def _request(self, wanted: Sequence[Image], resident: set[Image], room: int) -> None:
        spare = (image for image in list(self._open) if image not in resident and image not in wanted)
        while sum(image.size for image in {*self._open, *wanted}) > room:
            self._thread.submit(_close, self._open.pop(next(spare)))
        for image in wanted:
            is_open = image in self._open
            self._open[image] = self._open.pop(image) if is_open else self._thread.submit(_Opened, image, self._soc)


def _close(opening: Future[_Opened]) -> None:
    opening.result().close()
