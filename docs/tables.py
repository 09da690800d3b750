"""Fill the tables of the results page from the experiments' own output, which is kept in docs/results.

To renew a table, copy an experiment's `results.csv` to `docs/results/<experiment>.csv`, and run this file. The layout
of each table is in docs/results/tables.toml, and its place on the page follows a line `<!-- table: NAME -->`.
"""

import re
import tomllib
from pathlib import Path
from typing import Any

import pandas as pd

DOCS = Path(__file__).parent
PAGE = DOCS / "explanation" / "results.md"
MARKED_TABLE = re.compile(r"^<!-- table: (\S+) -->\n\n(?:\|.*\n)*", re.M)
FORMAT_KEYS = ("digits", "range", "summary", "text")


def measurements() -> pd.DataFrame:
    """The rows of all experiments. Each run's processor time becomes a row too, whose metric is "seconds"."""
    files = sorted((DOCS / "results").glob("*.csv"))
    rows = pd.concat([pd.read_csv(path, dtype=str).assign(experiment=path.stem) for path in files]).fillna("")
    times = rows.assign(metric="seconds", value=rows["seconds"]).drop_duplicates()
    return pd.concat([rows, times]).astype({"value": float})


def number(value: float, digits: int) -> str:
    """Scores, which have three digits or more, are written without a leading zero."""
    text = f"{round(value, digits) + 0.0:,.{digits}f}"
    return re.sub(r"^(-?)0\.", r"\1.", text) if digits >= 3 else text


def is_among(column: pd.Series, wanted: str | list[str]) -> pd.Series:
    """Which entries have the wanted value, or one of a list of them."""
    return column.isin(wanted if isinstance(wanted, list) else [wanted])


def cell(rows: pd.DataFrame, wanted: dict[str, Any]) -> str:
    """The median of the rows that have the wanted values; empty if there are none. A list allows several values."""
    if "text" in wanted:
        return wanted["text"]
    for key, value in wanted.items():
        if key not in (*FORMAT_KEYS, "metric"):
            rows = rows[is_among(rows[key], value)]
    values, digits = rows.loc[is_among(rows["metric"], wanted["metric"]), "value"], wanted.get("digits", 3)
    if values.empty:
        return "diverges" if (rows["metric"] == "diverged").any() else ""
    middle, least, most = (number(x, digits) for x in values.agg([wanted.get("summary", "median"), "min", "max"]))
    return middle + f" ({least} to {most})" * (wanted.get("range", False) and least != most)


def table(rows: pd.DataFrame, layout: dict[str, Any]) -> str:
    """A Markdown table. A cell takes the settings of the table, its column, its row, and its row for that column."""
    lines = [[layout["corner"], *layout["columns"]]]
    for label, row in layout["rows"].items():
        own = {key: value for key, value in row.items() if key not in layout["columns"]}
        settings = (layout["all"] | column | own | row.get(name, {}) for name, column in layout["columns"].items())
        cells = [cell(rows, wanted) for wanted in settings]
        if not any(cells):
            raise ValueError(f"No file in docs/results has a figure for the row {label!r}. Run its experiment.")
        lines.append([label, *cells])
    header, *body = ("|" + "".join(f" {text} |" if text else " |" for text in line) + "\n" for line in lines)
    return header + "|---" * len(lines[0]) + "|\n" + "".join(body)


def filled(page: str) -> str:
    """The page, with every marked table written afresh."""
    rows, layouts = measurements(), tomllib.loads((DOCS / "results" / "tables.toml").read_text("utf-8"))
    return MARKED_TABLE.sub(lambda found: f"<!-- table: {found[1]} -->\n\n{table(rows, layouts[found[1]])}", page)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
