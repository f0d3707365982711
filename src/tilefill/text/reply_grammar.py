"""Writes a reply's form as a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backtracks. So each marker is one lexeme with the text before it, and free text is
defined so that it cannot run past a marker.
"""

import json
import re

from tilefill.text.call_format import ID, ID_LENGTH, CallFormat
from tilefill.text.reply import END_THINK, THINK, ReplyForm
from tilefill.text.tools import Toolbox

_TERMINALS = [
    "ANY: /(?s:.*)/",
    r"BLANKS: /[ \t\r\n]*/",
    # SentencePiece begins a text with a space, and a blank line follows a thought.
    r"GAP: /[ \n]{1,2}/",
    f"ID: /[A-Za-z0-9]{{{ID_LENGTH}}}/",
]


def reply_grammar(form: ReplyForm) -> str:
    rules, answers = list(_TERMINALS), list[str]()
    if form.schema:
        rules.append(f"value: {form.schema}")
        answers.append("GAP? value")
    if form.allows_prose and form.calls:
        before = "BLANKS" if form.calls_come_first else "ANY"
        rules.append(f"PROSE: ANY & ~(BLANKS {_quoted(THINK)} ANY) & ~({before} {_quoted(form.calls.marker)} ANY)")
        answers.append("PROSE")
    if form.toolbox and form.calls:
        rules += _calls(form, form.toolbox, form.calls)
        answers.append("calls")
    rules += [
        f"THOUGHT: ANY & ~(ANY {_quoted(END_THINK)} ANY)",
        _through("think", "GAP?", THINK, form),
        _through("thought", "THOUGHT", END_THINK, form),
    ]
    thinking = "thought" if form.thought_is_open else "(think thought)?" if form.thinks or form.allows_prose else ""
    return "\n".join([f"start: {thinking} ({' | '.join(answers)})", *rules])


def _calls(form: ReplyForm, toolbox: Toolbox, layout: CallFormat) -> list[str]:
    more = f"({_literal(layout.between, form)} call)*" if toolbox.parallel and layout.between else ""
    opening, middle = _literal(layout.opening.removeprefix(layout.marker), form), _literal(layout.middle, form)
    return [
        _through("marker", "GAP?" if form.calls_come_first else "PROSE", layout.marker, form),
        f"calls: marker {opening} call {more} {_literal(layout.closing, form)}",
        "call: " + " | ".join(f"{_quoted(name)} {middle} arguments{at}" for at, name in enumerate(toolbox.rules)),
        *(f"arguments{at}: {rule}" for at, rule in enumerate(toolbox.rules.values())),
    ]


def _through(name: str, before: str, marker: str, form: ReplyForm) -> str:
    """A rule for a marker and the text before it."""
    if marker in form.control:
        return f"{name}: {before} <[{form.control[marker]}]>"
    return f"{name}[lazy]: {before} {_quoted(marker)}"


def _literal(text: str, form: ReplyForm) -> str:
    symbols = {ID: "ID"} | {marker: f"<[{token}]>" for marker, token in form.control.items()}
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(symbols, key=len, reverse=True)))})", text)
    return " ".join(symbols.get(piece) or _quoted(piece) for piece in pieces if piece)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
