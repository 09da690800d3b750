"""Turn a column of text into numbers or categories, without guessing.

Numbers as people write them: decimal commas, grouped thousands, signs, percentages and currencies.
"""

import re
import unicodedata
from collections.abc import Collection
from functools import cached_property

import numpy as np
import pandas as pd

from mvh.data.io.reading import TEXT, RawTable, Reading, fold, option
from mvh.data.messages import listing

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


# Gaps in any column, and gaps only among numbers: "none" or "-" may well be a category.
_GAPS = {"", "NA", "na", "?", ".", "\\N"}
_GAPS_ANY_CASE = {"n/a", "#n/a", "#na", "n.a.", "nan", "-nan", "null", "<na>", "nat"}
_DASHES = {"-", "--", "---", "\u2013", "\u2014"}
_NUMERIC_GAPS = {"na", "none", "missing", "unknown", "..", *_DASHES}
_YES_NO = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[T ]\d.*)?",
    re.I,
)
_SPACES = re.compile(r"\s+")
_ABBREVIATION = re.compile("[A-Z]{2,5}")


def is_gap(text: str, *, among_numbers: bool = True) -> bool:
    """Whether `text` is one of the usual spellings of a missing value."""
    lower = text.lower()
    return text in _GAPS or lower in _GAPS_ANY_CASE or (among_numbers and lower in _NUMERIC_GAPS)


def is_dates(column: np.ndarray) -> bool:
    """Whether a column holds dates and nothing else."""
    values = [text for text in set(column.tolist()) if not is_gap(text)] if column.dtype == TEXT else []
    return bool(values) and all(_DATE.fullmatch(text) for text in values)


def is_codes(column: np.ndarray) -> bool:
    """Whether a column is all digits, some with leading zeros: codes such as 007, not amounts."""
    padded = np.strings.startswith(column, "0") & np.strings.isdigit(column) & (np.strings.str_len(column) > 1)
    return bool(padded.any()) and all(text.isdigit() or is_gap(text) for text in column.tolist())


def as_text(column: np.ndarray) -> np.ndarray:
    """Any column as text, with whole numbers written without a point and gaps empty."""
    if column.dtype == TEXT:
        return column
    return np.array(["" if value != value else str(value).removesuffix(".0") for value in column.tolist()], TEXT)


def row_as_text(table: RawTable, i: int) -> list[str]:
    """One sample's cells."""
    return [as_text(column[i : i + 1])[0] for column in table.columns]


def as_categories(column: np.ndarray, classes: Collection[str] = ()) -> pd.Categorical:
    """A column as labels. A spelling of a gap is a label too if it is among `classes`."""
    texts = as_text(column).tolist()
    distinct = set(texts)
    signs = any("+" in text for text in distinct)  # "-" beside "+" is a test's result
    gaps = {text for text in distinct if is_gap(text, among_numbers=False) or (text in _DASHES and not signs)}
    gaps.difference_update(classes)
    labels = {text: np.nan if text in gaps else _SPACES.sub(" ", text) for text in distinct}
    return pd.Categorical([labels[text] for text in texts])


def column_of_labels(name: str, column: np.ndarray, reading: Reading, *, literal: bool) -> pd.Categorical:
    """A column as labels. If it is `literal`, because the user or the format says that it is text, so is "NA".

    A fitted model's own classes settle the matter for its columns.
    """
    if fold(name) in reading.classes:
        return as_categories(column, reading.classes[fold(name)])
    values = as_categories(column)
    gaps = set(as_text(column)[values.isna()].tolist())
    words = sorted(text for text in gaps if text.lower() not in ("", "nan"))
    if not words or all(map(is_number, values.categories)):  # Among numbered classes, "NA" is a gap.
        return values
    if literal:
        reading.notes.append(f"in {name!r}, {listing(words)} is a class. Leave a cell empty if it is missing.")
        return as_categories(column, words)
    if "NA" in words and all(_ABBREVIATION.fullmatch(label) for label in values.categories):
        reading.notes.append(f"in {name!r}, 'NA' is missing. If it is a class, pass {option('text', name)}.")
    return values


