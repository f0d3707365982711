"""The published samplers: LLaDA's and Dream's fixed schedules, and Fast-dLLM's threshold and caches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Literal

from tilefill.decoding.diffusion.canvas import Canvas
from tilefill.decoding.diffusion.choice import Choice
from tilefill.decoding.diffusion.schedules import SCHEDULES, even_shares
from tilefill.decoding.request import Decoding, Request
from tilefill.errors import InvalidOption
from tilefill.graph.spec import DiffusionRules
from tilefill.step import Step

Cache = Literal["none", "prefix", "dual"]


@dataclass(frozen=True)
class Blockwise:
    """Blocks fill left to right. The first pass of each runs the whole canvas, which refreshes any cache."""

    block: int
    steps: int | None
    cache: Cache
    choice: Choice

    def start(self, request: Request, rules: DiffusionRules) -> Decoding:
        canvas = Canvas(request, rules)
        blocks = [canvas.answer[first : first + self.block] for first in range(0, len(canvas.answer), self.block)]
        if self.steps is None:
            return self._decode(canvas, [(block, repeat(1)) for block in blocks])
        if self.steps < len(blocks):
            raise InvalidOption(f"{self.steps} steps cannot fill {len(blocks)} blocks; raise steps or block")
        # Steps beyond this many would commit nothing.
        steps = min(self.steps, 16 * len(canvas.answer))
        counts = even_shares(steps, len(blocks))
        if len(blocks) > 1 and len(blocks[-1]) < self.block:  # a short last block takes only its share
            last = max(1, steps * len(blocks[-1]) // len(canvas.answer))
            counts = [*even_shares(steps - last, len(blocks) - 1), last]
        shares = SCHEDULES[rules.schedule]
        return self._decode(canvas, [(b, iter(shares(len(b), n))) for b, n in zip(blocks, counts, strict=True)])

    def _decode(self, canvas: Canvas, plan: list[tuple[range, Iterator[int]]]) -> Decoding:
        whole, passes = range(len(canvas.tokens)), 0
        for block, quotas in plan:
            first_row = block.start - canvas.shift
            reruns = {"none": whole, "prefix": whole[first_row:], "dual": whole[first_row : block.stop]}[self.cache]
            rows = whole
            while masked := canvas.masked(block):
                history, first = canvas.history(block.start), rows.start + canvas.shift
                queries = [canvas.request.query(at - first, at, history, passes) for at in masked]
                answers = yield Step(canvas.tokens[rows.start : rows.stop], rows, queries, visible=len(whole))
                predictions, passes = dict(zip(masked, answers, strict=True)), passes + 1
                for at in self.choice.choose(canvas, predictions, passes, next(quotas)):
                    canvas.place(at, predictions[at].token, "stable")
                yield canvas.deliver()
                rows = reruns
