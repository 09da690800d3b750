"""Parse cells and columns of text as numbers, missing values or categories.

Numbers are read as people write them, with decimal commas, grouped thousands, accounting signs, percentages and
currencies. A cell that could be two different numbers is an error.
"""

import re
import unicodedata
from collections.abc import Collection
from functools import cached_property

import numpy as np
import pandas as pd

from mvh.data.io.reading import TEXT, RawTable, Reading, option
from mvh.data.messages import fold, listing

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_SIGNS_AND_UNITS = re.compile(r"([-+]?)[$€£¥]? ?(-?)(.*?) ?([%$€£¥]?)(-?)", re.S)
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})

# Spellings of a missing value. Some count only among numbers, since "none" or "-" may well be a category.
_MISSING = {"", "NA", "na", "?", ".", "\\N"}
_MISSING_ANY_CASE = {"n/a", "#n/a", "#na", "n.a.", "nan", "-nan", "null", "<na>", "nat"}
_DASHES = {"-", "--", "---", "\u2013", "\u2014"}
_MISSING_AMONG_NUMBERS = {"na", "none", "missing", "unknown", "..", *_DASHES}
_YES_NO = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[T ]\d.*)?",
    re.I,
)
_SPACES = re.compile(r"\s+")
_ABBREVIATION = re.compile("[A-Z]{2,5}")


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    """Build the pattern of an unsigned number with the decimal mark `mark`.

    Digits may be grouped in threes by `other`, a space or an apostrophe, or in the Indian way (12,34,567) by `other`.
    """
    grouped = rf"[1-9]\d{{0,2}}([{other} '])\d{{3}}(?:\1\d{{3}})*|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}"
    return re.compile(rf"(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}|inf|infinity", re.I | re.A)


_DIGITS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def to_number(text: str, mark: str) -> float | None:
    """Parse a number that is written with the decimal mark `mark`, or return None if `text` is no such number.

    Examples:
        >>> to_number("1.234,5", ","), to_number("(12%)", "."), to_number("1,5", ".")
        (1234.5, -0.12, None)
    """
    if not text.isascii():
        if any(unicodedata.category(letter) == "No" for letter in text):  # Normalising would turn 10³ into 103.
            return None
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    match = _SIGNS_AND_UNITS.fullmatch(text)
    assert match is not None  # Every part of the pattern is optional.
    sign, inner_sign, digits, unit, last_sign = match.groups()
    signs = sign + inner_sign + last_sign
    # A trailing minus is a sign in accounts ("2.00-"), but after an integer ("2-") it marks a grade or a score.
    if len(signs) > 1 or not _DIGITS[mark].fullmatch(digits) or (last_sign and digits.isdigit()):
        return None
    plain = digits.replace("," if mark == "." else ".", "").replace(" ", "").replace("'", "").replace(",", ".")
    value = float(signs + plain)
    return value / 100 if unit == "%" else value


def is_number(text: str) -> bool:
    """Return whether `text` is a number under either decimal mark."""
    return to_number(text, ".") is not None or to_number(text, ",") is not None


def _requires_mark(text: str, mark: str) -> bool:
    """Return whether `text` is a number only if `mark` is the decimal mark, as "1,5" is for the comma."""
    return to_number(text, mark) is not None and to_number(text, "," if mark == "." else ".") is None


def _is_ambiguous(text: str) -> bool:
    """Return whether `text` is a different number under each decimal mark, as "1,234" is."""
    point = to_number(text, ".")
    comma = to_number(text, ",")
    return point is not None and comma is not None and point != comma


def _unit_of(text: str) -> str:
    """Return the percent or currency sign in `text`, or an empty string."""
    sign = re.search("[%$€£¥]", unicodedata.normalize("NFKC", text))
    return sign[0] if sign else ""


def is_missing(text: str, *, among_numbers: bool = True) -> bool:
    """Return whether `text` is one of the usual spellings of a missing value."""
    lower = text.lower()
    return text in _MISSING or lower in _MISSING_ANY_CASE or (among_numbers and lower in _MISSING_AMONG_NUMBERS)


def is_date_column(column: np.ndarray) -> bool:
    """Return whether every observed cell of a column is a date."""
    values = [text for text in set(column.tolist()) if not is_missing(text)] if column.dtype == TEXT else []
    return bool(values) and all(_DATE.fullmatch(text) for text in values)


def is_code_column(column: np.ndarray) -> bool:
    """Return whether a column is all digits, some with leading zeros: codes such as 007, rather than amounts."""
    padded = np.strings.startswith(column, "0") & np.strings.isdigit(column) & (np.strings.str_len(column) > 1)
    return bool(padded.any()) and all(text.isdigit() or is_missing(text) for text in column.tolist())


