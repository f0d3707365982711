"""The block-diffusion sampler's passes, against a scripted model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import MASK, STOP, answer, diffusion_rules, make_request, run

from tilefill import Diffusion, InvalidOption

KINDS = {
    "from the start": {"attention": "blocks", "blocks_from_start": True},
    "from the prompt's end": {"attention": "blocks"},
    "shifted": {"attention": "blocks", "blocks_from_start": True, "shifted": True, "sub_block": 2},
    "causal": {"attention": "causal"},
    "editing": {"attention": "blocks", "blocks_from_start": True, "edit_threshold": 0.9},
}


def counting(confidence, causal=False):
    """Predicts each position's own number, and checks that all before the open block is final."""

    def script(canvas, position, _query):
        assert MASK not in canvas[: len(canvas) - 4]
        # A causal row has no successor in view, and predicts it.
        return answer(position + (causal and canvas[position] != MASK), confidence)

    return script


@pytest.mark.parametrize("preset", ["exact", "threshold", "fast"])
@pytest.mark.parametrize("kind", KINDS)
@given(prompt=st.integers(1, 9), length=st.integers(1, 13), confidence=st.sampled_from([0.5, 0.99]))
def test_any_prompt_and_length_is_filled_in_order(kind, preset, prompt, length, confidence):
    request = make_request(prompt, length, diffusion_rules(block=4, **KINDS[kind]))
    tokens = run(Diffusion(preset), request, counting(confidence, kind == "causal")).tokens
    assert length <= len(tokens) < length + 4
    assert tokens == list(range(prompt, prompt + len(tokens)))


@pytest.mark.parametrize(
    ("kind", "preset", "passes"),
    [("from the start", "threshold", 5), ("causal", "fast", 5), ("causal", "threshold", 10), ("editing", "fast", 10)],
)
def test_storing_a_block_takes_no_pass_of_its_own(kind, preset, passes):
    request = make_request(8, 20, diffusion_rules(block=4, **KINDS[kind]))
    record = run(Diffusion(preset), request, counting(0.99, kind == "causal"))
    assert record.passes == passes
    assert sum(len(step.tokens) for step in record.steps) <= 8 + 2 * 20


def test_steps_count_passes_over_the_whole_answer():
    request = make_request(6, 18, diffusion_rules(block=4, **KINDS["from the start"]))
    assert run(Diffusion("exact", steps=9), request, counting(0.99)).passes == 9


def test_editing_ends_even_if_the_model_never_agrees_with_itself():
    request = make_request(4, 4, diffusion_rules(block=4, **KINDS["editing"]))
    record = run(Diffusion(), request, lambda canvas, at, _: answer(7 + (canvas[at] == 7), 0.99))
    assert (record.passes, len(record.tokens)) == (17, 4)


def test_a_stop_inside_a_block_ends_the_text():
    request = make_request(4, 400, diffusion_rules(block=4, **KINDS["from the start"]))
    record = run(Diffusion(), request, lambda _canvas, at, _: answer(STOP if at == 9 else at, 0.99))
    assert (record.tokens, record.passes) == ([4, 5, 6, 7, 8], 2)


@pytest.mark.parametrize("keywords", [{"lookahead": 8}, {"revision": True}, {"tail": 4}, {"block": 129}])
def test_keywords_that_cannot_apply_are_refused(keywords):
    with pytest.raises(InvalidOption, match=next(iter(keywords))):
        Diffusion(**keywords)(make_request(4, 4, diffusion_rules(**KINDS["causal"])))
