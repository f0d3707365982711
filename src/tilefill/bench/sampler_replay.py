"""Feeds a real diffusion run's logits to the simulated sampler, and compares its choices with the engine's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefill.bench.rerun import rerun
from tilefill.hardware.replay import Trace
from tilefill.hardware.sampler.design import Design, Tally
from tilefill.hardware.sampler.sampling import Workload
from tilefill.hardware.sampler.transformer import Rows, transformer_seconds
from tilefill.step import Answer


def replay(trace: Trace, model: str | None, cases: Sequence[tuple[Design, int | None]]) -> list[dict[str, Any]]:
    """A case is a design and how many positions a step transfers. None: those over the threshold, or else one."""
    tallies, counts = [Tally(design) for design, _ in cases], [Counter[str]() for _ in cases]

    def visit(answers: list[Answer]) -> None:
        assert trace.spec.diffusion
        logits = np.array([[answer.logits for answer in answers]], np.float32)
        tokens = np.array([answer.token for answer in answers])
        ranked = sorted(range(len(answers)), key=lambda at: -answers[at].confidence)
        confident = sum(answer.confidence >= trace.spec.diffusion.threshold for answer in answers)
        for (_, fixed), tally, count in zip(cases, tallies, counts, strict=True):
            transfer = fixed or max(confident, 1)
            outcome = tally.run(Workload.all_masked(logits, transfer))
            same, transferred = outcome.candidates[0] == tokens, outcome.transferred[0]
            count.update(
                positions=len(answers),
                tokens=int(same.sum()),
                transferred=int(transferred.sum()),
                transferred_tokens=int(same[transferred].sum()),
                masks=int(set(np.flatnonzero(transferred)) == set(ranked[:transfer])),
            )

    reproduced = rerun(trace, model, visit)
    passes = [
        [Rows(len(step.tokens), max(step.visible), len(step.queried)) for step in each.steps] for each in trace.passes
    ]
    rows = []
    for tally, count in zip(tallies, counts, strict=True):
        row = tally.figures(sum(transformer_seconds(tally.design.profile, trace.spec, each) for each in passes))
        agreement = {
            "tokens": count["tokens"] / count["positions"],
            "transferred_tokens": count["transferred_tokens"] / max(count["transferred"], 1),
            "masks": count["masks"] / row["steps"],
        }
        rows.append(row | {"positions": count["positions"], "reproduced": reproduced, "agreement": agreement})
    return rows
