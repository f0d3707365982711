"""The trees that a trace verified, each with the tokens that came of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilefill.decoding.speculation.pruner import MAX_GUESSES
from tilefill.errors import InvalidOption
from tilefill.hardware.replay import Delivery, Trace, TracedStep

_REMEDY = "record one with `tilefill run MODEL --draft D --tree 15 --trace FILE`"


class Round(NamedTuple):
    context: int
    """The tokens so far, the root included."""
    levels: list[list[tuple[int, ...]]]
    """For each depth, the tokens from the root to each guess. Siblings come best first."""
    outcome: list[int]
    """The accepted guesses, and the model's own token after them."""
    received: int
    """How many of those came before a stop token."""

    @property
    def rows(self) -> int:
        return 1 + sum(map(len, self.levels))


def rounds_of(trace: Trace) -> list[list[Round]]:
    """For each request. Its first delivery comes of the prefill, which is no round."""
    left = {request: len(answer) for request, answer in trace.answers().items()}
    steps: defaultdict[int, list[TracedStep]] = defaultdict(list)
    rounds: dict[int, list[Round]] = {}
    for event in trace.events:
        if not isinstance(event, Delivery):
            for step in event.steps:
                steps[step.request].append(step)
            continue
        request, received = event.request, min(len(event.emitted), left[event.request])
        left[request] -= received
        verified = steps.pop(request, [])
        if request not in rounds:
            rounds[request] = []
        elif round := _round(verified, event.emitted, received):
            rounds[request].append(round)
        else:
            raise InvalidOption(f"{trace.path}: request {request} did not decode by verifying trees; {_REMEDY}")
    if not any(round.received for own in rounds.values() for round in own):
        raise InvalidOption(f"{trace.path} holds no tokens that were decoded left to right; {_REMEDY}")
    return [own for own in rounds.values() if own]


def _round(steps: Sequence[TracedStep], emitted: list[int], received: int) -> Round | None:
    """Rows lie depth first, so their positions give the tree. A chain may have been cut across passes."""
    if any(step.sequence or len(step.chosen) != len(step.tokens) for step in steps):
        return None
    rows = [row for step in steps for row in zip(step.positions, step.tokens, step.chosen, strict=True)]
    if not 0 < len(rows) <= 1 + MAX_GUESSES:
        return None
    (root, _, first), *guesses = rows
    path: tuple[int, ...] = ()
    chosen = {path: first}
    for position, token, answer in guesses:
        if not 0 < position - root <= len(path) + 1:
            return None
        chosen[path := (*path[: position - root - 1], token)] = answer
    outcome: list[int] = []
    while tuple(outcome) in chosen:
        outcome.append(chosen[tuple(outcome)])
    levels = [[path for path in chosen if len(path) == depth + 1] for depth in range(max(map(len, chosen)))]
    return Round(root + 1, levels, outcome, received) if outcome == emitted else None
