"""The files that a command reads and writes."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mvh.cli.console import note
from mvh.data.io.atomic import check_writable
from mvh.data.io.files import files_of, read_all, readings_for, split_part, views_in
from mvh.data.io.reading import fold
from mvh.data.messages import listing, suggest
from mvh.data.views import Views


def view_paths(args: Namespace, model: Any = None) -> dict[str, str]:
    """View -> file, from the VIEW=FILE arguments. A fitted model helps to name the views of a bare FILE."""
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


def _views_of_bare_file(source: str, model: Any, *, alone: bool) -> list[str]:
    """A file's modalities or feature types, if it has several. Otherwise one view, usually named after the file."""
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
    if known := [view for view in inside if view in fitted]:
        if unknown := [view for view in inside if view not in fitted]:
            note(f"{source}: left out {listing(unknown)}, which the model was not fitted on.")
        return known
    inputs = [str(view) for view in model.schema_.views if view != model.schema_.target]
    return inputs if alone and len(inputs) == 1 else [part or stem]


def read_inputs(args: Namespace, paths: dict[str, str], model: Any = None) -> Views:
    """Read the files and say how. For a fitted model, each column is read as the kind that it was in training."""
    if args.no_id and args.id:
        raise ValueError("Pass --id or --no-id, not both.")
    turned = [name for value in args.transpose_view for name in ([value] if value in paths else value.split(","))]
    last = {
        flag: {view: values[-1] for view, values in _per_view(getattr(args, flag), paths, flag).items()}
        for flag in ("id", "header", "decimal", "encoding")
    }
    readings = readings_for(
        paths,
        id=False if args.no_id else last["id"],
        transpose=args.transpose or dict.fromkeys(turned, True),
        header={view: int(row) if row.isdecimal() else row for view, row in last["header"].items()},
        decimal=last["decimal"],
        encoding=last["encoding"],
        text=_per_view(args.text, paths, "text"),
    )
    # Dates and labels that hardly repeat would otherwise be left out, or taken for the ids.
    described = [column for flag in ("groups", "time") if (column := getattr(args, flag, None))]
    for reading in readings.values():
        reading.text = [*reading.text, *described]
    for view, reading in readings.items() if model is not None else ():
        if (fitted := encoding_of(model, view)) and fitted.columns is not None:
            reading.features = [str(name) for name in fitted.columns]
            labelled = [j for j, labels in fitted.classes.items() if any(isinstance(x, str) for x in labels)]
            reading.text = [*reading.text, *(reading.features[j] for j in labelled)]
            reading.classes = {fold(reading.features[j]): set(map(str, fitted.classes[j])) for j in labelled}
            reading.numbers = [name for j, name in enumerate(reading.features) if j not in fitted.classes]
    views = read_all(paths, readings)
    for sentence in views._notes:
        note(sentence)
    return views


def encoding_of(model: Any, view: str) -> Any:
    """How a fitted model encodes a view; None for one that only names sequences. An unknown view is a ValueError."""
    schema = model.schema_
    if view in {str(name) for name in model.inputs_ if name not in schema.views}:
        return None
    return schema.views[schema.view_name(view)]


def _per_view(values: list[str], paths: dict[str, str], flag: str) -> dict[str, list[str]]:
    """View -> its values of a flag, those for every file first."""
    shared: list[str] = []
    own: dict[str, list[str]] = {view: [] for view in paths}
    for value in values:
        view, equals, rest = value.partition("=")
        if equals and view in paths:
            own[view].append(rest)
        elif equals and (flag not in ("id", "text") or suggest(view, paths)):  # a column's name may hold "="
            raise ValueError(f"--{flag} names the view {view!r}, but the views are {listing(paths)}.")
        else:
            shared.append(value)
    return {view: shared + own[view] for view in paths if shared or own[view]}


def check_outputs(outputs: Iterable[str | Path | None], inputs: Iterable[str]) -> None:
    """Before any work: refuse outputs that can't be written, or would replace an input or each other."""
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
    """The folder for a command that writes several files."""
    folder = Path(name).expanduser()
    if name == "-" or (folder.exists() and not folder.is_dir()):
        raise ValueError(f"This command writes several files, so -o must be a folder, not {name!r}.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
