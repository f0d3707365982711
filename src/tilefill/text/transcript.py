"""An answer as its tokens arrive, and the one rule for when it is over."""

from collections.abc import Container, Sequence
from typing import Literal

from tilefill.text.stream import TextStream
from tilefill.text.tokenizer import Tokenizer


class Transcript:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], stop_tokens: Container[int], limit: int) -> None:
        self._stream, self._stop_tokens, self._limit = TextStream(tokenizer, stop), stop_tokens, limit
        self._tokens: list[int] = []
        self.pieces: list[str] = []

    def accept(self, token: int) -> bool:
        """Returns whether more tokens are wanted."""
        if token in self._stop_tokens:
            return False
        self._tokens.append(token)
        self.pieces.append(self._stream.push(token))
        return len(self._tokens) < self._limit and not self._stream.stopped

    def close(self) -> None:
        self.pieces.append(self._stream.flush())

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def tokens(self) -> list[int]:
        return self._tokens[: self._stream.kept_tokens]

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "length" if len(self._tokens) == self._limit and not self._stream.stopped else "stop"
