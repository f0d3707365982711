"""`tilefill sim sampler`, and its replays of real runs."""

import json
from itertools import pairwise

import pytest
from support import FIXTURES

import tilefill
from tilefill import Diffusion
from tilefill.bench.rerun import rerun
from tilefill.bench.sampler_replay import replay
from tilefill.cli.app import execute
from tilefill.hardware.profiles import load_profile
from tilefill.hardware.replay import read_trace
from tilefill.hardware.sampler.design import Design, Tally
from tilefill.hardware.sampler.profile import Profile

SMALL = "--batch 2 --block 4 --vocab 300 --vlen 64"
HEADER = 'format = "tilefill-sampler-profile"\nversion = 1\nbase = "d-plena"\n'


@pytest.fixture
def sim(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, status=0):
        assert execute(["sim", "sampler", *flags.split()]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)["results"] if "--json" in flags else out

    return run


def record(path, family="llada", prompts=1, **options):
    with tilefill.load(FIXTURES / family, trace=path, quant="f32") as model:
        for _ in range(prompts):
            model.generate(list(range(5, 75 if prompts > 1 else 12)), max_tokens=8, **options)
    return path


def test_a_sweep(sim):
    rows = sim("--batch 2 --block 4 --vocab 300 --vlen 16,512 --mode performance,edge --transfer 3 --json")
    assert len(rows) == 4
    for row in rows:
        assert row["source"] == "simulated"
        assert list(row["cycles"]) == ["vector", "memory", "scalar", "control"]
        assert row["seconds"] == sum(row["cycles"].values()) / 1e9 < row["base_npu"]["seconds"]
        assert row["base_npu"]["same_result"]
        assert list(map(sum, row["transfer_mask"])) == [3, 3]
    assert (rows[1]["area_mm2"], rows[1]["watts"]) == pytest.approx((0.731, 0.38172), rel=0.005)
    assert "simulated" in sim(SMALL)
    assert "simulated" in sim(f"{SMALL} --csv")


def test_a_printed_program_can_be_assembled_changed_and_run(sim, tmp_path):
    (tmp_path / "own.asm").write_text(text := sim(f"{SMALL} --print-program"))
    sim("--program own.asm --save-binary own.bin")
    (tmp_path / "again.asm").write_text(sim("--program own.bin --print-program"))
    for name in ("own.asm", "own.bin", "again.asm"):
        assert sim(f"{SMALL} --program {name} --json") == sim(f"{SMALL} --json")
    (tmp_path / "own.asm").write_text(text.replace("V_RED_MAX_IDX", ";"))
    assert "differ from the base NPU's" in sim(f"{SMALL} --program own.asm")
    assert "V_RED_MAX f1" in sim("--print-program --base-npu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 1 --vocab 152064", "overflows Vector SRAM"),
        ("--batch 64 --vocab 10", "overflows Int SRAM"),
        (f"{SMALL} --profile tiny.toml", "overflows FP SRAM"),
        ("--profile misspelt.toml", "sram.fp_byte'; did you mean fp_bytes"),
        ("--replay later.jsonl", "trace version 2"),
        ("--replay later.jsonl --batch 2", "its own sizes"),
        ("--batch 2000", "over the limit"),
        ("--vlen 0", "--vlen"),
        ("--mode performance --chunk 64", "--chunk is for edge mode"),
        ("--print-program --vlen 64,128", "one case"),
        ("--print-program --csv", "no report"),
        ("--base-npu", "--print-program"),
    ],
)
def test_refusals(sim, tmp_path, flags, message):
    (tmp_path / "tiny.toml").write_text(HEADER + "[sram]\nfp_bytes = 6")
    (tmp_path / "misspelt.toml").write_text(HEADER + "[sram]\nfp_byte = 6")
    (tmp_path / "later.jsonl").write_text('{"format": "tilefill-trace", "version": 2}\n')
    assert message in sim(flags, status=2)


@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "llada-moe"])
def test_a_rerun_repeats_the_recorded_choices(tmp_path, family):
    trace, answers = read_trace(record(tmp_path / "trace", family)), []
    assert rerun(trace, None, answers.extend) == 1
    steps = [step for each in trace.passes for step in each.steps]
    assert [answer.token for answer in answers] == [token for step in steps for token in step.chosen]
    assert all(len(answer.logits) == trace.spec.vocab for answer in answers)


def test_agreement_is_with_what_the_engine_really_committed(tmp_path, monkeypatch):
    trace = read_trace(record(tmp_path / "trace", decoder=Diffusion("threshold", cache="none")))
    outcomes, run = [], Tally.run
    monkeypatch.setattr(Tally, "run", lambda *arguments: outcomes.append(run(*arguments)) or outcomes[-1])
    (row,) = replay(trace, None, [(Design(load_profile(Profile, "sampler", "d-plena"), 64), None)])
    steps = [each.steps[0] for each in trace.passes]
    still_open = [after.queried for _, after in pairwise(steps)] + [[]]
    masks = [
        outcome.transferred[0].tolist() == [at not in later for at in step.queried]
        for step, later, outcome in zip(steps, still_open, outcomes, strict=True)
    ]
    tokens = sum((outcome.candidates[0] == step.chosen).sum() for step, outcome in zip(steps, outcomes, strict=True))
    assert row["agreement"]["masks"] == sum(masks) / len(steps) > 0
    assert row["agreement"]["tokens"] == tokens / sum(len(step.chosen) for step in steps) > 0
    assert row["agreement_on_rounded_logits"]["tokens"] == 1


def test_replays_by_command(sim, tmp_path):
    record(tmp_path / "run")
    assert "repeated 100.0% of the recorded choices" in sim("--replay run --vlen 32,64")
    assert "not the model" in sim(f"--replay run --model {FIXTURES / 'llada-moe'}", status=2)
    assert "--model" in sim("--replay run --model ./absent", status=2)
    record(tmp_path / "run", temperature=5, seed=1)
    assert "record a greedy run" in sim("--replay run", status=2)
    record(tmp_path / "run", "llama")
    assert "no diffusion steps" in sim("--replay run", status=2)
    record(tmp_path / "run", "sdar", prompts=2)
    assert "prefix cache" in sim("--replay run", status=2)
