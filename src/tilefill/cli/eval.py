"""`tilefill eval`."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from tilefill.cli.options import check_decoder_suits, decoder_options, generation_options, json_option, load_options
from tilefill.cli.output import counted, print_facts, print_json
from tilefill.decoding.request import Decoder
from tilefill.errors import InvalidOption
from tilefill.evaluate.accuracy import answer_tasks, tally
from tilefill.evaluate.journal import Journal
from tilefill.evaluate.perplexity import DEFAULT_WINDOW, check_scorable, perplexity
from tilefill.evaluate.tasks import PLACEHOLDER, Exam, read_exam
from tilefill.files import read_text
from tilefill.loading.runtime import LoadOptions, start
from tilefill.model.model import Model
from tilefill.model.options import OptionKeywords, Options


@click.command("eval")
@click.argument("name", metavar="MODEL")
@click.option(
    "--perplexity", "text_file", type=Path, metavar="FILE", help="Score a text in windows of -c (512) tokens."
)
@click.option("--chunks", type=click.IntRange(1), metavar="N", help="Perplexity: score only the first N windows.")
@click.option("--tasks", metavar="FILE", help="JSON Lines with prompt and answer, or demo-diffusion.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Tasks: score only the first N.")
@click.option("--template", metavar="TEXT", help="Tasks: a text in which {prompt} stands for each prompt.")
@click.option("--shots", type=click.IntRange(0), metavar="N", help="Tasks: show the last N as worked examples.")
@click.option("--output", type=Path, metavar="FILE", help="Tasks: record every answer as JSON Lines.")
@click.option("--resume", is_flag=True, default=None, help="Tasks: carry on from what --output already holds.")
@json_option
@load_options
@generation_options
@decoder_options
def command(
    name: str,
    text_file: Path | None,
    chunks: int | None,
    tasks: str | None,
    limit: int | None,
    template: str | None,
    shots: int | None,
    output: Path | None,
    resume: bool | None,
    as_json: bool,
    load: LoadOptions,
    generation: OptionKeywords,
    decoder: Decoder | None,
) -> None:
    """Measure perplexity on a text, or accuracy on tasks."""
    if text_file is not None and tasks is None:
        for_tasks = {"--limit": limit, "--template": template, "--shots": shots, "--output": output, "--resume": resume}
        for_sampling = {f"--{keyword.replace('_', '-')}": True for keyword in generation}
        _refuse_any({**for_tasks, **for_sampling, "a decoder option": decoder}, "--perplexity")
        _report_perplexity(name, load, text_file, chunks, as_json)
    elif tasks is not None and text_file is None:
        _refuse_any({"--chunks": chunks}, "--tasks")
        if resume and output is None:
            raise InvalidOption("--resume has no file to carry on from; add --output FILE")
        exam = read_exam(tasks, PLACEHOLDER if template is None else template, shots or 0, limit)
        check_decoder_suits(name, load, decoder)
        generation["decoder"] = decoder
        _report_accuracy(name, load, generation, exam, output, bool(resume), as_json)
    else:
        raise InvalidOption("eval measures one thing at a time; give either --perplexity FILE or --tasks FILE")


def _refuse_any(flags: dict[str, Any], mode: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InvalidOption(f"{flag} does not apply to {mode}; drop it")


def _report_perplexity(name: str, load: LoadOptions, file: Path, chunks: int | None, as_json: bool) -> None:
    text, window = read_text(file), load.context or DEFAULT_WINDOW
    check_scorable(load.open(name).spec, window)
    runtime = start(name, replace(load, context=window))
    with Model(runtime):
        score = perplexity(runtime, text, window, chunks)
    if as_json:
        print_json(asdict(score))
    else:
        print_facts(
            {
                "Perplexity": f"{score.perplexity:.4f} ± {score.standard_error:.4f}",
                "Scored": f"{counted(score.scored_tokens, 'token')} in {counted(score.chunks, 'window')} of {window}",
            }
        )


def _report_accuracy(
    name: str,
    load: LoadOptions,
    generation: OptionKeywords,
    exam: Exam,
    output: Path | None,
    resume: bool,
    as_json: bool,
) -> None:
    settings = _settings(name, load, generation, exam)
    journal = None if output is None else Journal(output, settings, exam.fingerprint, resume=resume)
    runtime = start(name, load)
    with Model(runtime):
        score = tally(answer_tasks(runtime, exam, generation, journal))
    if as_json:
        print_json(asdict(score) | {"settings": settings})
        return
    low, high = score.ci95
    print_facts(
        {
            "Accuracy": f"{score.accuracy:.1%} ({score.correct} of {score.n}; 95% interval {low:.1%} to {high:.1%})",
            "Cut off": f"{counted(score.truncated, 'answer')}, by the token limit",
            "Output": f"{counted(score.output_tokens, 'token')}, {score.output_tokens / score.passes:.2f} per pass",
            "Cost": f"{counted(score.passes, 'pass', 'passes')}, {counted(score.rows, 'row')}, {score.total_s:.1f} s",
        }
    )


def _settings(name: str, load: LoadOptions, generation: OptionKeywords, exam: Exam) -> dict[str, Any]:
    """All that can change an answer, with defaults filled in. Threads and tracing cannot."""
    loading = {key: value for key, value in asdict(load).items() if key not in ("threads", "trace")}
    return {
        "model": os.path.realpath(name) if os.path.exists(name) else name,  # noqa: PTH110
        **loading,
        **asdict(Options.from_keywords(generation)),
        "template": exam.template,
        "shots": len(exam.shots),
    }
