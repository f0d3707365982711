"""Reusing the KV of earlier requests."""

import contextlib
import random

import pytest
from synthetic import StepsJob, exactly, make_engine, random_tokens, run_steps

from tilefill.step import Query, Step

TOKENS = random_tokens(50)


def prompt(tokens, **fields):
    return Step(tokens, range(len(tokens)), [Query(len(tokens) - 1, logits=True)], **fields)


def cached_tokens(engine, step):
    engine.run(job := StepsJob(step))
    assert exactly(job.answers) == exactly(run_steps(make_engine(), step))
    return job.cached_tokens


@pytest.mark.parametrize(("pages", "cached_pages"), [(200, 200), (64, 4), (8, 8)])
def test_random_histories_equal_cold_runs(pages, cached_pages):
    rng, engine, history, hits = random.Random(0), make_engine(pages=pages, cached_pages=cached_pages), [[]], 0
    for turn in range(30):
        earlier = rng.choice(history[-4:])
        tokens = earlier[: rng.choice([31, 32, 33, 150, 150])] + random_tokens(rng.randint(not earlier, 40), turn)
        known = max(length for old in history for length in range(len(tokens)) if tokens[:length] == old[:length])
        cached = cached_tokens(engine, prompt(tokens))
        assert cached == known if cached_pages == 200 else cached <= known
        assert engine.pool.in_use <= cached_pages
        history.append(tokens)
        hits += cached > 0
    assert hits > 5


def test_full_attention_is_neither_kept_nor_served():
    engine, full = make_engine(cached_pages=16), prompt(TOKENS, visible=50)
    assert [cached_tokens(engine, step) for step in (full, prompt(TOKENS), full, prompt(TOKENS))] == [0, 0, 0, 49]


@pytest.mark.parametrize("interrupted", [False, True])
def test_overwritten_slots_are_not_served(interrupted):
    engine = make_engine(cached_pages=16)
    run = engine.backend.run

    def run_and_interrupt(batch):
        answers = run(batch)
        if interrupted and batch.slots == [20]:
            raise KeyboardInterrupt
        return answers

    engine.backend.run = run_and_interrupt
    with contextlib.suppress(KeyboardInterrupt):
        run_steps(engine, prompt(TOKENS), Step([1], [20], visible=50))
    assert cached_tokens(engine, prompt(TOKENS)) == 20
