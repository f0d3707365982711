"""A model's own answers, with the hidden state behind each token."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilefill.adapt.batches import read_batch, write_batch
from tilefill.decoding.request import Decoding, Request
from tilefill.model.model import Model
from tilefill.progress import progress_bar
from tilefill.step import Emit, Step

_BATCH, _ANSWER_TOKENS, _TEMPERATURE = 32, 96, 0.3


class Samples(NamedTuple):
    hidden: NDArray[np.float16]
    tokens: NDArray[np.int32]
    """The token that each hidden state led to."""
    answers: NDArray[np.int32]
    """Which answer each belongs to."""


def gather(model: Model, prompt: Callable[[int], str], tokens: int, context: int, folder: Path) -> Samples:
    """Each batch is saved in `folder`, and one that is there already is not written again."""
    batches: list[Samples] = []
    with progress_bar("Writing training text", tokens) as advance:
        while (missing := tokens - sum(len(batch.tokens) for batch in batches)) > 0:
            path, first = folder / f"{len(batches)}.npz", _BATCH * len(batches)
            if not path.exists():
                numbers = range(first, first + min(_BATCH, 2 + missing // _ANSWER_TOKENS))
                write_batch(path, _answered(model, [prompt(number) for number in numbers], first, context))
            batches.append(Samples(*read_batch(path, folder)))
            advance(len(batches[-1].tokens))
    return Samples(*map(np.concatenate, zip(*batches, strict=True)))


def _answered(model: Model, prompts: Sequence[str], first: int, context: int) -> Samples:
    records: list[list[tuple[NDArray[np.float32] | None, int]]] = []

    def recording(request: Request) -> Decoding:
        records.append([])
        return steps(request, records[-1])

    def steps(request: Request, record: list[tuple[NDArray[np.float32] | None, int]]) -> Decoding:
        tokens, stored = list(request.prompt), 0
        while True:
            query = request.query(len(tokens) - stored - 1, len(tokens))._replace(hidden=True)
            (answer,) = yield Step(tokens[stored:], range(stored, len(tokens)), [query])
            record.append((answer.hidden, answer.token))
            stored, tokens = len(tokens), [*tokens, answer.token]
            yield Emit([answer.token])

    length, raw = min(_ANSWER_TOKENS, context // 2), not model._runtime.tokenizer.has_template
    model.generate_many(prompts, max_tokens=length, temperature=_TEMPERATURE, seed=first, raw=raw, decoder=recording)
    hidden, tokens = zip(*(entry for record in records for entry in record), strict=True)
    answers = np.repeat(np.arange(first, first + len(records), dtype=np.int32), list(map(len, records)))
    return Samples(np.array(hidden, np.float16), np.array(tokens, np.int32), answers)
