"""Decide which column of a table holds the ids of its samples."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from mvh.data.io.cells import as_text, is_code_column, is_date_column, is_missing, is_number
from mvh.data.io.reading import RawTable, Reading, folded, option
from mvh.data.messages import fold, listing, suggest

BY_POSITION = "no column holds ids, so rows are paired by position."
_SAMPLE_NOUNS = "sample|patient|subject|participant|specimen|donor|case|cell|record|row|obs|user|customer|item"
_CERTAIN_ID_NAME = re.compile(
    rf"(.* )?(id|ids|identifier|uuid|barcode)|id .*|({_SAMPLE_NOUNS})(id|s? (names?|no|nr|number|code))"
)
_LIKELY_ID_NAME = re.compile(rf"({_SAMPLE_NOUNS})s?|index|key|names?|row ?names?|unnamed 0( \d+)?")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?")


def id_candidates(table: RawTable, reading: Reading) -> list[int]:
    """List the columns whose headers suggest ids. None of them becomes a feature unless the user asks for it.

    A column with fractional values is a measurement, whatever its header says.
    """
    features = folded([*reading.features, *reading.text])
    found = []
    for j, name in enumerate(table.names):
        if (j == 0 and (table.id_reason or not name)) or (is_id_name(name) and fold(name) not in features):
            column = as_text(table.columns[j])
            measured = any(map(_has_fraction, column[:100].tolist()))
            unnamed = j == 0 and (table.id_reason or not name)
            # A first column counts even if it has repeats, so that a duplicated sample is reported.
            presumed = j == 0 and reading.id is None
            if unnamed or (not measured and (presumed or _all_distinct(column) or _is_certain_id_name(name))):
                found.append(j)
    return found


def choose_id_column(table: RawTable, reading: Reading, candidates: list[int]) -> int | None:
    """Return the index of the column of ids, or None if rows are to be paired by position.

    The first rule that applies decides, and is recorded in `reading.notes`:

    - the user's `id` option;
    - the layout of the file, as with a stored index or a transposed table;
    - a first column whose header is blank or suggests ids;
    - a first column of unique text;
    - the only other column of `candidates` whose values are distinct.
    """
    if reading.id is False:
        reading.notes.append("rows are paired by position, as asked.")
        return None
    if isinstance(reading.id, str):
        if table.id_reason and fold(reading.id) not in folded(table.names):
            reading.notes.append(f"{table.id_reason}.")
            if not reading.transpose:
                reading.absent_id = f"there is no column {reading.id!r}.{suggest(reading.id, table.names)}"
            return 0
        id_column = find_column(table.names, reading.id)
        reading.notes.append(f"ids are in {table.feature} {table.names[id_column]!r}, as asked.")
        return id_column
    name = table.names[0]
    first = as_text(table.columns[0])
    others = [j for j in candidates if j and _all_distinct(as_text(table.columns[j]))]
    if table.id_reason:
        reading.notes.append(f"{table.id_reason}.")
        return 0
    if 0 in candidates and not (
        others and (not _all_distinct(first) or (_is_row_numbers(first) and not _is_certain_id_name(name)))
    ):
        reason = f"its header {name!r} is id-like" if name else "its header is blank"
        reading.notes.append(f"ids are in the first column, because {reason}.")
        return 0
    expected = fold(name) in folded([*reading.features, *reading.text])
    unique = _is_unique_text(first) and (_all_distinct(first) or not table.literal)
    if not expected and unique and not (others and is_date_column(first)):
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
    if not expected and len(first) > 4 and _all_distinct(first) and np.strings.isdigit(first).all():
        reading.cautions.append(
            f"the first column, {name!r}, is used as a feature, though its whole numbers never repeat. "
            f"If they are ids, pass {option('id', name)}."
        )
    return None


def possible_ids(table: RawTable, reading: Reading, id_column: int | None) -> dict[str, list[str]]:
    """Return the text of the columns that might be overlooked ids, if only their order identifies the rows.

    These are the named columns in which no value repeats or has a fractional part.
    """
    if reading.id is not None or reading.numbered or table.id_reason:
        return {}
    if id_column is not None and (
        _is_certain_id_name(table.names[id_column]) or not _is_row_numbers(as_text(table.columns[id_column]))
    ):
        return {}
    if not reading.features and len(table.columns[0]) < 5:  # So few values may be distinct by chance.
        return {}
    found = {}
    features = folded(reading.features)
    for j, name in enumerate(table.names):
        start = as_text(table.columns[j][:20])
        plausible = j != id_column and fold(name) not in features and _all_distinct(start)
        if plausible and not any(map(_has_fraction, start.tolist())) and _all_distinct(as_text(table.columns[j])):
            found[name] = as_text(table.columns[j]).tolist()
    return found


def check_ids(ids: np.ndarray, locate: Callable[[int], str]) -> None:
    """Raise `ValueError` if an id is missing or repeated. `locate` describes a row's location in the file."""
    remedy = "Name another column with id= (--id), or pair rows by position with id=False (--no-id)."
    seen: dict[str, int] = {}
    for row, text in enumerate(ids.tolist()):
        if not text:
            raise ValueError(f"{locate(row)} has values but no id. {remedy}")
        if seen.setdefault(text, row) != row:
            raise ValueError(
                f"duplicate id {text!r}, in {locate(seen[text])} and {locate(row)}. "
                f"A sample may appear only once. {remedy}"
            )


def is_id_name(name: str) -> bool:
    """Return whether a header, such as "id", "Sample ID" or "patient", suggests a column of ids."""
    return bool(_CERTAIN_ID_NAME.fullmatch(_split_words(name)) or _LIKELY_ID_NAME.fullmatch(_split_words(name)))


def find_column(names: Sequence[str], wanted: str) -> int:
    """Return the index of the column that an option names, ignoring spacing and case if there is no exact match."""
    matches = [j for j, name in enumerate(names) if name == wanted]
    matches = matches or [j for j, name in enumerate(names) if fold(name) == fold(wanted)]
    if not matches:
        raise ValueError(f"there is no column {wanted!r}; it has {listing(names)}.{suggest(wanted, names)}")
    return matches[0]


def _is_certain_id_name(name: str) -> bool:
    return bool(_CERTAIN_ID_NAME.fullmatch(_split_words(name)))


def _split_words(name: str) -> str:
    """Split a name at punctuation and at camel case, into lower-case words with spaces between them."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _has_fraction(text: str) -> bool:
    """Return whether `text` is a number with a fractional part. Spreadsheets write integers as 1.2E+05, too."""
    if not _FRACTION.fullmatch(text):
        return False
    return "e" not in text.lower() or not float(text.replace(",", ".")).is_integer()


def _all_distinct(column: np.ndarray) -> bool:
    """Return whether a column has at least one value, and no value twice."""
    values = column[column != ""].tolist()
    return len(set(values)) == len(values) > 0


def _is_row_numbers(column: np.ndarray) -> bool:
    """Return whether a column looks like row numbers written by R or pandas, which do not identify samples."""
    return bool(np.strings.isdigit(column[column != ""]).all()) and not is_code_column(column)


def _is_unique_text(column: np.ndarray) -> bool:
    """Return whether a column has no repeats, and holds mostly words or else zero-padded codes."""
    values = [text for text in column.tolist() if not is_missing(text)]
    words = sum(not is_number(text) and text.lower() not in ("true", "false", "yes", "no") for text in values)
    return len(set(values)) == len(values) and (words > len(values) / 2 or is_code_column(column))
