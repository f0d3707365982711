"""Two CPU back ends as a pair must give exactly what one gives, however the passes are dealt out."""

import random
from dataclasses import replace

import pytest
from step_kinds import STEPS, TOKENS
from synthetic import exactly, logits_step, make_backend, make_engine, run_steps

from tilefill.backends.pair import Pair
from tilefill.engine.engine import Engine
from tilefill.step import Fork, Keep

KEPT = [*STEPS["tree"], logits_step(TOKENS[:3], 33, edits=[Keep(0, 29, [30, 32, 34, 36], TOKENS[:4])])]
BESIDE = [
    logits_step(TOKENS[:40]),
    [logits_step(TOKENS[:2], 40, sequence=1, edits=[Fork(0, 1)], sparse=True), replace(STEPS["tree"][1])],
    logits_step(TOKENS[:5], 42, sequence=1),
]


def pair_engine(suits_cpu):
    devices = [make_backend(kv="f16") for _ in range(2)]
    return Engine(Pair(*devices, suits_cpu), 128, 0, two_paths=True), devices


@pytest.mark.parametrize("seed", range(5))
def test_any_dealing_gives_one_back_ends_answers(seed):
    rng = random.Random(seed)
    engine, alone = pair_engine(lambda _rows: rng.random() < 0.5)[0], make_engine(kv="f16")
    for steps in rng.choices([*STEPS.values(), KEPT, BESIDE], k=20):
        assert exactly(run_steps(engine, *steps)) == exactly(run_steps(alone, *steps))


def test_a_slot_crosses_once():
    engine, (wide, narrow) = pair_engine(lambda rows: rows == 1)
    crossed = []
    for device in (wide, narrow):
        device.write_slots = lambda slots, entries, write=device.write_slots: (
            crossed.append(len(slots)) or write(slots, entries)
        )
    run_steps(engine, logits_step(TOKENS[:70]), *(logits_step([1], at) for at in (70, 71, 72)), logits_step([1, 2], 73))
    assert crossed == [70, 3]