def raw_column(values: pd.Series) -> np.ndarray:
    """Convert a Series to a column of a `RawTable`: numbers if it is numeric, and otherwise text."""
    if values.dtype.kind in "iu" and not values.hasnans:
        return values.to_numpy(dtype=f"{values.dtype.kind}8")  # float64 would round long integer ids.
    if values.dtype.kind in "iufb":
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    texts = ["" if is_absent else str(value).strip() for value, is_absent in zip(values, values.isna(), strict=True)]
    return np.array(texts, dtype=TEXT)


def as_text(column: np.ndarray) -> np.ndarray:
    """Convert a column to text. Integers are written without a decimal point, and missing values are empty."""
    if column.dtype == TEXT:
        return column
    return np.array(["" if value != value else str(value).removesuffix(".0") for value in column.tolist()], TEXT)


def row_as_text(table: RawTable, i: int) -> list[str]:
    """Return the cells of sample `i` as text."""
    return [as_text(column[i : i + 1])[0] for column in table.columns]


def column_of_labels(name: str, column: np.ndarray, reading: Reading, *, literal: bool) -> pd.Categorical:
    """Convert a column to labels, and decide whether text such as "NA" is a class or a missing value.

    Args:
        name: the column's name.
        column: (samples,), its cells.
        reading: receives a note on the decision. If it has a fitted model's classes for this column, they decide.
        literal: whether the user or the file format declares the column to be text, in which case "NA" is a class.
    """
    if fold(name) in reading.classes:
        return _as_categories(column, reading.classes[fold(name)])
    values = _as_categories(column)
    missing = set(as_text(column)[values.isna()].tolist())
    words = sorted(text for text in missing if text.lower() not in ("", "nan"))
    if not words or all(map(is_number, values.categories)):  # Among numbered classes, "NA" is a missing value.
        return values
    if literal:
        reading.notes.append(f"in {name!r}, {listing(words)} is a class. Leave a cell empty if it is missing.")
        return _as_categories(column, words)
    if "NA" in words and all(_ABBREVIATION.fullmatch(label) for label in values.categories):
        reading.notes.append(f"in {name!r}, 'NA' is missing. If it is a class, pass {option('text', name)}.")
    return values


def _as_categories(column: np.ndarray, classes: Collection[str] = ()) -> pd.Categorical:
    """Convert a column to labels. A spelling of a missing value is kept as a label if it is among `classes`."""
    texts = as_text(column).tolist()
    distinct = set(texts)
    signs = any("+" in text for text in distinct)  # Beside "+", a "-" is the result of a test.
    missing = {text for text in distinct if is_missing(text, among_numbers=False) or (text in _DASHES and not signs)}
    missing.difference_update(classes)
    labels = {text: np.nan if text in missing else _SPACES.sub(" ", text) for text in distinct}
    return pd.Categorical([labels[text] for text in texts])


