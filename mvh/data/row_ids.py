"""Decide which column of a table names its samples."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from mvh.data.cells import as_text, is_codes, is_dates, is_gap
from mvh.data.messages import listing, suggest
from mvh.data.numerals import is_number
from mvh.data.reading import RawTable, Reading, fold, option

BY_POSITION = "no column holds ids, so rows are paired by position."
_THINGS = "sample|patient|subject|participant|specimen|donor|case|cell|record|row|obs|user|customer|item"
_SURE = re.compile(rf"(.* )?(id|ids|identifier|uuid|barcode)|id .*|({_THINGS})(id|s? (names?|no|nr|number|code))")
_LIKELY = re.compile(rf"({_THINGS})s?|index|key|names?|row ?names?|unnamed 0( \d+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_id_name(name: str) -> bool:
    """Whether a header such as "id", "Sample ID" or "patient" announces ids."""
    return bool(_SURE.fullmatch(_words(name)) or _LIKELY.fullmatch(_words(name)))


def find_column(names: Sequence[str], wanted: str) -> int:
    """The position of a column that an option names, whatever its spaces and letter case."""
    matches = [j for j, name in enumerate(names) if name == wanted]
    matches = matches or [j for j, name in enumerate(names) if fold(name) == fold(wanted)]
    if not matches:
        raise ValueError(f"there is no column {wanted!r}; it has {listing(names)}.{suggest(wanted, names)}")
    return matches[0]


def id_columns(table: RawTable, reading: Reading) -> list[int]:
    """The columns whose header says that they hold ids. None of them becomes a feature unless the user asks."""
    features = {fold(name) for name in (*reading.features, *reading.text)}
    found = []
    for j, name in enumerate(table.names):
        if (j == 0 and (table.keyed or not name)) or (is_id_name(name) and fold(name) not in features):
            column = as_text(table.columns[j])
            measured = any(map(_has_fraction, column[:100].tolist()))
            unnamed = j == 0 and (table.keyed or not name)
            presumed = j == 0 and reading.id is None  # so that a repeated sample is reported
            if unnamed or (not measured and (presumed or _distinct(column) or _is_sure(name))):
                found.append(j)
    return found


def choose_key(table: RawTable, reading: Reading, candidates: list[int]) -> int | None:
    """The column of ids, or None if rows go by position. A note says which rule applied."""
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    if isinstance(reading.id, str):
        if table.keyed and fold(reading.id) not in map(fold, table.names):
            reading.notes.append(f"{table.keyed}.")
            if not reading.transpose:
                reading.absent_id = f"there is no column {reading.id!r}.{suggest(reading.id, table.names)}"
            return 0
        key = find_column(table.names, reading.id)
        reading.notes.append(f"ids are in {table.feature} {table.names[key]!r}, as asked.")
        return key
    name, first = table.names[0], as_text(table.columns[0])
    others = [j for j in candidates if j and _distinct(as_text(table.columns[j]))]
    if table.keyed:
        reading.notes.append(f"{table.keyed}.")
        return 0
    if 0 in candidates and not (others and (not _distinct(first) or (_counts_rows(first) and not _is_sure(name)))):
        reason = f"its header {name!r} is id-like" if name else "its header is blank"
        reading.notes.append(f"ids are in the first column, because {reason}.")
        return 0
    expected = fold(name) in map(fold, (*reading.features, *reading.text))
    unique = _is_unique_text(first) and (_distinct(first) or not table.literal)
    if not expected and unique and not (others and is_dates(first)):
        reading.notes.append(f"ids are in the first column, {name!r}, because its values are unique text.")
        return 0
    if len(others) > 1:
        raise ValueError(
            f"the ids could be in {listing(table.names[j] for j in others)}. "
            f"Pick one, as in {option('id', table.names[others[0]])}."
        )
    if others:
        reading.notes.append(f"ids are in column {table.names[others[0]]!r}, because its header is id-like.")
        return others[0]
    reading.notes.append(BY_POSITION)
    if not expected and len(first) > 4 and _distinct(first) and np.strings.isdigit(first).all():
        reading.cautions.append(
            f"the first column, {name!r}, is used as a feature, though its whole numbers never repeat. "
            f"If they are ids, pass {option('id', name)}."
        )
    return None


def possible_ids(table: RawTable, reading: Reading, key: int | None) -> dict[str, list[str]]:
    """If nothing but their order identifies the rows: the named columns in which no value repeats or has a fraction."""
    if reading.id is not None or reading.numbered or table.keyed:
        return {}
    if key is not None and (_is_sure(table.names[key]) or not _counts_rows(as_text(table.columns[key]))):
        return {}
    if not reading.features and len(table.columns[0]) < 5:  # so few measurements may be distinct by chance
        return {}
    found, features = {}, {fold(name) for name in reading.features}
    for j, name in enumerate(table.names):
        start = as_text(table.columns[j][:20])
        plausible = j != key and fold(name) not in features and _distinct(start)
        if plausible and not any(map(_has_fraction, start.tolist())) and _distinct(as_text(table.columns[j])):
            found[name] = as_text(table.columns[j]).tolist()
    return found


def check_ids(ids: np.ndarray, place: Callable[[int], str]) -> None:
    """Refuse absent and repeated ids."""
    remedy = "Name another column with id= (--id), or pair rows by position with id=False (--no-id)."
    seen: dict[str, int] = {}
    for row, text in enumerate(ids.tolist()):
        if not text:
            raise ValueError(f"{place(row)} has values but no id. {remedy}")
        if seen.setdefault(text, row) != row:
            raise ValueError(
                f"duplicate id {text!r}, in {place(seen[text])} and {place(row)}. "
                f"A sample may appear only once. {remedy}"
            )


def _has_fraction(text: str) -> bool:
    """A spreadsheet writes a whole number as 1.2E+05, which has none."""
    if not _FRACTION.fullmatch(text):
        return False
    return "e" not in text.lower() or not float(text.replace(",", ".")).is_integer()


def _is_sure(name: str) -> bool:
    return bool(_SURE.fullmatch(_words(name)))


def _distinct(column: np.ndarray) -> bool:
    values = column[column != ""].tolist()
    return len(set(values)) == len(values) > 0


def _counts_rows(column: np.ndarray) -> bool:
    """Row numbers that R or pandas wrote. They say nothing about which sample a row is."""
    return bool(np.strings.isdigit(column[column != ""]).all()) and not is_codes(column)


def _is_unique_text(column: np.ndarray) -> bool:
    values = [text for text in column.tolist() if not is_gap(text)]
    words = sum(not is_number(text) and text.lower() not in ("true", "false", "yes", "no") for text in values)
    return len(set(values)) == len(values) and (words > len(values) / 2 or is_codes(column))
