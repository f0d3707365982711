"""Reads a tasks file, and words each task as a prompt."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilefill.checkpoint.source import DEMO_FOLDER, DEMO_NAME
from tilefill.errors import InvalidOption
from tilefill.files import parse_json, read_text
from tilefill.model.options import Prompt

PLACEHOLDER = "{prompt}"
_FORM = 'write each task on one line, as {"prompt": "...", "answer": "..."}'


class Task(NamedTuple):
    line: int
    prompt: str
    answer: str


@dataclass(frozen=True)
class Exam:
    """The tasks to score, and how they are put to the model."""

    name: str
    tasks: list[Task]
    shots: list[Task]
    template: str
    fingerprint: str
    """Of every prompt and answer in the file, however it was saved."""

    def prompt(self, task: Task, *, raw: bool) -> Prompt:
        """Worked examples are earlier turns of a chat or, with `raw`, earlier paragraphs."""
        if raw:
            gap = "\n" if self.template.endswith(PLACEHOLDER) else "" if self.template[-1].isspace() else " "
            return "\n\n".join([*(self._worded(shot) + gap + shot.answer for shot in self.shots), self._worded(task)])
        messages = []
        for shot in self.shots:
            messages += [{"role": "user", "content": self._worded(shot)}, {"role": "assistant", "content": shot.answer}]
        return [*messages, {"role": "user", "content": self._worded(task)}]

    def _worded(self, task: Task) -> str:
        return self.template.replace(PLACEHOLDER, task.prompt)  # not format(): templates hold braces, as in \boxed{}


def read_exam(name: str, template: str = PLACEHOLDER, shots: int = 0, limit: int | None = None) -> Exam:
    """Every line is checked, whatever the limit. The last `shots` tasks become examples and are not scored."""
    if PLACEHOLDER not in template:
        raise InvalidOption(f"the template has no {PLACEHOLDER}; put that where each task's prompt goes")
    bundled = name == DEMO_NAME and not os.path.exists(name)  # noqa: PTH110
    text = read_text(DEMO_FOLDER / "tasks.jsonl" if bundled else Path(name))
    # Not splitlines(): it also breaks at characters that a JSON string may hold.
    # Files joined end to end keep their byte order marks.
    lines = enumerate(re.split(r"(?:\r\n?|\n)\ufeff?", text), 1)
    tasks = [_task(line.strip(), name, number) for number, line in lines if line.strip()]
    if not tasks:
        raise InvalidOption(f"{name} holds no tasks; {_FORM}")
    scored = len(tasks) - shots
    if scored < 1:
        raise InvalidOption(f"{shots} shots leave no task in {name} to score; give at most {len(tasks) - 1}")
    content = json.dumps([(task.prompt, task.answer) for task in tasks])
    return Exam(name, tasks[:scored][:limit], tasks[scored:], template, hashlib.sha256(content.encode()).hexdigest())


def _task(line: str, name: str, number: int) -> Task:
    where = f"{name}, line {number}"
    try:
        fields = parse_json(line, where, error=InvalidOption)
    except InvalidOption as error:
        cause = str(error).rpartition(";")[0].replace(f"{where}, line 1:", f"{where}:")
        raise InvalidOption(f"{cause}; {_FORM}") from None
    if not isinstance(fields, dict):
        raise InvalidOption(f"{where}: not a JSON object; {_FORM}")
    if type(fields.get("answer")) in (int, float):
        fields["answer"] = str(fields["answer"])
    prompt_key = "question" if "question" in fields and "prompt" not in fields else "prompt"
    return Task(number, _text(fields, prompt_key, where), _text(fields, "answer", where))


def _text(fields: dict[str, Any], key: str, where: str) -> str:
    if key not in fields:
        raise InvalidOption(f'{where}: there is no "{key}"; {_FORM}')
    value = fields[key]
    if not isinstance(value, str) or not value.strip():
        raise InvalidOption(f'{where}: "{key}" is {json.dumps(value):.40}; give a string that is not empty')
    if re.search("[\ud800-\udfff]", value):
        raise InvalidOption(f'{where}: "{key}" holds a lone surrogate; give valid Unicode')
    return value
