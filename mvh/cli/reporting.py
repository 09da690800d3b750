"""What `fit`, `compare` and `demo` show: tables of scores with their verdict, and the report with its metadata."""

import os
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd

from mvh.cli.console import note, print_table, say
from mvh.data.io.annotating import is_annotated_path, read_cell_table
from mvh.data.io.files import read_views, split_part
from mvh.data.messages import count, listing, suggest
from mvh.data.views import Views
from mvh.evaluation.verdict import by_model, judge, scored_rows, standings

_PREFIX = "metadata="


def print_scores(comparison: pd.DataFrame) -> None:
    """Print a table for each task, with each model's scores and its difference from the best, and then the verdict."""
    sizes = scored_rows(comparison)
    several = comparison["model"].nunique() > 1
    for task, scores in comparison.groupby("task", sort=False):
        values = by_model(scores)
        standing = standings(scores)
        seconds = scores.groupby("model")["fit_seconds"].mean()
        heading = f"{task} ({count(sizes[task], 'row')})"
        rows = [[heading, *values.columns, "seconds", *([f"{values.columns[0]} - best", ""] if several else [])]]
        for name in scores["model"].unique():
            cells = ["-" if np.isnan(value) else f"{value:#.3g}".rstrip(".") for value in values.loc[name]]
            difference = standing.loc[name, ["gap", "result"]] if several else []
            rows.append([f"  {name}", *cells, f"{seconds[name]:.1f}", *difference])
        print()
        print_table(rows)
    if several:
        folds = f"Values are means over {comparison['fold'].nunique()} folds. " if "fold" in comparison else ""
        print(f"\n{folds}A difference whose 95% interval holds 0 is a tie.\n{judge(comparison).headline}")
    print(flush=True)


def report(path: str | os.PathLike[str], **contents: Any) -> None:
    """Write the HTML report. `contents` are the arguments of `write_report`."""
    from mvh.evaluation.report import write_report  # Matplotlib is slow to import.

    write_report(path, **contents)
    say(f"Wrote {path}.")


def read_metadata(args: Namespace, paths: dict[str, str]) -> pd.DataFrame | None:
    """Read the file that --metadata names, and take the values such as `--id metadata=COLUMN` out of `args`.

    --transpose is not applied to it. An .h5ad or .h5mu file gives its `obs`.
    """
    if args.metadata is None:
        if args.color:
            raise ValueError("--color names a column of the metadata. Give that file with --metadata.")
        return None
    if not args.report:
        raise ValueError("--metadata is shown in the report. Add --report report.html.")
    options: dict[str, Any] = {}
    for flag in ("id", "header", "decimal", "encoding", "text"):
        given = getattr(args, flag)
        own = [value.removeprefix(_PREFIX) for value in given if value.startswith(_PREFIX) and "metadata" not in paths]
        setattr(args, flag, [value for value in given if not (own and value.startswith(_PREFIX))])
        values = own or [value for value in given if "=" not in value and flag not in ("header", "text")]
        if values:
            options[flag] = values if flag == "text" else values[-1]
    if options.get("header", "").isdecimal():
        options["header"] = int(options["header"])
    file, part = split_part(args.metadata)
    if is_annotated_path(file) and part is None and file.is_file():
        table = read_cell_table(file)
        table = table.set_index(table.pop(options["id"]).astype(str)) if options.get("id") in table else table
    else:
        options |= {"id": False} if args.no_id else {}
        table = read_views({"metadata": args.metadata}, **options)["metadata"]
    if args.color and args.color not in table:
        raise ValueError(
            f"{args.metadata} has no column {args.color!r}.{suggest(args.color, table)} It has {listing(table, 20)}."
        )
    return table


def about_rows(args: Namespace, metadata: pd.DataFrame | None, views: Views, rows: Any = slice(None)) -> dict[str, Any]:
    """Match the metadata with the views, and return the `metadata` and `labels` of a report on `views[rows]`."""
    if metadata is None:
        return {}
    ids = pd.RangeIndex(views.shape[0]) if views.index is None else views.index
    if isinstance(ids, pd.RangeIndex) or isinstance(metadata.index, pd.RangeIndex):
        if not isinstance(ids, pd.RangeIndex):
            raise ValueError(f"{args.metadata} has no ids to match the views by. Name them with --id metadata=COLUMN.")
        if len(metadata) != len(ids):
            raise ValueError(
                f"The views have no ids, so {args.metadata} is paired by position. But it has"
                f" {count(len(metadata), 'row')}, and they have {len(ids):,}."
            )
        metadata = metadata.set_axis(ids)
    absent = ids[~ids.isin(metadata.index)]
    if len(absent) == len(ids) or metadata.index.has_duplicates:
        raise ValueError(
            f"The ids in {args.metadata} ({listing(metadata.index, 3)}) must be unique, and among those of the views"
            f" ({listing(ids, 3)}). Name the column of ids with --id metadata=COLUMN."
        )
    if len(absent):
        note(f"{args.metadata} lacks {count(len(absent), 'id')}: {listing(absent, 3)}.")
    table = metadata.reindex(ids).iloc[rows]
    return {"metadata": table, "labels": table[args.color] if args.color else None}
