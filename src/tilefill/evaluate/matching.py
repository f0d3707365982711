"""Whether an output gives a task's answer."""

import re
from decimal import Decimal

# A hyphen straight after a word or a number is a dash or a subtraction, not a sign.
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_MARKED = re.compile(rf"####[\s*$]*({_NUMBER})")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_PLAIN_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "$"}


def is_correct(output: str, answer: str) -> bool:
    """An answer with `#### number` is compared as a number; any other as trimmed text."""
    marked = _MARKED.findall(_plain(answer))
    if not marked:
        return output.strip() == answer.strip()
    return _number_given(_plain(output)) == _value(marked[-1])


def _number_given(output: str) -> Decimal | None:
    if marked := _MARKED.findall(output):
        return _value(marked[-1])
    if boxes := _BOXED.findall(output):
        # A box with several numbers, such as a fraction, is not any one of them.
        inside = re.findall(_NUMBER, boxes[-1])
        return _value(inside[0]) if len(inside) == 1 else None
    numbers = re.findall(_NUMBER, output)
    return _value(numbers[-1]) if numbers else None


def _plain(text: str) -> str:
    for spelling, plain in _PLAIN_SPELLINGS.items():
        text = text.replace(spelling, plain)
    return text


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))
