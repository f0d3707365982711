"""Majority voting on the answers that candidates give."""

from collections import Counter
from collections.abc import Mapping

from tilefill.decoding.request import Request
from tilefill.decoding.search.scorers import Attempt


class Ballot:
    def __init__(self, request: Request, voters: int) -> None:
        self._request, self._voters = request, voters
        self._answers: dict[int, str] = {}
        self._cut_off: set[int] = set()

    def cast(self, voter: int, attempt: Attempt) -> None:
        read = self._request.services.read(attempt.tokens)
        self._answers[voter] = read.conclusion
        if read.finish_reason == "length":
            self._cut_off.add(voter)

    @property
    def is_decided(self) -> bool:
        """The runner-up could not even draw with all the votes still to come."""
        first, second, *_ = [*sorted(Counter(self._whole().values()).values(), reverse=True), 0, 0]
        return first > second + self._voters - len(self._answers)

    def verdict(self, voter: int) -> tuple[float, str]:
        # An answer that was cut off never reached its result, so it counts only if all were.
        counted = self._whole() or self._answers
        if voter not in counted:
            return 0.0, "no vote: cut off by the token limit" if voter in self._answers else "no vote: already decided"
        votes = list(counted.values()).count(counted[voter])
        return votes / self._voters, f"{votes} of {self._voters} votes for {counted[voter]:.40}"

    def _whole(self) -> Mapping[int, str]:
        return {voter: answer for voter, answer in self._answers.items() if voter not in self._cut_off}
