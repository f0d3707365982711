"""The blockwise samplers, against a scripted model."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import MASK, STOP, answer, diffusion_rules, make_request, run

from tilefill import Diffusion, InvalidOption

CACHES, ORDERS = ["none", "prefix", "dual"], ["confidence", "entropy", "margin", "random"]


def unsure(_canvas, position, _query):
    return answer(100 + position)


def decode(decoder, length, script=unsure, *, prompt=3, seed=0, **rules):
    return run(decoder, make_request(prompt, length, diffusion_rules(**rules), seed=seed), script)


def commits(done, length):
    """The offsets in the answer that each pass filled."""
    masks = [set(range(length))]
    for emit in done.emits:
        masks.append({at for at, mark in enumerate(emit.canvas, length - len(emit.canvas)) if mark.state == "masked"})
    return [sorted(before - after) for before, after in pairwise(masks)]


@settings(max_examples=150)
@given(
    prompt=st.integers(1, 10),
    length=st.integers(1, 30),
    block=st.integers(1, 9),
    extra_steps=st.none() | st.integers(0, 40),
    preset=st.sampled_from(["exact", "threshold"]),
    cache=st.sampled_from(CACHES),
    order=st.sampled_from(ORDERS),
    rules=st.fixed_dictionaries({"shifted": st.booleans(), "schedule": st.sampled_from(["even", "timesteps"])}),
)
def test_every_position_gets_its_own_token(prompt, length, block, extra_steps, preset, cache, order, rules):
    def script(canvas, position, _query):
        assert (len(canvas), canvas[position]) == (prompt + length, MASK)
        assert canvas[: position - (position - prompt) % block].count(MASK) == 0
        return answer(100 + position, confidence=position * 0.37 % 1)

    steps = None if extra_steps is None else -(-length // block) + extra_steps
    decoder = Diffusion(preset, block=block, steps=steps, cache=cache, order=order)
    done = decode(decoder, length, script, prompt=prompt, **rules)
    assert done.tokens == [100 + prompt + offset for offset in range(length)]
    assert done.passes <= (steps or length)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("cache", CACHES)
def test_rows_that_each_cache_reruns(cache, shift):
    done = decode(Diffusion("threshold", block=2, cache=cache), 4, shifted=bool(shift))
    first, second = {
        "none": (range(7), range(7)),
        "prefix": (range(3 - shift, 7), range(5 - shift, 7)),
        "dual": (range(3 - shift, 5), range(5 - shift, 7)),
    }[cache]
    assert [list(step.positions) for step in done.steps] == list(map(list, [range(7), first, range(7), second]))


@pytest.mark.parametrize(
    ("order", "offsets"), [("confidence", [1, 2, 0]), ("entropy", [2, 0, 1]), ("margin", [0, 2, 1])]
)
def test_orders(order, offsets):
    answers = [answer(1, 0.2, 2.0, 0.15), answer(1, 0.6, 3.0, 0.01), answer(1, 0.4, 1.0, 0.1)]
    done = decode(Diffusion("exact", order=order), 3, lambda _canvas, position, _query: answers[position - 3])
    assert commits(done, 3) == [[offset] for offset in offsets]


def test_random_order_follows_the_seed():
    first, again, other = (commits(decode(Diffusion("exact", order="random"), 12, seed=seed), 12) for seed in (1, 1, 2))
    assert first == again != other
    assert first != sorted(first)


@pytest.mark.parametrize(
    ("length", "block", "steps", "schedule", "counts"),
    [
        (10, 10, 4, "even", [3, 3, 2, 2]),
        (16, 8, 5, "even", [3, 3, 2, 4, 4]),
        (10, 4, 5, "even", [2, 2, 2, 2, 2]),
        (9, 4, 9, "even", [1] * 9),
        (3, 32, 10**12, "even", [1, 1, 1]),
        (10, 10, 4, "timesteps", [2, 2, 2, 4]),
        (2, 2, 4, "timesteps", [0, 0, 0, 2]),
    ],
)
def test_steps_share_out_the_masks(length, block, steps, schedule, counts):
    done = decode(Diffusion("exact", block=block, steps=steps), length, schedule=schedule)
    assert list(map(len, commits(done, length))) == counts


def test_threshold_commits_all_that_reach_it_or_else_the_best():
    confidences = [0.1, 0.9, 0.3, 0.95, 1.0, 1.0]
    done = decode(Diffusion("threshold", block=4), 6, lambda _canvas, at, _query: answer(1, confidences[at - 3]))
    assert commits(done, 6) == [[1, 3], [2], [0], [4, 5]]


def test_a_stop_token_ends_the_run_once_no_mask_precedes_it():
    done = decode(
        Diffusion("threshold", block=8), 64, lambda _canvas, at, _query: answer(STOP, 0.99) if at == 5 else answer(at)
    )
    assert (done.tokens, done.passes) == ([3, 4], 3)


def test_each_draw_has_noise_of_its_own():
    done = run(Diffusion("exact"), make_request(3, 6, diffusion_rules(), temperature=1.0), unsure)
    assert len({query.noise_key for step in done.steps for query in step.queries}) == 6 + 5 + 4 + 3 + 2 + 1


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "quick"},
        {"block": 0},
        {"block": 1.5},
        {"steps": True},
        {"threshold": 1.1},
        {"threshold": float("nan")},
        {"cache": "all"},
        {"order": 1},
        {"steps": 4, "threshold": 0.5},
        {"steps": 1, "block": 4},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(InvalidOption, match=next(iter(options))):
        decode(Diffusion(**options), 8)