class ColumnParser:
    """Parses the columns of one table, pooling their evidence about the decimal mark.

    Throughout, `i` is the index of a sample and `j` that of a column.
    """

    def __init__(self, table: RawTable, reading: Reading) -> None:
        self.table = table
        self.reading = reading
        self._known_numbers = set(map(fold, reading.numbers))

    def parse(self, j: int) -> np.ndarray | pd.Categorical:
        """Parse column `j` as float64, with yes/no and true/false as 1/0, or else as categories."""
        column = self.table.columns[j]
        values = column if column.dtype != TEXT else self._parse_numbers(j)
        if values is None:
            return column_of_labels(self.table.names[j], column, self.reading, literal=self.table.literal)
        infinite = np.flatnonzero(np.isinf(values))
        if infinite.size:
            raise ValueError(
                f"{self._describe_cell(infinite[0], j)}, which is infinite. Correct it, or leave the cell empty."
            )
        return values

    def _parse_numbers(self, j: int) -> np.ndarray | None:
        """Parse a column of text as numbers, or return None if it holds categories."""
        column = self.table.columns[j]
        known = fold(self.table.names[j]) in self._known_numbers
        if not known and is_code_column(column):
            return None
        # Try NumPy's fast conversion first. It would read "1_2" as 12, so underscores rule it out.
        if self._points_are_decimal and not (np.strings.find(column, "_") >= 0).any():
            try:
                return np.where((column == "") | (column == "NA"), "nan", column).astype(np.float64)
            except ValueError:
                pass
        texts = column.tolist()
        distinct = {text for text in texts if not is_missing(text)}
        if distinct and all(text.lower() in _YES_NO for text in distinct):
            return np.array([_YES_NO.get(text.lower(), np.nan) for text in texts])
        words = {text for text in distinct if not is_number(text)}
        if words:
            self._check_stray_words(j, words, distinct - words, known)
            return None
        return self._parse_formatted(j)

    def _check_stray_words(self, j: int, words: set[str], numbers: set[str], known: bool) -> None:
        """Raise `ValueError` if a column that contains words is numeric all the same, rather than categorical.

        It is numeric if it was in training (`known`), if it has more distinct numbers than distinct words, or if at
        least half of its observed cells are numbers.
        """
        texts = self.table.columns[j].tolist()
        rows = [i for i, text in enumerate(texts) if text in words]
        # Distinct values are counted, so that many cells of "<0.1" or "ND" cannot outvote the measurements.
        measured = len(numbers) + any(not text.isdigit() for text in numbers) > len(words)
        if not (known or measured) and sum(text in numbers for text in texts) < len(rows):
            return
        others = f" (the first of {len(rows):,} such cells)" if len(rows) > 1 else ""
        header = " If that row is the header, give its number with header= (--header)." if rows[0] < 3 else ""
        raise ValueError(
            f"{self._describe_cell(rows[0], j)}, which is not a number{others}. Correct it or leave the cell empty; "
            f"if the column holds categories, pass {option('text', self.table.names[j])}.{header}"
        )

    def _parse_formatted(self, j: int) -> np.ndarray:
        """Parse a column cell by cell, allowing for digit groups, signs and units."""
        written = self._text_cells(j).tolist()
        mark = self._decimal_mark(j, written)
        values = np.full(len(written), np.nan)
        for i, (text, stored) in enumerate(zip(written, self.table.columns[j].tolist(), strict=True)):
            if is_missing(stored):
                continue
            value = to_number(text, mark) if text else float(stored)
            if value is None:
                raise ValueError(
                    f"{self._describe_cell(i, j)}, but the column's decimal mark is {mark!r}. Use one mark throughout."
                )
            values[i] = value
        self._check_units(j, written, values)
        return values

    def _check_units(self, j: int, written: list[str], values: np.ndarray) -> None:
        """Raise `ValueError` if a column mixes units.

        Beside 25%, a bare 30 could be 30% or 3000%. A bare amount beside $25 is unambiguous, and so is zero.
        """
        rows: dict[str, list[int]] = {}
        for i in np.flatnonzero(np.abs(values) > 0).tolist():
            rows.setdefault(_unit_of(written[i]), []).append(i)
        if "%" not in rows:
            rows.pop("", None)
        if len(rows) > 1:
            rare, *_, usual = sorted(rows.values(), key=len)
            raise ValueError(
                f"{self._describe_cell(rare[0], j)}, but {self.table.locate(usual[0])} is"
                f" {str(self.table.columns[j][usual[0]])!r}. Write all its numbers in one unit, with the same sign."
            )

    def _decimal_mark(self, j: int, written: list[str]) -> str:
        """Determine a column's decimal mark: from the options, else from its own cells, else from the whole table."""
        if self.reading.decimal:
            return self.reading.decimal
        marked = [(i, text) for i, text in enumerate(written) if "." in text or "," in text]
        for _, text in marked:
            for mark in ".,":
                if _requires_mark(text, mark):
                    return mark
        ambiguous = next((i for i, text in marked if _is_ambiguous(text)), None)
        if ambiguous is None or ("," not in written[ambiguous] and self._points_are_decimal):
            return "."
        if self._has_decimal_commas != self._has_decimal_points:
            return "," if self._has_decimal_commas else "."
        by_point, by_comma = (to_number(written[ambiguous], mark) for mark in ".,")
        raise ValueError(
            f"{self._describe_cell(ambiguous, j)}, which could be {by_point:g} or {by_comma:g}. "
            f"Pass {option('decimal', '.')} for the first or {option('decimal', ',')} for the second."
        )

    @cached_property
    def _points_are_decimal(self) -> bool:
        """Whether a point can be taken as the decimal mark without further evidence from the column."""
        if self.reading.decimal:
            return self.reading.decimal == "."
        # Files separated by semicolons come from locales in which 1.234 means 1234. The text in a workbook may too.
        may_group_by_points = self.table.separator == ";" or self.table.typed is not None
        return not self._has_decimal_commas and (not may_group_by_points or self._has_decimal_points)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return self._some_cell_requires(",")

    @cached_property
    def _has_decimal_points(self) -> bool:
        return self._some_cell_requires(".")

    def _some_cell_requires(self, mark: str) -> bool:
        """Return whether any cell of the table is a number only under this decimal mark."""
        columns = (self._text_cells(j) for j, column in enumerate(self.table.columns) if column.dtype == TEXT)
        return any(_requires_mark(text, mark) for cells in columns for text in cells[np.strings.find(cells, mark) >= 0])

    def _text_cells(self, j: int) -> np.ndarray:
        """Return column `j` with the cells that a workbook stores as numbers made empty."""
        column = self.table.columns[j]
        return column if self.table.typed is None else np.where(self.table.typed[j], "", column)

    def _describe_cell(self, i: int, j: int) -> str:
        table = self.table
        return f"{table.locate(i)}, {table.feature} {table.names[j]!r} is {str(table.columns[j][i])[:60]!r}"
