"""One request from start to end: turns a decoder's tokens into chunks of text, and decides when the text is over."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import Literal

from tilefill import host
from tilefill.decoding.autoregressive import left_to_right
from tilefill.decoding.diffusion.options import Diffusion
from tilefill.decoding.request import Decoder, Request
from tilefill.engine.job import Job
from tilefill.errors import InvalidOption
from tilefill.graph.spec import ModelSpec
from tilefill.loading.runtime import Runtime
from tilefill.model.options import Options, checked_tokens
from tilefill.model.results import Cell, Chunk, Result, Stats
from tilefill.step import SPARE_PAGES, Emit, Mark, pages_for
from tilefill.text.stream import TextStream


def default_decoder(spec: ModelSpec) -> Decoder:
    return Diffusion() if spec.diffusion else left_to_right


class Generation:
    def __init__(self, runtime: Runtime, request: Request, options: Options, started: float, *, live: bool) -> None:
        """Nothing runs until the job is submitted. Only a `live` generation queues chunks."""
        self._runtime, self._request, self._started, self._live = runtime, request, started, live
        self._stream = TextStream(runtime.tokenizer, options.stop)
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._chunks: deque[Chunk] = deque()
        self._first_at: float | None = None
        self._last_at = started
        self._finish_reason: Literal["stop", "length"] = "stop"
        decoder = options.decoder or default_decoder(runtime.spec)
        decoding = decoder(request)
        if not isinstance(decoding, Generator):
            raise InvalidOption(f"the decoder returned {decoding!r:.40}; it must be a generator that yields steps")
        pages = pages_for(len(request.prompt) + request.max_tokens + len(request.suffix)) + SPARE_PAGES
        self.job = Job(decoding, pages * (2 if request.two_paths else 1), self._deliver)

    def chunks(self) -> Generator[Chunk, None, None]:
        engine = self._runtime.engine
        try:
            engine.submit(self.job)
            while True:
                engine.wait(lambda: bool(self._chunks) or self.job.finished)
                if not self._chunks:
                    break
                yield self._chunks.popleft()
        finally:
            engine.cancel(self.job)
        streamed = len(self._pieces)
        result = self.result()
        yield Chunk("".join(self._pieces[streamed:]), result=result)

    def result(self) -> Result:
        """Call once, after the job has finished."""
        job, backend = self.job, self._runtime.engine.backend
        if job.error:
            raise job.error
        self._pieces.append(self._stream.flush())
        tokens = self._tokens[: self._stream.kept_tokens]
        total = self._last_at - self._started
        first = total if self._first_at is None else self._first_at - self._started
        stats = Stats(
            prompt_tokens=len(self._request.prompt) + len(self._request.suffix),
            cached_tokens=job.cached_tokens,
            output_tokens=len(tokens),
            passes=job.passes,
            rows=job.rows,
            load_s=self._runtime.load_s,
            ttft_s=first,
            total_s=total,
            itl_s=(total - first) / (len(tokens) - 1) if len(tokens) > 1 else None,
            tokens_per_s=len(tokens) / total if tokens else 0.0,
            device=backend.device,
            kernel=backend.kernel,
            seed=self._request.seed,
            peak_memory_bytes=host.peak_memory(),
        )
        return Result("".join(self._pieces), tokens, "stop" if self._stream.stopped else self._finish_reason, stats)

    def _deliver(self, emit: Emit) -> bool:
        self._last_at = time.perf_counter()
        if self._first_at is None and len(emit.tokens):
            self._first_at = self._last_at
        known = len(self._pieces)
        wants_more = all(map(self._accept, checked_tokens(emit.tokens, self._runtime.spec.vocab)))
        if self._live and ((text := "".join(self._pieces[known:])) or emit.canvas):
            self._chunks.append(Chunk(text, self._cells(emit.canvas) if wants_more else ()))
        return wants_more

    def _accept(self, token: int) -> bool:
        if token in self._request.stop_tokens:
            return False
        self._tokens.append(token)
        self._pieces.append(self._stream.push(token))
        if len(self._tokens) == self._request.max_tokens:
            self._finish_reason = "length"
            return False
        return not self._stream.stopped

    def _cells(self, marks: Sequence[Mark]) -> tuple[Cell, ...]:
        decode = self._runtime.tokenizer.decode
        return tuple(
            Cell("" if state == "masked" else decode([token], skip_special=True), state, revised)
            for token, state, revised in marks
        )
