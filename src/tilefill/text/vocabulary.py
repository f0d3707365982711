"""A list of tokens with a kind for each, as GGUF and SentencePiece files store it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from tilefill.errors import CorruptFile


class Kind(IntEnum):
    """Both formats number them alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, tokens: Sequence[str], kinds: Sequence[int], name: str) -> None:
        if strange := set(kinds).difference(Kind):
            token = kinds.index(min(strange))
            raise CorruptFile(f"{name}: token {token} has the unknown type {kinds[token]}; get a fresh copy")
        self._kinds = kinds
        # Unused tokens only pad the list to the size of the embedding. They have no text.
        used = [token for token, kind in enumerate(kinds) if kind != Kind.UNUSED and tokens[token]]
        self.ids = {tokens[token]: token for token in used}
        if len(self.ids) < len(used):
            token = next(token for token in used if self.ids[tokens[token]] != token)
            raise CorruptFile(
                f"{name}: tokens {token} and {self.ids[tokens[token]]} are both {tokens[token]!r:.40}; get a fresh copy"
            )

    def of_kind(self, *kinds: Kind) -> dict[str, int]:
        return {text: token for text, token in self.ids.items() if self._kinds[token] in kinds}

    def added_tokens(self) -> list[dict[str, Any]]:
        """Those that are matched whole, as a tokenizer.json lists them."""
        return [
            {"id": token, "content": text, "special": self._kinds[token] != Kind.USER_DEFINED}
            for text, token in self.of_kind(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED).items()
        ]
