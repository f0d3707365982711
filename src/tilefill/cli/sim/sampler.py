"""`tilefill sim sampler`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tilefill.bench.sampler_replay import replay
from tilefill.cli.sim.sweep import CommaList, Report, Row, cases, reporting
from tilefill.errors import InvalidOption
from tilefill.files import write_atomically
from tilefill.hardware.profiles import load_profile
from tilefill.hardware.replay import read_trace
from tilefill.hardware.sampler.assembler import assemble, disassemble, read_program, to_binary
from tilefill.hardware.sampler.codegen import base_program, sampling_program
from tilefill.hardware.sampler.design import Design
from tilefill.hardware.sampler.isa import Program
from tilefill.hardware.sampler.layout import MAX_POSITIONS, MAX_VLEN
from tilefill.hardware.sampler.profile import Profile
from tilefill.loading.runtime import LoadOptions

_MODEL = "shape:llada-8b"
_MAX_LENGTH = 1 << 21
_SIZES = ("batch", "block", "vocab", "context")


def _counts(name: str, default: int | None, most: int, help: str) -> Callable[..., Any]:
    return click.option(name, type=CommaList(click.IntRange(1, most)), default=default, show_default=True, help=help)


@click.command("sampler")
@click.option("--profile", type=CommaList(str), default="d-plena", help="A TOML file. Default: d-plena.")
@_counts("--batch", 16, MAX_POSITIONS, "Sequences, B.")
@_counts("--block", 32, MAX_POSITIONS, "Positions in each, L.")
@_counts("--vocab", None, _MAX_LENGTH, "Logits for each position, V. Default: the model's.")
@_counts("--vlen", 2048, MAX_VLEN, "Lanes of the vector unit.")
@click.option("--mode", type=CommaList(click.Choice(["performance", "edge"])), help="Default: performance.")
@_counts("--chunk", 4096, _MAX_LENGTH, "Edge mode, which this implies: logits on chip.")
@_counts("--resident", 1, MAX_POSITIONS, "Performance mode: whole sequences on chip, R.")
@_counts("--transfer", None, MAX_POSITIONS, "Masks that a step fills, k. Default: 1, or in a replay by threshold.")
@click.option("--model", metavar="NAME", help=f"Whose pass sampling is part of. Default: {_MODEL}, or the trace's.")
@_counts("--context", 1024, _MAX_LENGTH, "Tokens that each sequence attends to in that pass.")
@click.option("--replay", "trace", type=Path, metavar="TRACE", help="Sample the logits of a recorded diffusion run.")
@click.option("--program", "own", type=Path, metavar="FILE", help="Run your own program, text or binary.")
@click.option("--print-program", "prints", is_flag=True, help="Print the program, and stop.")
@click.option("--save-binary", "binary", type=Path, metavar="FILE", help="Assemble the program into FILE, and stop.")
@click.option("--base-npu", is_flag=True, help="Print or save the program without sampling instructions.")
@reporting
def command(
    model: str | None,
    trace: Path | None,
    own: Path | None,
    prints: bool,
    binary: Path | None,
    base_npu: bool,
    **lists: tuple[Any, ...] | None,
) -> Report:
    """Run diffusion sampling on a simulated d-PLENA, instruction by instruction. Comma lists sweep."""
    lists["mode"] = modes = lists["mode"] or ("edge" if _given("chunk") else "performance",)
    for name, mode in (("chunk", "edge"), ("resident", "performance")):
        if _given(name) and mode not in modes:
            raise InvalidOption(f"--{name} is for {mode} mode; add --mode {mode}, or drop it")
    if base_npu and (own or not (prints or binary)):
        raise InvalidOption("--base-npu picks a generated program to show; give --print-program, and no --program")
    program = read_program(own) if own else None
    profiles = {name: load_profile(Profile, "sampler", name) for name in lists["profile"] or ()}

    def design(case: Row) -> Design:
        chunk, resident = (case["chunk"], 1) if case["mode"] == "edge" else (None, case["resident"])
        return Design(profiles[case["profile"]], case["vlen"], chunk, resident, program)

    inputs = ["profile", "mode", *(() if trace else _SIZES), "vlen", "chunk", "resident", "transfer"]
    if trace:
        if own or prints or binary or any(map(_given, _SIZES)):
            raise InvalidOption("a trace gives each step its own sizes and program; drop those flags, or --replay")
        recorded, swept = read_trace(trace), cases(**{name: lists[name] or (None,) for name in inputs})
        figures = replay(recorded, model, [(design(case), case["transfer"]) for case in swept])
        return _report(f"Sampling for a run of {recorded.model}", inputs, swept, figures)

    spec = LoadOptions().open(model or _MODEL).spec
    defaults = {"vocab": (spec.vocab,), "transfer": (1,)}
    swept = cases(**{name: lists[name] or defaults[name] for name in inputs})
    layouts = [design(case).layout(case["batch"], case["block"], case["vocab"]) for case in swept]
    if prints or binary:
        if len(swept) > 1 or any(map(_given, ("as_json", "as_csv", "picture"))):
            raise InvalidOption("a program is for one case and is no report; drop the lists, --json, --csv and --plot")
        text = base_program(layouts[0]) if base_npu else sampling_program(layouts[0], swept[0]["transfer"])
        _show(program or assemble(text), disassemble(program) if program else text, prints, binary)
    one_step = cache(Design.one_step)  # a list for one mode repeats the other mode's cases
    figures = [
        one_step(design(case), layout, case["transfer"], replace(spec, vocab=layout.vocab), case["context"])
        for case, layout in zip(swept, layouts, strict=True)
    ]
    return _report(f"One sampling step after a pass of {model or _MODEL}", inputs, swept, figures)


def _given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _show(program: Program, text: str, prints: bool, binary: Path | None) -> None:
    if binary:
        write_atomically(binary, to_binary(program))
    if prints:
        print("; For the simulated d-PLENA", text, sep="\n", end="")
    click.get_current_context().exit()


def _report(title: str, inputs: list[str], swept: list[Row], figures: list[Row]) -> Report:
    rows = [case | own for case, own in zip(swept, figures, strict=True)]
    shown = [name for name in inputs if name in ("mode", "vlen") or len({row[name] for row in rows}) > 1]
    columns: dict[str, Callable[[Row], str]] = {name: _input_cell(name) for name in shown}
    columns |= {
        "ms": lambda row: f"{row['seconds'] * 1e3:.3f}",
        "base ms": lambda row: f"{row['base_npu']['seconds'] * 1e3:.3f}",
        "kcycles v/m/s/c": lambda row: "/".join(f"{cycles / 1e3:.0f}" for cycles in row["cycles"].values()),
        "SRAM kB v/i/f": lambda row: "/".join(f"{size / 1e3:.1f}" for size in row["sram_bytes"].values()),
        "GB/s": lambda row: f"{row['hbm_bytes_per_s'] / 1e9:.1f}",
        "mm2": lambda row: f"{row['area_mm2']:.3f}",
        "W": lambda row: f"{row['watts']:.3f}",
        "of pass": lambda row: f"{row['sampling_share']:.1%}",
    }
    notes = [
        "",
        "base: an NPU without sampling instructions. v/m/s/c: vector, memory, scalar, control. v/i/f: Vector, Int, FP.",
    ]
    if "agreement" in (first := rows[0]):
        columns |= {
            "tokens": lambda row: f"{row['agreement']['tokens']:.1%}",
            "transferred": lambda row: f"{row['agreement']['transferred_tokens']:.1%}",
            "masks": lambda row: f"{row['agreement']['masks']:.1%}",
        }
        notes += [
            f"The last three columns are agreement with the engine, over {first['positions']} positions in "
            f"{first['steps']} steps. The rerun repeated {first['reproduced']:.1%} of the recorded choices."
        ]
    if not all(row["base_npu"]["same_result"] for row in rows):
        notes += ["The program's tokens or transfer mask differ from the base NPU's."]
    plotted = {"seconds": ["seconds"], "Vector SRAM, bytes": ["sram_bytes.vector"]}
    return Report(title, rows, inputs, columns, plotted, notes)


def _input_cell(name: str) -> Callable[[Row], str]:
    other_mode = {"chunk": "performance", "resident": "edge"}.get(name)
    return lambda row: "-" if row["mode"] == other_mode else str(row[name])
