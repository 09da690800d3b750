"""The commands that use a saved model: predict, transform and impute."""

import re
import sys
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd

from mvh.cli.console import note, say
from mvh.cli.models import load_model
from mvh.cli.paths import check_outputs, encoding_of, make_folder, read_inputs, view_paths
from mvh.data.io.writers import check_table_path, write_table, write_text
from mvh.data.messages import count, listing
from mvh.data.views import Views


def predict(args: Namespace) -> None:
    """Write one view's expected values, given the others."""
    model, paths = _open(args)
    check_table_output(args.output, [args.saved, *paths.values()])
    view = _wanted(model, args.view, paths)
    views = read_inputs(args, paths, model)
    _note_blank_rows(model, views, unread=view)
    if args.probabilities:
        result = _frame(model.predict_proba(views, view), views.index)
    elif args.std:
        mean, std = (_frame(part, views.index) for part in model.predict(views, view, return_std=True))
        suffix = "_std"
        while mean.columns.isin([name + suffix for name in std.columns]).any():
            suffix += "_"
        result = pd.concat([mean, std.add_suffix(suffix)], axis=1)
    else:
        result = _frame(model.predict(views, view), views.index)
    emit(result, args.output)


def transform(args: Namespace) -> None:
    """Write each sample's latent features."""
    model, paths = _open(args)
    check_table_output(args.output, [args.saved, *paths.values()])
    views = read_inputs(args, paths, model)
    _note_blank_rows(model, views, unread=model.schema_.target)
    emit(model.transform(views), args.output)


def impute(args: Namespace) -> None:
    """Write every view with its gaps filled, a file each."""
    model, paths = _open(args)
    folder = make_folder(args.output)
    files = {
        (view, suffix): folder / f"{_file_name(view)}{suffix}.{args.format}"
        for view in model.schema_.views
        for suffix in (("", "_std") if args.std else ("",))
    }
    check_outputs(files.values(), [args.saved, *paths.values()])
    check_table_path(next(iter(files.values())))
    views = read_inputs(args, paths, model)
    result = model.impute(views, return_std=args.std)
    parts = dict(zip(("", "_std"), result if args.std else (result,), strict=False))
    for (view, suffix), file in files.items():
        emit(_frame(parts[suffix][view], views.index), str(file))


def check_table_output(output: str | None, inputs: list[str]) -> None:
    """Refuse a bad place for a table. "-" is standard output."""
    if output not in ("-", None):
        check_outputs([output], inputs)
        check_table_path(str(output))


def emit(table: pd.DataFrame, output: str) -> None:
    """Write a table to a file, or to standard output for "-"."""
    if output == "-":
        write_text(table, sys.stdout)
    else:
        write_table(table, output)
        say(f"Wrote {output}: {count(len(table), 'row')}, {count(table.shape[1], 'column')}.")


def _open(args: Namespace) -> tuple[Any, dict[str, str]]:
    model = load_model(args.saved, args.model)
    paths = view_paths(args, model)
    for view in paths:
        encoding_of(model, view)
    return model, paths


def _wanted(model: Any, view: str | None, paths: dict[str, str]) -> Any:
    schema = model.schema_
    absent = [name for name in schema.views if str(name) not in paths]
    if view is None and schema.target is None and len(absent) != 1:
        raise ValueError(f"Say which view to predict, with --view. The views are {listing(schema.views, 20)}.")
    wanted = schema.view_name(view) if view is not None else absent[0] if schema.target is None else schema.target
    if list(paths) == [str(wanted)]:
        raise ValueError(
            f"{wanted!r} is predicted from other views, and no other is given. To fill its gaps, use 'mvh impute'."
        )
    return wanted


def _note_blank_rows(model: Any, views: Views, unread: object) -> None:
    if getattr(model, "_sequential", False):  # A blank frame is forecast from those before it.
        return
    blank = views._blank_rows(ignore=str(unread))
    if blank.any() and views.index is not None:
        which = listing(views.index[blank] + 1 if isinstance(views.index, pd.RangeIndex) else views.index[blank], 3)
        note(f"No values are given for {count(blank.sum(), 'row')} ({which}), so the result there is just an average.")


def _frame(result: Any, index: pd.Index | None) -> pd.DataFrame:
    """Any result as a flat table with text for column names."""
    if isinstance(result, list):
        result = np.hstack(result)
    if isinstance(result, np.ndarray):
        result = pd.DataFrame(result.reshape(len(result), -1), index)
    frame = pd.DataFrame(result)
    names = ["=".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    return frame.set_axis(names, axis=1)


def _file_name(view: object) -> str:
    return re.sub(r"^\.|[^\w .+-]", "_", str(view))
