"""Which guesses are worth a row on this device. After LP-Spec's draft token pruner (arXiv 2508.07227)."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

ROOT = -1
MAX_GUESSES = 63
_FAINTEST = 0.02
_CONFIDENCE_LEVELS, _PRIOR_TRIES, _MEMORY = 8, 6.0, 0.98
_CREDIT, _BALANCE_MEMORY = 2.0, 0.92
_SHORTEST_REST, _LONGEST_REST = 8, 64


class Guess(NamedTuple):
    token: int
    parent: int
    """An earlier guess, or ROOT."""
    depth: int
    rank: int
    confidence: float
    """The drafter's own estimate that it is right if its parent is."""
    value: float
    """The chance that it is accepted: the product of the acceptance rates on its path."""


class Rates:
    """Acceptance by depth, rank and the drafter's confidence, given that the parent was accepted.

    A cell with few tries leans on all depths together, and that leans on the drafter's confidence.
    """

    def __init__(self) -> None:
        self._counts: defaultdict[Hashable, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        self.first_choices = 0.6
        """The rate of a first choice about which nothing is known yet."""

    def of(self, depth: int, rank: int, confidence: float) -> float:
        rate = confidence
        for cell in self._cells(depth, rank, confidence):
            hits, tries = self._counts[cell]
            rate = (hits + _PRIOR_TRIES * rate) / (tries + _PRIOR_TRIES)
        return rate

    def record(self, guess: Guess, accepted: bool) -> None:
        if guess.rank == 0:
            self.first_choices += (accepted - self.first_choices) / (3 * _PRIOR_TRIES)
        for cell in self._cells(guess.depth, guess.rank, guess.confidence):
            hits, tries = self._counts[cell]
            self._counts[cell] = _MEMORY * hits + accepted, _MEMORY * tries + 1

    @staticmethod
    def _cells(depth: int, rank: int, confidence: float) -> tuple[Hashable, Hashable]:
        level = min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
        return (rank > 0, level), (rank, level, depth)


@dataclass
class Draft:
    """The guesses of one round. A drafter adds them, and asks whether to go on."""

    rates: Rates
    max_depth: int
    row_price: float
    """In tokens: what one more row's time would yield at the run's pace."""
    tokens_per_second: float
    guesses: list[Guess] = field(default_factory=list)
    seconds: float = 0.0
    """The drafter's own."""
    _children: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, parent: int, token: int, confidence: float) -> int:
        """Siblings go best first. Returns the guess's number."""
        siblings = self._children[parent]
        if repeated := [sibling for sibling in siblings if self.guesses[sibling].token == token]:
            return repeated[0]
        depth, rank = self.depth(parent) + 1, len(siblings)
        value = self.value(parent) * self.rates.of(depth, rank, confidence)
        siblings.append(len(self.guesses))
        self.guesses.append(Guess(token, parent, depth, rank, confidence, value))
        return siblings[-1]

    def value(self, guess: int) -> float:
        return 1.0 if guess == ROOT else self.guesses[guess].value

    def depth(self, guess: int) -> int:
        return 0 if guess == ROOT else self.guesses[guess].depth

    def worth_extending(self, guess: int, likelihood: float = 1.0, seconds: float = 0.0) -> bool:
        """Whether a child that is this likely would pay for its row, and for the drafter's time to make it."""
        gain = self.value(guess) * likelihood
        return self.depth(guess) < self.max_depth and gain > self.row_price + seconds * self.tokens_per_second

    def best_first(self) -> list[int]:
        """The order in which a tree grows. No guess is worth more than its parent, so parents come first."""
        eligible = (number for number, guess in enumerate(self.guesses) if guess.depth <= self.max_depth)
        return sorted(eligible, key=lambda number: -self.guesses[number].value)[:MAX_GUESSES]

    def expected_lengths(self, order: Sequence[int]) -> list[float]:
        """For each size of tree, from the root alone, which yields one token."""
        return list(accumulate(map(self.value, order), initial=1.0))


class Pruner:
    """Grows a tree for as long as that raises the run's tokens for each second, or for each joule."""

    def __init__(self, price: Callable[[int, int], float], price_a_second: float = 1.0) -> None:
        """`price(rows, context)` is that of a pass."""
        self._price, self._price_a_second, self._rates = price, price_a_second, Rates()
        self._tokens = self._paid = 0.0
        self._balance, self._resting, self._next_rest = _CREDIT, 0, _SHORTEST_REST

    def begin(self, context: int, max_depth: int) -> Draft:
        self._context, self._plain = context, self._price(1, context)
        self._pace = max(1 / self._plain, (self._tokens + 8) / (self._paid + 8 * self._plain))
        # The cheapest that a row gets, so that drafters offer all that `choose` might take.
        row = min((self._price(rows, context) - self._plain) / (rows - 1) for rows in (2, 4, 8, 16))
        depth = 0 if self._resting else max_depth
        return Draft(self._rates, depth, max(_FAINTEST, row * self._pace), self._pace * self._price_a_second)

    def choose(self, draft: Draft) -> list[int]:
        """Every size is tried, since on a device with buckets a pass gets dearer in jumps."""
        order = [guess for guess in draft.best_first() if draft.value(guess) >= _FAINTEST]
        lengths = enumerate(draft.expected_lengths(order))
        profits = [length - self._pace * self._price(1 + size, self._context) for size, length in lengths]
        return order[: profits.index(max(profits))]

    def learn(self, draft: Draft, verified: int, tokens: Sequence[int]) -> None:
        """Any guess whose parent proved right teaches something, whether it had a row or not."""
        right = {ROOT}
        for number, guess in enumerate(draft.guesses):
            if guess.parent in right and guess.depth <= len(tokens):
                self._rates.record(guess, accepted := guess.token == tokens[guess.depth - 1])
                right.update([number] * accepted)
        paid = self._price(1 + verified, self._context) + draft.seconds * self._price_a_second
        self._tokens, self._paid = _MEMORY * self._tokens + len(tokens), _MEMORY * self._paid + paid
        if self._resting:
            self._resting -= 1
        elif draft.seconds:
            self._settle(len(tokens) - paid / self._plain)

    def _settle(self, profit: float) -> None:
        """A drafter that costs more than it gains rests, for longer each time, and is then tried again."""
        self._balance = _BALANCE_MEMORY * self._balance + profit
        if self._balance > _CREDIT:
            self._next_rest = _SHORTEST_REST
        elif self._balance < 0:
            self._balance, self._resting = _CREDIT / 4, self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)


class FixedShape(Pruner):
    """The likeliest `size` guesses, or first choices, whatever they cost."""

    def __init__(self, price: Callable[[int, int], float], size: int, *, branches: bool) -> None:
        super().__init__(price)
        self._size, self._branches = size, branches

    def begin(self, context: int, max_depth: int) -> Draft:
        super().begin(context, max_depth)
        return Draft(self._rates, min(max_depth, self._size), _FAINTEST if self._branches else 0.0, 0.0)

    def choose(self, draft: Draft) -> list[int]:
        chosen: list[int] = []
        for number in draft.best_first():
            guess = draft.guesses[number]
            if self._branches or (guess.rank == 0 and guess.parent == [ROOT, *chosen][-1]):
                chosen.append(number)
        return chosen[: self._size]
