"""`tilefill sim phone`."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from tilefill.checkpoint.recipe import QUANTS
from tilefill.cli.output import inert
from tilefill.cli.sim.sweep import CommaList, Report, Row, cases, reporting
from tilefill.errors import InvalidOption
from tilefill.graph.spec import ModelSpec
from tilefill.hardware.phone.profile import load_phone, quant_named, quant_nearest
from tilefill.hardware.phone.runs import assumed_run, replayed_run
from tilefill.hardware.profiles import built_in
from tilefill.hardware.replay import Trace, read_trace
from tilefill.loading.runtime import LoadOptions
from tilefill.progress import notice, size_text
from tilefill.tables import Columns, table_lines

_MAX_TOKENS, _MAX_WINDOW = 1 << 20, 4096
_DEFAULTS = {"prompt_tokens": (128,), "output_tokens": (128,), "window": (None,), "tokens_per_pass": (1.0,)}


@click.command("phone", epilog="\b\nProfiles:\n" + "\n".join(built_in("phone")))
@click.argument("name", metavar="[MODEL]", required=False)
@click.option(
    "--profile",
    "profiles",
    type=CommaList(str),
    default="8elite-npu-genie",
    show_default=True,
    help="A profile below, or a TOML file.",
)
@click.option(
    "--quant",
    "quants",
    type=CommaList(str),
    default="auto",
    help="q4, q8, f16 or f32, or a runtime's name for one, such as SpinQuant. Default: the model's or the trace's.",
)
@click.option(
    "--prompt-tokens", type=CommaList(click.IntRange(1, _MAX_TOKENS)), help="Rows of the first pass. Default: 128."
)
@click.option("--output-tokens", type=CommaList(click.IntRange(0, _MAX_TOKENS)), help="Default: 128.")
@click.option(
    "--window",
    type=CommaList(click.IntRange(1, _MAX_WINDOW)),
    help="Rows of each later pass. Default: a diffusion model's block, else the tokens that it gives.",
)
@click.option(
    "--tokens-per-pass",
    type=CommaList(click.FloatRange(1, _MAX_WINDOW)),
    help="Tokens that each later pass gives. Default: 1.",
)
@click.option("--replay", type=Path, metavar="TRACE", help="Price a recorded run, on MODEL if that is given.")
@reporting
def command(
    name: str | None,
    profiles: tuple[str, ...],
    quants: tuple[str, ...],
    replay: Path | None,
    **schedule: tuple[float, ...] | None,
) -> Report:
    """Price a model on a phone's CPU, GPU or NPU.

    Only MODEL's config is read; shape:llama-3.2-1b needs no files. Comma lists sweep.
    """
    given = {key: values for key, values in schedule.items() if values}
    if replay and given:
        raise InvalidOption(f"--replay takes its passes from the trace; drop --{min(given).replace('_', '-')}")
    devices = {profile: load_phone(profile) for profile in profiles}
    named = {spelling: quant_named(spelling) for spelling in quants if spelling != "auto"}
    trace = read_trace(replay) if replay else None
    model, spec, own_quant = _model(name, trace)
    rows = []
    for case in cases(profile=profiles, quant=quants, **({} if trace else _DEFAULTS | given)):
        label, spelling = case.pop("profile"), case.pop("quant")
        profile, quant = devices[label][1], named.get(spelling) or quant_nearest(own_quant)
        run = replayed_run(profile, spec, quant, trace) if trace else assumed_run(profile, spec, quant, **case)
        rows.append({"model": model, "profile": label, "quant": own_quant if spelling == "auto" else spelling} | run)
    for device, _ in devices.values():
        if trace and trace.cost.device != device:
            notice(
                inert(
                    f"Warning: {replay} was planned for another device ({trace.cost.device}), and its decoder may "
                    f"choose other passes on {device}; record it again with --cost-profile."
                )
            )
    for caveat in dict.fromkeys(caveat for row in rows for caveat in _caveats(row)):
        notice(inert(caveat))
    inputs = ("profile", "quant", *(() if trace else given))
    return Report(f"{model} on a phone", rows, inputs, _COLUMNS, _PLOTTED, list(_notes(rows, spec, trace)))


def _model(name: str | None, trace: Trace | None) -> tuple[str, ModelSpec, str]:
    if name is not None:
        source = LoadOptions().open(name)
        return source.name, source.spec, source.quant
    if trace is None:
        raise InvalidOption("there is nothing to price; give a MODEL such as shape:llama-3.2-1b, or --replay TRACE")
    return trace.model, trace.spec, trace.quant


def _caveats(row: Row) -> Iterator[str]:
    profile, format, quant = row["profile"], row["format"], row["quant"]
    if quant.lower() not in (format.lower(), *QUANTS):
        yield f"{profile} prices {quant} as its own {format}."
    if not row["calibrated"]:
        yield f"{profile} was not fitted on {format}, so its speed there is assumed."
    if not row["fits_memory"]:
        yield f"{size_text(row['weight_bytes'])} of {format} weights and their KV do not fit the memory of {profile}."


def _notes(rows: list[Row], spec: ModelSpec, trace: Trace | None) -> Iterator[str]:
    if spec.diffusion and not trace:
        yield from ("", "Tokens a pass are assumed, over cached keys and values: see --tokens-per-pass and --replay.")
    if len(rows) == 1:
        yield from ("", *table_lines(_OP_COLUMNS, rows[0]["ops"]))


def _cell(key: str, format: str = "", scale: float = 1) -> Callable[[Row], str]:
    return lambda row: "" if row.get(key) is None else f"{row[key] * scale if format else row[key]:{format}}"


def _used(phase: str, unit: str) -> Callable[[Row], str]:
    return lambda row: _cell(unit, ".0%")(row["utilisation"][phase])


_COLUMNS: Columns = {
    "profile": _cell("profile"),
    "format": _cell("format"),
    "prompt": _cell("prompt_tokens"),
    "output": _cell("output_tokens"),
    "window": _cell("window"),
    "passes": _cell("passes"),
    "TTFT ms": _cell("ttft_s", ".1f", 1e3),
    "ITL ms": _cell("itl_s", ".2f", 1e3),
    "prefill/s": _cell("prefill_tokens_per_s", ".1f"),
    "decode/s": _cell("decode_tokens_per_s", ".1f"),
    "joules": _cell("joules", ".4g"),
    "decode matrix": _used("decode", "matrix"),
    "decode memory": _used("decode", "memory"),
    "staged": lambda row: size_text(row["staged_bytes"]) if row["staged_bytes"] else "",
}
_OP_COLUMNS: Columns = {
    **{key: _cell(key) for key in ("phase", "op", "count")},
    **{key.upper(): _cell(key) for key in "mkn"},
    "ms": _cell("seconds", ".3f", 1e3),
    "bound": _cell("bound"),
}
_PLOTTED = {
    "seconds to the first token": ["ttft_s"],
    "decode, tokens/s": ["decode_tokens_per_s"],
    "joules a token": ["joules_per_token"],
}
