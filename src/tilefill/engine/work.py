"""A decoder's step on its way through one or more passes."""

from collections.abc import Sequence
from itertools import pairwise
from operator import index
from typing import Any

from tilefill.backends.base import Batch
from tilefill.engine.pages import KvSequence
from tilefill.errors import InvalidOption
from tilefill.step import Answer, Step


class Work:
    """Only a causal step that extends its sequence can be cut into chunks, or served from the prefix cache."""

    def __init__(self, step: Step, sequence: KvSequence, vocab: int) -> None:
        self.step, self.sequence = step, sequence
        self.done = 0
        self.answers: list[Answer] = []
        try:
            self.tokens, self.positions = _integers(step.tokens), _integers(step.positions)
            self.slots = self.positions if step.slots is None else _integers(step.slots)
            if step.visible is None:
                self.visible = [position + 1 for position in self.positions]
            else:
                self.visible = _integers([step.visible] * self.rows if isinstance(step.visible, int) else step.visible)
            problem = self._shape_problem() or self._token_problem(vocab) or self._slot_problem()
        except (TypeError, AttributeError) as error:
            problem = f"its fields have the wrong types ({error})"
        if problem:
            raise InvalidOption(f"the decoder yielded a bad step: {problem}; see docs/decoders.md")
        self.is_causal = (
            step.visible is None
            and not step.substitutes
            and self.positions[0] <= len(sequence.causal_tokens)
            and self.slots == self.positions == list(range(self.positions[0], self.positions[0] + self.rows))
        )

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def remaining(self) -> int:
        return self.rows - self.done

    def add_to(self, batch: Batch, count: int) -> int:
        """Append the next `count` rows, and return how many queries came with them."""
        start, end, shift = self.done, self.done + count, len(batch.tokens) - self.done
        batch.tokens += self.tokens[start:end]
        batch.positions += self.positions[start:end]
        batch.slots += self.slots[start:end]
        batch.visible += self.visible[start:end]
        batch.sequences += [len(batch.tables)] * count
        batch.tables.append(self.sequence.pages)
        batch.substitutes += [(row + shift, slot, stand_in) for row, slot, stand_in in self.step.substitutes]
        queries = [query for query in self.step.queries[len(self.answers) :] if query.row < end]
        batch.queries += [query._replace(row=query.row + shift) for query in queries] if shift else queries
        return len(queries)

    def record(self, count: int, answers: list[Answer]) -> None:
        """Note that the next `count` rows have run."""
        start, end, sequence = self.done, self.done + count, self.sequence
        slots = self.slots[start:end]
        del sequence.causal_tokens[min(slots) :]
        if self.is_causal:
            sequence.causal_tokens += self.tokens[start:end]
        sequence.length = max(sequence.length, max(slots) + 1)
        self.answers += answers
        self.done = end

    def _shape_problem(self) -> str | None:
        if not 0 < self.rows == len(self.positions) == len(self.slots) == len(self.visible):
            return "tokens, positions, slots and visible must have one entry for each of at least one row"
        if not all(a < b for a, b in pairwise([-1, *(query.row for query in self.step.queries), self.rows])):
            return "queries must name distinct rows of the step, in order"
        if not all(a <= b for a, b in pairwise([0, *(row for row, _, _ in self.step.substitutes), self.rows - 1])):
            return "substitutes must name rows of the step, in order"
        return None

    def _token_problem(self, vocab: int) -> str | None:
        tokens = self.tokens + [query.target for query in self.step.queries if query.target is not None]
        return None if 0 <= min(tokens) <= max(tokens) < vocab else f"tokens must be between 0 and {vocab - 1}"

    def _slot_problem(self) -> str | None:
        # An unwritten slot holds whatever the page's last owner left there.
        written, distinct = self.sequence.length, set(self.slots)
        length = written + sum(slot >= written for slot in distinct)
        if len(distinct) < self.rows or min(self.positions) < 0 or not 0 <= min(distinct) <= max(distinct) < length:
            return f"slots must be distinct, and leave no gap after the {written} already written"
        read = [slot for entry in self.step.substitutes for slot in entry[1:]]
        if not 0 < min(self.visible) <= max(self.visible) <= length or not all(0 <= slot < length for slot in read):
            return f"rows may attend only to the {length} slots that are written"
        return None


def _integers(values: Sequence[Any]) -> list[int]:
    return list(map(index, values))
