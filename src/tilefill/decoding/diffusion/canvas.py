"""The prompt and the answer's positions, as a diffusion decoder sees them."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any

from tilefill.decoding.request import Request
from tilefill.graph.spec import DiffusionRules, Order
from tilefill.step import Answer, Emit, Mark, Step, noise_key


class Canvas:
    def __init__(self, request: Request, rules: DiffusionRules) -> None:
        self.request, self.mask, self.shift = request, rules.mask_token, int(rules.shifted)
        self.answer = range(len(request.prompt), len(request.prompt) + request.max_tokens)
        self.tokens = request.prompt + [self.mask] * request.max_tokens
        self.delivered = self.answer.start
        self.passes = 0

    def masked(self, positions: Iterable[int]) -> list[int]:
        return [position for position in positions if self.tokens[position] == self.mask]

    def predict(self, rows: range, positions: Sequence[int]) -> Generator[Step, Any, dict[int, Answer]]:
        """Run these rows against the whole canvas. Only those that predict `positions` reach the output head."""
        history = [token for token in self.tokens if token != self.mask]
        queries = [self.request.query(at - self.shift - rows.start, at, history, self.passes) for at in positions]
        answers = yield Step(self.tokens[rows.start : rows.stop], rows, queries, visible=len(self.tokens))
        self.passes += 1
        return dict(zip(positions, answers, strict=True))

    def ranked(self, predictions: dict[int, Answer], order: Order) -> list[int]:
        """Positions in the order of committing; of equals, the leftmost first."""

        def doubt(position: int) -> float:
            answer = predictions[position]
            if order == "random":
                return noise_key(self.request.seed, position, -self.passes)
            return {"confidence": -answer.confidence, "entropy": answer.entropy, "margin": -answer.margin}[order]

        return sorted(predictions, key=doubt)

    def deliver(self) -> Emit:
        """The tokens that no longer have a mask before them."""
        start, pending = self.delivered, range(self.delivered, self.answer.stop)
        self.delivered = next(iter(self.masked(pending)), pending.stop)
        rest = self.tokens[self.delivered : pending.stop]
        marks = [Mark(token, "masked" if token == self.mask else "stable") for token in rest]
        return Emit(self.tokens[start : self.delivered], marks)
