"""Reading a given text instead of writing one."""

from collections.abc import Sequence

from tilefill.decoding.request import Decoding
from tilefill.step import Answer, Query, Step


def score(tokens: Sequence[int], queries: Sequence[Query], full_attention: bool, answers: list[Answer]) -> Decoding:
    """Run the tokens from position 0 and append the queries' answers to `answers`."""
    answers += yield Step(tokens, range(len(tokens)), queries, visible=len(tokens) if full_attention else None)
