"""The answer that an output gives, and whether it is a task's."""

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


def extracted_answer(output: str) -> str:
    """What a vote compares: the number that a text with words concludes with, or else the text itself."""
    plain = _plain(output)
    has_words = "####" in plain or any(character.isalpha() for character in plain)
    number = _number_given(plain) if has_words or re.fullmatch(rf"\s*{_NUMBER}\.?\s*", plain) else None
    if number is not None:
        return f"{number.normalize():f}"
    return " ".join([output, *_BOXED.findall(plain)][-1].split()).casefold().removesuffix(".")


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
