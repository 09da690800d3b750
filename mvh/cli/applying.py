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
from mvh.data.annotated import Results
from mvh.data.containers import Name
from mvh.data.io.annotating import is_annotated_path, write_annotated
from mvh.data.io.reading import require
from mvh.data.io.writers import check_table_path, write_table, write_text
from mvh.data.messages import count, listing
from mvh.data.views import Views
from mvh.estimators.annotation import compute_results
from mvh.estimators.base import Estimator
from mvh.schema.named_columns import locate


def predict(args: Namespace) -> None:
    """Write the predictions of one view given the others, with standard deviations or as probabilities if asked."""
    model, paths = _model_and_paths(args)
    check_table_output(args.output, [args.saved, *paths.values()])
    view = _view_to_predict(model, args.view, paths)
    views = read_inputs(args, paths, model)
    _note_blank_rows(model, views, ignored=view)
    if args.probabilities:
        result = _flat_table(model.predict_proba(views, view), views.index)
    elif args.std:
        mean, std = (_flat_table(part, views.index) for part in model.predict(views, view, return_std=True))
        suffix = "_std"
        while mean.columns.isin([name + suffix for name in std.columns]).any():  # A column may already end in it.
            suffix += "_"
        result = pd.concat([mean, std.add_suffix(suffix)], axis=1)
    else:
        result = _flat_table(model.predict(views, view), views.index)
    write_output(result, args.output)


def transform(args: Namespace) -> None:
    """Write each sample's latent features, as a table or with their loadings to an .h5ad or .h5mu file."""
    model, paths = _model_and_paths(args)
    annotating = _writes_annotated_file(args, paths)
    if not annotating:
        check_table_output(args.output, [args.saved, *paths.values()])
    views = read_inputs(args, paths, model)
    _note_blank_rows(model, views, ignored=model.schema_.target)
    if annotating:
        _annotate(args, compute_results(model, views, factors=True, impute=False, std=False), views, paths)
    else:
        write_output(model.transform(views), args.output)


def impute(args: Namespace) -> None:
    """Write every view with its missing values filled, each to its own file, or all to one .h5ad or .h5mu file."""
    model, paths = _model_and_paths(args)
    if _writes_annotated_file(args, paths):
        views = read_inputs(args, paths, model)
        _annotate(args, compute_results(model, views, factors=False, impute=True, std=args.std), views, paths)
        return
    folder = make_folder(args.output)
    files = {
        (view, suffix): folder / f"{_file_name(view)}{suffix}.{args.format}"
        for view in model.schema_.table_names
        for suffix in (("", "_std") if args.std else ("",))
    }
    check_outputs(files.values(), [args.saved, *paths.values()])
    check_table_path(next(iter(files.values())))
    views = read_inputs(args, paths, model)
    result = model.impute(views, return_std=args.std)
    by_suffix = {"": result[0], "_std": result[1]} if args.std else {"": result}
    for (view, suffix), file in files.items():
        write_output(_flat_table(by_suffix[suffix][view], views.index), str(file))


def check_table_output(output: str | None, inputs: list[str]) -> None:
    """Raise an error unless a table can be written to `output` without replacing an input. "-" is standard output."""
    if output not in ("-", None):
        check_outputs([output], inputs)
        check_table_path(str(output))


def write_output(table: pd.DataFrame, output: str) -> None:
    """Write a table to a file, or to standard output for "-"."""
    if output == "-":
        write_text(table, sys.stdout)
    else:
        write_table(table, output)
        say(f"Wrote {output}: {count(len(table), 'row')}, {count(table.shape[1], 'column')}.")


def _writes_annotated_file(args: Namespace, paths: dict[str, str]) -> bool:
    """Return whether the output is an .h5ad or .h5mu file, having checked that it can then be written."""
    if not is_annotated_path(args.output):
        if args.key is not None or args.overwrite:
            raise ValueError("--key and --overwrite are for an output that is an .h5ad or .h5mu file.")
        return False
    check_outputs([args.output], [args.saved, *paths.values()])
    require("anndata", "anndata")
    return True


def _annotate(args: Namespace, results: Results, views: Views, paths: dict[str, str]) -> None:
    key = "mvh" if args.key is None else args.key
    added = write_annotated(args.output, results, views, paths, key=key, overwrite=args.overwrite)
    say(f"Wrote {args.output}, with {', '.join(added)}.")


def _model_and_paths(args: Namespace) -> tuple[Estimator, dict[str, str]]:
    """Load the saved model, and find the file of each view. A view that the model doesn't know is an error."""
    model = load_model(args.saved, args.model)
    paths = view_paths(args, model)
    for view in paths:
        encoding_of(model, view)
    return model, paths


def _view_to_predict(model: Estimator, view: str | None, paths: dict[str, str]) -> Name:
    """Return the view or the column that --view names, or else the target, or else the only view that has no file."""
    schema = model.schema_
    absent = [name for name in schema.table_names if str(name) not in paths]
    if view is not None:
        wanted, column = locate(view, schema.views)
        if column is not None:
            return view
    elif schema.target is not None:
        wanted = schema.target
    elif len(absent) == 1:
        wanted = absent[0]
    else:
        raise ValueError(f"Say which view to predict, with --view. The views are {listing(schema.views, 20)}.")
    if list(paths) == [str(wanted)]:
        raise ValueError(
            f"{wanted!r} is predicted from other views, and no other is given. To fill its missing values, use"
            " 'mvh impute'."
        )
    return wanted


def _note_blank_rows(model: Estimator, views: Views, ignored: Name | None) -> None:
    """Point out the rows that have no observed value outside the view `ignored`, whose results are uninformative."""
    if model._sequential:  # In a time series, a blank row is forecast from those before it.
        return
    blank = views._blank_rows(ignore=str(ignored))
    if blank.any() and views.index is not None:
        which = listing(views.index[blank] + 1 if isinstance(views.index, pd.RangeIndex) else views.index[blank], 3)
        note(f"No values are given for {count(blank.sum(), 'row')} ({which}), so the result there is just an average.")


def _flat_table(result: Any, index: pd.Index | None) -> pd.DataFrame:
    """Convert any result of a model to a two-dimensional table whose column names are text."""
    if isinstance(result, list):
        result = np.hstack(result)
    if isinstance(result, np.ndarray):
        result = pd.DataFrame(result.reshape(len(result), -1), index)
    frame = pd.DataFrame(result)
    names = ["=".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    return frame.set_axis(names, axis=1)


def _file_name(view: Name) -> str:
    """Make a view's name safe as the name of a file: no path separators, and no leading dot."""
    return re.sub(r"^\.|[^\w .+-]", "_", str(view))
