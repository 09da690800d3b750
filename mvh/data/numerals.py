"""Numbers as people write them: decimal commas, grouped thousands, signs, percentages and currencies."""

import re
import unicodedata

_EXPONENT = r"(?:[eE][-+]?\d+)?"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{other} '])\d{{3}}(?:\1\d{{3}})*|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}|inf|infinity", re.I | re.A)


_DIGITS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_DRESSED = re.compile(r"([-+]?)[$€£¥]? ?(-?)(.*?) ?([%$€£¥]?)(-?)", re.S)
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})


def to_number(text: str, mark: str) -> float | None:
    """The value of `text` if `mark` is the decimal mark; None if it is no number then."""
    if not text.isascii():
        if any(unicodedata.category(letter) == "No" for letter in text):  # normalising would turn 10³ into 103
            return None
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    match = _DRESSED.fullmatch(text)
    assert match is not None  # every part of the pattern is optional
    sign, inner_sign, digits, unit, last_sign = match.groups()
    signs = sign + inner_sign + last_sign
    # "2-" is a grade or a score, whereas accounts write "2.00-".
    if len(signs) > 1 or not _DIGITS[mark].fullmatch(digits) or (last_sign and digits.isdigit()):
        return None
    plain = digits.replace("," if mark == "." else ".", "").replace(" ", "").replace("'", "").replace(",", ".")
    value = float(signs + plain)
    return value / 100 if unit == "%" else value


def unit_of(text: str) -> str:
    """The percent or currency sign that a number is written with, if any."""
    sign = re.search("[%$€£¥]", unicodedata.normalize("NFKC", text))
    return sign[0] if sign else ""


def is_number(text: str) -> bool:
    """Whether `text` is a number under either decimal mark."""
    return to_number(text, ".") is not None or to_number(text, ",") is not None


def proves(text: str, mark: str) -> bool:
    """Whether `text` is a number only if `mark` is the decimal mark, as 1,5 is for the comma."""
    return to_number(text, mark) is not None and to_number(text, "," if mark == "." else ".") is None


def is_ambiguous(text: str) -> bool:
    """Whether `text` is a different number under each decimal mark, as 1,234 is."""
    point, comma = to_number(text, "."), to_number(text, ",")
    return point is not None and comma is not None and point != comma