class ColumnParser:
    """Reads the columns of one table. They share what they show about the decimal mark."""

    def __init__(self, table: RawTable, reading: Reading) -> None:
        self.table, self.reading = table, reading
        self._known_numbers = set(map(fold, reading.numbers))

    def parse(self, j: int) -> np.ndarray | pd.Categorical:
        """Column `j` as float64 (yes/no as 1/0), or as categories."""
        column = self.table.columns[j]
        values = column if column.dtype != TEXT else self._numbers(j)
        if values is None:
            return column_of_labels(self.table.names[j], column, self.reading, literal=self.table.literal)
        infinite = np.flatnonzero(np.isinf(values))
        if infinite.size:
            raise ValueError(f"{self._cell(infinite[0], j)}, which is infinite. Correct it, or leave the cell empty.")
        return values

    def _numbers(self, j: int) -> np.ndarray | None:
        column = self.table.columns[j]
        known = fold(self.table.names[j]) in self._known_numbers
        if not known and is_codes(column):
            return None
        if self._points_are_decimal and not (np.strings.find(column, "_") >= 0).any():  # float() accepts 1_2
            try:
                return np.where((column == "") | (column == "NA"), "nan", column).astype(np.float64)
            except ValueError:
                pass
        texts = column.tolist()
        distinct = {text for text in texts if not is_gap(text)}
        if distinct and all(text.lower() in _YES_NO for text in distinct):
            return np.array([_YES_NO.get(text.lower(), np.nan) for text in texts])
        words = {text for text in distinct if not is_number(text)}
        if words:
            self._refuse_stray_word(j, words, distinct - words, known)
            return None
        return self._written_numbers(j)

    def _refuse_stray_word(self, j: int, words: set[str], numbers: set[str], known: bool) -> None:
        texts = self.table.columns[j].tolist()
        rows = [i for i, text in enumerate(texts) if text in words]
        # Many cells of "<0.1" or "ND" don't hide the measurements beside them.
        measured = len(numbers) + any(not text.isdigit() for text in numbers) > len(words)
        if not (known or measured) and sum(text in numbers for text in texts) < len(rows):
            return
        others = f" (the first of {len(rows):,} such cells)" if len(rows) > 1 else ""
        header = " If that row is the header, give its number with header= (--header)." if rows[0] < 3 else ""
        raise ValueError(
            f"{self._cell(rows[0], j)}, which is not a number{others}. Correct it or leave the cell empty; "
            f"if the column holds categories, pass {option('text', self.table.names[j])}.{header}"
        )

    def _written_numbers(self, j: int) -> np.ndarray:
        written = self._written(j).tolist()
        mark = self._mark(j, written)
        values = np.full(len(written), np.nan)
        for i, (text, stored) in enumerate(zip(written, self.table.columns[j].tolist(), strict=True)):
            if is_gap(stored):
                continue
            value = to_number(text, mark) if text else float(stored)
            if value is None:
                raise ValueError(
                    f"{self._cell(i, j)}, but the column's decimal mark is {mark!r}. Use one mark throughout."
                )
            values[i] = value
        self._refuse_mixed_units(j, written, values)
        return values

    def _refuse_mixed_units(self, j: int, written: list[str], values: np.ndarray) -> None:
        """Beside 25%, 30 could be 30% or 3000%. A bare amount beside $25 is plain, and zero is zero in any unit."""
        rows: dict[str, list[int]] = {}
        for i in np.flatnonzero(np.abs(values) > 0).tolist():
            rows.setdefault(unit_of(written[i]), []).append(i)
        if "%" not in rows:
            rows.pop("", None)
        if len(rows) > 1:
            rare, *_, usual = sorted(rows.values(), key=len)
            raise ValueError(
                f"{self._cell(rare[0], j)}, but {self.table.place(usual[0])} is"
                f" {str(self.table.columns[j][usual[0]])!r}. Write all its numbers in one unit, with the same sign."
            )

    def _mark(self, j: int, written: list[str]) -> str:
        if self.reading.decimal:
            return self.reading.decimal
        marked = [(i, text) for i, text in enumerate(written) if "." in text or "," in text]
        for _, text in marked:
            for mark in ".,":
                if proves(text, mark):
                    return mark
        doubtful = next((i for i, text in marked if is_ambiguous(text)), None)
        if doubtful is None or ("," not in written[doubtful] and self._points_are_decimal):
            return "."
        if self._has_decimal_commas != self._has_decimal_points:
            return "," if self._has_decimal_commas else "."
        text = written[doubtful]
        raise ValueError(
            f"{self._cell(doubtful, j)}, which could be {to_number(text, '.'):g} or {to_number(text, ','):g}. "
            f"Pass {option('decimal', '.')} for the first or {option('decimal', ',')} for the second."
        )

    @cached_property
    def _points_are_decimal(self) -> bool:
        if self.reading.decimal:
            return self.reading.decimal == "."
        # Semicolons come from spreadsheets in countries where 1.234 is a thousand and more. So may a workbook's text.
        doubtful = self.table.separator == ";" or self.table.typed is not None
        return not self._has_decimal_commas and (not doubtful or self._has_decimal_points)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return self._shows(",")

    @cached_property
    def _has_decimal_points(self) -> bool:
        return self._shows(".")

    def _shows(self, mark: str) -> bool:
        columns = (self._written(j) for j, column in enumerate(self.table.columns) if column.dtype == TEXT)
        return any(proves(text, mark) for cells in columns for text in cells[np.strings.find(cells, mark) >= 0])

    def _written(self, j: int) -> np.ndarray:
        """The column without the cells that a workbook stores as numbers."""
        column = self.table.columns[j]
        return column if self.table.typed is None else np.where(self.table.typed[j], "", column)

    def _cell(self, i: int, j: int) -> str:
        table = self.table
        return f"{table.place(i)}, {table.feature} {table.names[j]!r} is {str(table.columns[j][i])[:60]!r}"
