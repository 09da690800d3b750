"""The files of a command: which view each input holds, how it is read, and whether the outputs can be written."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path

from mvh.cli.console import note
from mvh.data.containers import Name
from mvh.data.io.atomic import check_writable
from mvh.data.io.files import files_of, read_all, readings_for, split_part, views_in
from mvh.data.io.reading import Reading
from mvh.data.messages import fold, listing, suggest
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.schema.encoding import Encoding
from mvh.schema.named_columns import column_names, whole_columns


def view_paths(args: Namespace, model: Estimator | None = None) -> dict[str, str]:
    """Find the file of each view, from the VIEW=FILE and bare FILE arguments.

    Args:
        args: The parsed command line.
        model: The fitted model, if there is one. Its views help to name those of a bare FILE.

    Returns:
        The file of each view. One file may hold several views.
    """
    paths: dict[str, str] = {}
    for argument in args.files:
        name, equals, source = argument.partition("=")
        views = [name]
        if not equals or os.path.exists(argument):
            source = argument
            views = _views_of_bare_file(source, model, alone=len(args.files) == 1)
        if not all(views) or not source:
            raise ValueError(f"Expected VIEW=FILE, with no spaces around '=', such as rna=rna.csv; got {argument!r}.")
        for view in views:
            if view in paths:
                raise ValueError(f"The view {view!r} is given twice. Give each file its own name, as in a={source}.")
            paths[view] = source
    return paths


def _views_of_bare_file(source: str, model: Estimator | None, *, alone: bool) -> list[str]:
    """Name the views in a file that was given without a name.

    They are its modalities or feature types, if it has several. Otherwise it is one view, named after the file; but
    the only file of a command (`alone`) is taken for the model's only view besides the target, if there is just one.
    """
    file, part = split_part(source)
    stem = Path(file.stem).stem if file.suffix.lower() in (".gz", ".bz2", ".xz", ".zst") else file.stem
    inside = views_in(source) if file.exists() else []
    if model is None:
        if stem in inside and len(inside) > 1 and file.suffix.lower() == ".h5mu":
            note(f"{source}: only the modality {stem!r} is read, since the file is named after it.")
            return [stem]
        is_named_inside = len(inside) > 1 or file.is_dir() or file.suffix.lower() == ".h5"
        return inside if inside and is_named_inside else [part or stem]
    fitted = [str(view) for view in model.schema_.views]
    known = [view for view in inside if view in fitted]
    unknown = [view for view in inside if view not in fitted]
    if known:
        if unknown:
            note(f"{source}: left out {listing(unknown)}, which the model was not fitted on.")
        return known
    inputs = [str(view) for view in model.schema_.table_names if view != model.schema_.target]
    return inputs if alone and len(inputs) == 1 else [part or stem]


def read_inputs(args: Namespace, paths: dict[str, str], model: Estimator | None = None) -> Views:
    """Read the input files as the flags say, and print notes on how they were interpreted.

    Args:
        args: The parsed command line.
        paths: The result of `view_paths`.
        model: The fitted model, if there is one. Each column is then read as the kind that it was in training.

    Returns:
        The views, with their rows aligned.
    """
    if args.no_id and args.id:
        raise ValueError("Pass --id or --no-id, not both.")
    transposed = [name for value in args.transpose_view for name in ([value] if value in paths else value.split(","))]
    last = {  # If a flag is repeated, its last value counts.
        flag: {view: values[-1] for view, values in _per_view(getattr(args, flag), paths, flag).items()}
        for flag in ("id", "header", "decimal", "encoding")
    }
    readings = readings_for(
        paths,
        id=False if args.no_id else last["id"],
        transpose=args.transpose or dict.fromkeys(transposed, True),
        header={view: int(row) if row.isdecimal() else row for view, row in last["header"].items()},
        decimal=last["decimal"],
        encoding=last["encoding"],
        text=_per_view(args.text, paths, "text"),
    )
    # The columns of --groups and --time are read as text. Dates, and labels that hardly repeat, would otherwise be
    # left out or taken for the ids.
    dependence_columns = [getattr(args, flag) for flag in ("groups", "time") if getattr(args, flag, None)]
    for view, reading in readings.items():
        reading.text = [*reading.text, *dependence_columns]
        if model is not None:
            _read_as_in_training(reading, encoding_of(model, view), model.schema_.views)
    views = read_all(paths, readings)
    for sentence in views._notes:
        note(sentence)
    return views


def _read_as_in_training(reading: Reading, fitted: Encoding | None, views: Mapping[Name, Encoding]) -> None:
    """Tell a file's reader which columns to expect, and which of them hold numbers or class labels."""
    columns = None if fitted is None else whole_columns(fitted, views)
    if fitted is None or columns is None:
        return
    reading.features = [str(name) for name in columns]
    parts = [fitted, *(views[name] for name in fitted.separated or ())]
    classes = {column_names(part)[j]: labels for part in parts for j, labels in part.classes.items()}
    labelled = [name for name, labels in classes.items() if any(isinstance(x, str) for x in labels)]
    reading.text = [*reading.text, *labelled]
    reading.classes = {fold(name): set(map(str, classes[name])) for name in labelled}
    reading.numbers = [name for name in reading.features if name not in classes]


def encoding_of(model: Estimator, view: str) -> Encoding | None:
    """Return how a fitted model encodes a view, or raise ValueError if the model doesn't know the view.

    It is None for an input that isn't encoded, such as a view that only says which sequence each row belongs to.
    """
    schema = model.schema_
    if view in {str(name) for name in model.inputs_ if name not in schema.views}:
        return None
    return schema.views[schema.view_name(view)]


def _per_view(values: list[str], paths: dict[str, str], flag: str) -> dict[str, list[str]]:
    """Collect each view's values of a flag: first the bare VALUEs, which are for every file, then its VIEW=VALUEs."""
    shared: list[str] = []
    own: dict[str, list[str]] = {view: [] for view in paths}
    for value in values:
        view, equals, rest = value.partition("=")
        if equals and view in paths:
            own[view].append(rest)
        elif equals and (flag not in ("id", "text") or suggest(view, paths)):  # A column's name may hold "=".
            raise ValueError(f"--{flag} names the view {view!r}, but the views are {listing(paths)}.")
        else:
            shared.append(value)
    return {view: shared + own[view] for view in paths if shared or own[view]}


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str]) -> None:
    """Raise an error, before any work is done, if an output can't be written or would replace an input or another."""
    taken = {os.path.realpath(file): "one of the inputs" for source in inputs for file in files_of(source)}
    for output in outputs:
        if output is not None:
            if output == "-":
                raise ValueError("Only tables can go to standard output. Give a file name in place of '-'.")
            target = str(check_writable(output))
            if target in taken:
                raise ValueError(f"Won't write {os.fspath(output)!r}: it is {taken[target]}. Choose another name.")
            taken[target] = "named for two outputs"


def make_folder(name: str) -> Path:
    """Create the output folder of a command that writes several files, if it doesn't exist."""
    folder = Path(name).expanduser()
    if name == "-" or (folder.exists() and not folder.is_dir()):
        raise ValueError(f"This command writes several files, so -o must be a folder, not {name!r}.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
