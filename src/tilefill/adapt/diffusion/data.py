"""The user's own examples, from `--data`."""

from pathlib import Path
from typing import Any

import numpy as np

from tilefill.adapt.diffusion.corpus import Example, encode_request
from tilefill.errors import InvalidOption, TilefillError
from tilefill.text.examples import json_lines, task_from
from tilefill.text.messages import checked_messages
from tilefill.text.tokenizer import Tokenizer

MAX_TOKENS = 2048
"""A lesson holds a whole example, and its activations stay in memory for the backward pass."""


def read_examples(path: Path, tokenizer: Tokenizer, stop_token: int, context: int) -> list[Example]:
    examples, most = [], min(context, MAX_TOKENS)
    for line, fields in json_lines(path, str(path)):
        task = None if "messages" in fields else task_from(fields, str(path), line)
        try:
            prompt, text = (encode_request(tokenizer, task.prompt), task.answer) if task else _chat(fields, tokenizer)
            answer = [*tokenizer.encode(text), stop_token]
            if len(prompt) + len(answer) > most:
                raise InvalidOption(f"it has {len(prompt) + len(answer)} tokens, and {most} fit; shorten or split it")
        except TilefillError as error:
            raise InvalidOption(f"{path}, line {line}: {error}") from None
        examples.append(Example(np.array(prompt, np.int32), np.array(answer, np.int32)))
    return examples


def _chat(fields: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], str]:
    *earlier, last = checked_messages(fields["messages"])
    if not earlier or last["role"] != "assistant" or not last["content"].strip() or last.get("tool_calls"):
        raise InvalidOption("these messages do not end in an answer; give a request, and the assistant's text last")
    return tokenizer.encode_chat(earlier, {"tools": fields["tools"]} if fields.get("tools") else None), last["content"]
