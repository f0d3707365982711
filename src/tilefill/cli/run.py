"""`tilefill run`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from tilefill.cli.answer import show_answer, summary
from tilefill.cli.chat import chat
from tilefill.cli.options import check_decoder_suits, decoder_options, generation_options, json_option, load_options
from tilefill.cli.output import print_json
from tilefill.cli.prompts import prompt_from_file, prompt_from_stdin, stdin_has_unread_input
from tilefill.decoding.request import Decoder
from tilefill.errors import InvalidOption
from tilefill.loading.runtime import LoadOptions, start
from tilefill.model.model import Model
from tilefill.model.options import OptionKeywords, Prompt
from tilefill.progress import notice


@click.command("run")
@click.argument("name", metavar="MODEL")
@click.option("-p", "--prompt", "text", metavar="TEXT", help="The prompt.")
@click.option("-f", "--file", type=Path, metavar="FILE", help="Read the prompt from a file.")
@click.option("--system", metavar="TEXT", help="A system message.")
@json_option
@load_options
@generation_options
@decoder_options
def command(
    name: str,
    text: str | None,
    file: Path | None,
    system: str | None,
    as_json: bool,
    load: LoadOptions,
    generation: OptionKeywords,
    decoder: Decoder | None,
) -> None:
    """Answer a prompt, or chat.

    MODEL is a folder, a hub id such as org/name, or demo-diffusion. The prompt comes from -p, -f or piped input;
    with none of them, a chat starts.
    """
    raw = generation.get("raw", False)
    if raw and system is not None:
        raise InvalidOption("--raw skips the chat template, which --system needs; drop one of the two")
    question = _question(text, file)
    if question is None and (raw or as_json):
        raise InvalidOption(f"{'--raw' if raw else '--json'} does not apply to a chat; give a prompt with -p or -f")
    check_decoder_suits(name, load, decoder)
    generation["decoder"] = decoder
    opening = [] if system is None else [{"role": "system", "content": system}]

    runtime = start(name, load)
    if (text is not None or file is not None) and stdin_has_unread_input():
        notice("Piped input is ignored when -p or -f gives the prompt.")
    with Model(runtime) as model:

        def answer(prompt: Prompt) -> str:
            if as_json:
                result = model.generate(prompt, **generation)
                print_json(asdict(result))
            else:
                result = show_answer(model.stream(prompt, **generation), has_canvas=runtime.spec.diffusion is not None)
            notice(summary(result))
            return result.text

        if question is None:
            chat(answer, opening)
        else:
            answer(question if raw else [*opening, {"role": "user", "content": question}])


def _question(text: str | None, file: Path | None) -> str | None:
    """None asks for a chat."""
    if text is not None and file is not None:
        raise InvalidOption("-p and -f both give the prompt; drop one of the two")
    if text == "":
        raise InvalidOption("the prompt is empty; give some text after -p")
    if text is not None:
        return text
    if file is not None:
        return prompt_from_file(file)
    return None if sys.stdin.isatty() else prompt_from_stdin()
