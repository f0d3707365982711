"""`tilefill adapt`."""

from pathlib import Path

import click

from tilefill.adapt.heads import train_heads
from tilefill.cli.options import packing_options
from tilefill.cli.prompts import prompt_from_file
from tilefill.errors import InvalidOption
from tilefill.loading.packing import check_new_folder
from tilefill.loading.runtime import LoadOptions, start
from tilefill.model.model import Model
from tilefill.progress import notice


@click.command("adapt")
@click.argument("name", metavar="MODEL")
@click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="A new or empty folder.")
@click.option(
    "--heads", type=click.IntRange(1, 8), is_flag=False, flag_value=3, metavar="[N]", help="Train N draft heads: 3."
)
@click.option("--tokens", type=click.IntRange(100), default=30_000, metavar="N", help="Of training text: 30000.")
@click.option("--prompts", type=Path, metavar="FILE", help="Your own requests for the model to answer, one a line.")
@packing_options
def command(name: str, output: Path, heads: int | None, tokens: int, prompts: Path | None, load: LoadOptions) -> None:
    """Train draft heads for a frozen model, on text that it writes itself.

    Use them with `run MODEL --draft DIR`. If this is stopped, run it again to resume.
    """
    if heads is None:
        raise InvalidOption("adapt needs to be told what to train; add --heads")
    check_new_folder(output)
    lines = [] if prompts is None else prompt_from_file(prompts).split("\n")
    source = load.open(name)
    source.spec.require_language_model()
    if source.spec.diffusion:
        raise InvalidOption(f"{name} is a diffusion model, and heads draft for a left-to-right one; name one of those")
    runtime = start(source, load)
    with Model(runtime):
        trained = train_heads(runtime, output, heads, tokens, [line.strip() for line in lines if line.strip()])
    shares = ", ".join(f"{accuracy:.0%}" for accuracy in trained.accuracies)
    notice(f"Saved heads in {output}, from {trained.tokens} tokens. Right first guesses, held out: {shares}.")
