"""With every approximation off, each family gives what its authors' code gives."""

import json

import pytest
from safetensors.numpy import load_file
from support import FIXTURES, relative_error
from synthetic import DEVICES

import tilefill
from tilefill import Diffusion

FAMILIES = ["llama", "qwen2", "qwen3", "llada", "dream"]
DREAM_ORDERS = {"entropy": "entropy", "maskgit_plus": "confidence", "topk_margin": "margin"}
CACHES = {"generate": "none", "generate_with_prefix_cache": "prefix", "generate_with_dual_cache": "dual"}


def cases_in(path):
    return json.loads((FIXTURES / path).read_text())["cases"]


SAMPLES = [
    pytest.param(family, case, id=f"{family}-{case['name']}")
    for family in FAMILIES
    for case in cases_in(f"{family}/samples.json")
    if case["settings"].get("num_beams", 1) == 1
]


@pytest.fixture(scope="module", params=DEVICES)
def models(request):
    device = "reference" if request.param == "reference" else "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFILL_KERNEL", request.param)
        return {name: tilefill.load(FIXTURES / name, quant="f32", kv="f32", device=device) for name in FAMILIES}


def decoder_for(case):
    settings = case["settings"]
    if "alg" in settings:
        return Diffusion("exact", steps=settings["steps"], order=DREAM_ORDERS[settings["alg"]])
    if "threshold" in settings:
        cache = CACHES[case["sampler"].split()[-1]]
        return Diffusion("threshold", block=settings["block_length"], threshold=settings["threshold"], cache=cache)
    return Diffusion("exact", block=settings["block_length"], steps=settings["steps"]) if "steps" in settings else None


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(models, family):
    expected = load_file(FIXTURES / family / "expected.safetensors")
    assert relative_error(models[family].logits(expected["input_ids"]), expected["logits"]) < 1e-4


@pytest.mark.parametrize(("family", "case"), SAMPLES)
def test_samples(models, family, case):
    length = case["settings"].get("gen_length") or case["settings"]["max_new_tokens"]
    result = models[family].generate(case["prompt_ids"], max_tokens=length, decoder=decoder_for(case))
    assert (result.tokens, result.stats.passes) == (case["output_ids"], case["forward_passes"])


@pytest.mark.parametrize("case", cases_in("demo-diffusion/expected.json"), ids=lambda case: case["prompt"][:12])
def test_demo_model(demo, case):
    result = demo.generate(case["prompt"], max_tokens=case["max_tokens"], decoder=Diffusion(**case["decoder"]))
    assert (result.tokens, result.text, result.stats.passes) == (case["output_ids"], case["text"], case["passes"])
    assert result.stats.prompt_tokens == len(case["prompt_ids"])
