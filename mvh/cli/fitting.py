"""The commands that train: fit and compare."""

import contextlib
import copy
import os
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import pandas as pd

from mvh.cli.applying import check_table_output, write_output
from mvh.cli.arguments import BASELINES, DEFAULT_MODEL
from mvh.cli.console import note, say
from mvh.cli.models import configure, default_model, find_class, has_option, options_of, parse_settings, split_pairs
from mvh.cli.paths import check_outputs, read_inputs, view_paths
from mvh.cli.reporting import about_rows, print_scores, read_metadata, report
from mvh.data.messages import count, listing, suggest
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import kebab
from mvh.evaluation.comparison import cross_validate, fit_and_compare
from mvh.evaluation.splits import hold_out
from mvh.evaluation.tasks import dependence_arguments, fit_arguments, without_sequences
from mvh.schema.named_columns import locate, separate, view_of

_INPUT_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".gz",
    ".xlsx",
    ".parquet",
    ".npy",
    ".npz",
    ".mtx",
    ".h5ad",
    ".h5mu",
    ".h5",
    ".py",
)
"""`fit` won't write a model to a file with such a name, which is likely to be one of the user's own."""


def fit(args: Namespace) -> None:
    """Fit one model on every row and save it."""
    paths = view_paths(args)
    _check_output_names(args.report, args.output)
    check_outputs([args.output, args.checkpoint, args.report], _input_files(args, paths))
    model = _new_model(args.model, args)
    configure(model, args.model, parse_settings(args.set))
    if args.checkpoint:
        if not has_option(model, "checkpoint"):
            raise ValueError(f"{args.model} doesn't train in steps, so it takes no --checkpoint.")
        model.set_params(checkpoint=os.path.expanduser(args.checkpoint))
    metadata = read_metadata(args, paths)
    views, dependence = _split_off_dependence(args, read_inputs(args, paths))
    views = _with_named_columns(args, views, [model])
    about = about_rows(args, metadata, views)
    say(f"Fitting {args.model} on {_describe(views)}.")
    model.fit(views, **fit_arguments(model, views, **dependence))
    for sentence in model.notes_:
        note(sentence)
    model.save(args.output)
    say(f"Wrote {args.output}. Families: {', '.join(f'{view}={name}' for view, name in model.families_.items())}.")
    if args.report:
        say("For the report, fitting copies of the model and baselines with some rows held out.")
        report(args.report, model=model, train=views, title=os.path.basename(args.output), **about, **dependence)


def compare(args: Namespace) -> None:
    """Fit models on most of the rows, and score them on the rest: once, or with --cv for each fold."""
    paths = view_paths(args)
    _check_output_names(args.report)
    check_table_output(args.output, _input_files(args, paths))
    check_outputs([args.report], _input_files(args, paths))
    names = [name.strip() for value in args.models or () for name in value.split(",") if name.strip()]
    models = {_label(name): _new_model(name, args) for name in names or (DEFAULT_MODEL, *BASELINES)}
    if len(models) < len(names):
        raise ValueError(f"Two of the models have the same name: {listing(names, 20)}.")
    _share_settings(models, parse_settings(args.set))
    metadata = read_metadata(args, paths)
    views, dependence = _split_off_dependence(args, read_inputs(args, paths))
    views = _with_named_columns(args, views, models.values())
    target = None if args.target is None else str(view_of(args.target, views._tables))
    if args.cv is None:
        held = hold_out(models.values(), views, args.seed, **dependence)
        rows = {"train": views[~held], "test": views[held]}
        about = about_rows(args, metadata, views, ~held)
        of_test = dependence_arguments(views, held, **dependence)
        dependence = dependence_arguments(views, ~held, **dependence)
        comparison, fitted = run_comparison(
            models, rows["train"], rows["test"], target, test_dependence=of_test, **dependence
        )
    else:
        rows = {"train": views}
        about = about_rows(args, metadata, views)
        say(f"Fitting {', '.join(models)} on each of {args.cv} folds of {count(views.shape[0], 'row')}.")
        tasks = _tasks(views, target)
        comparison = cross_validate(models, views, args.cv, seed=args.seed, tasks=tasks, **dependence)
        _note_remarks(comparison)
    if args.output != "-":
        print_scores(comparison)
    if args.output:
        write_output(comparison, args.output)
    if args.report:
        if args.cv is not None:
            fitted = _first_that_works(models, comparison, views, dependence)
        first = next(iter(fitted.values()), None)
        report(args.report, model=first, comparison=comparison, title="Model comparison", **rows, **about, **dependence)


def run_comparison(
    models: dict[str, Estimator], train: Views, test: Views, target: str | None = None, **dependence: Any
) -> tuple[pd.DataFrame, dict[str, Estimator]]:
    """Fit and score some models, and print their notes.

    Args:
        models: Unfitted models, by the names to show.
        train: The rows to fit on.
        test: The rows to score on.
        target: The only view to predict. By default each view is predicted from the others.
        **dependence: `groups` and `time` of the training rows, as for `fit`, and the `test_dependence` of the others.

    Returns:
        The table of scores, as from `mvh.compare`, and those of the models that could be fitted.
    """
    say(f"Fitting {', '.join(models)} on {count(train.shape[0], 'row')}, to score on {test.shape[0]:,} others.")
    comparison, fitted = fit_and_compare(models, train, test, tasks=_tasks(train, target), **dependence)
    for sentence in next((model.notes_ for model in fitted.values()), ()):
        note(sentence)
    _note_remarks(comparison)
    return comparison, fitted


def _tasks(views: Views, target: str | None) -> list[tuple[list[Any], str]] | None:
    """Return the one task of predicting --target from the other views, or None for the default tasks."""
    given = [view for view in views if view != target]
    return [(given, target)] if target and given else None


def _note_remarks(comparison: pd.DataFrame) -> None:
    for name, sentence in zip(comparison["model"], comparison["note"], strict=True):
        if sentence:
            note(f"{name}: {sentence}")


def _first_that_works(
    models: dict[str, Estimator], comparison: pd.DataFrame, views: Views, dependence: dict[str, Any]
) -> dict[str, Estimator]:
    """Fit on all the rows the first model that has a score in the comparison, if any has."""
    chosen = {name: models[name] for name in comparison.dropna(subset="value")["model"][:1]}
    for model in chosen.values():
        own = without_sequences(views, models.values(), keep_for=model)
        model.fit(own, **fit_arguments(model, own, **dependence))
    return chosen


def _input_files(args: Namespace, paths: dict[str, str]) -> list[str]:
    return [*paths.values(), *([args.metadata] if args.metadata else [])]


def _split_off_dependence(args: Namespace, views: Views) -> tuple[Views, dict[str, Any]]:
    """Take the columns that --groups and --time name out of the views.

    Returns:
        The remaining views, and the `groups` and `time` arguments for `fit`.
    """
    if args.time and args.in_time_order:
        raise ValueError("Pass --time or --in-time-order, not both.")
    dependence: dict[str, Any] = {"time": True} if args.in_time_order else {}
    for argument in (name for name in ("groups", "time") if getattr(args, name)):
        column = getattr(args, argument)
        columns = {name: [] if t.columns is None else list(map(str, t.columns)) for name, t in views._tables.items()}
        owners = [name for name in views if column in columns[name]]
        if not owners:
            hint = suggest(column, [known for names in columns.values() for known in names])
            raise ValueError(f"No file has the column {column!r} that --{argument} names, apart from its ids.{hint}")
        for name in owners:
            frame = pd.DataFrame(views[name])
            values = frame.pop(frame.columns[columns[name].index(column)]).astype(object)
            # Several files may have the column. A later one fills in the rows that the earlier ones lack.
            dependence[argument] = dependence.get(argument, values).combine_first(values)
            if frame.shape[1]:
                views = views._with(name, frame)
            elif len(views) > 1:  # The file had no other column, so its view is dropped.
                others = (table for table in views._tables.values() if table.name != name)
                views = object.__new__(Views)._set(others, views._notes)
            else:
                raise ValueError(f"There is nothing to model but the column {column!r}. Give another file.")
    if args.time:
        with contextlib.suppress(ValueError):  # Times that aren't numbers are left for `fit` to read as dates.
            dependence["time"] = pd.to_numeric(dependence["time"])
    return views, dependence


def _check_output_names(report: str | None, model: str = "") -> None:
    """Raise ValueError if the name of the report or of the model's file has an unsuitable suffix."""
    if report and not report.lower().endswith((".html", ".htm")):
        raise ValueError(f"--report takes the name of an .html file; got {report!r}.")
    if model.lower().endswith(_INPUT_SUFFIXES):
        raise ValueError(f"fit writes a model, not a table, so it won't write {model!r}. Use a name such as model.mvh.")


def _new_model(name: str, args: Namespace) -> Estimator:
    """Construct the named model, with the values of --seed, --family, --target and --covariates."""
    model = default_model(find_class(name)).set_params(random_state=args.seed)
    families = dict(split_pairs(args.family, "--family", "rna=poisson"))
    flags = {"--family": ("families", families), "--target": ("target", args.target)}
    for flag, (option, value) in (flags | {"--covariates": ("covariates", _covariates(args))}).items():
        if not value:
            continue
        if option in parse_settings(args.set):
            raise ValueError(f"Pass {flag} or --set {option}, not both.")
        if not has_option(model, option):
            raise ValueError(f"{name} takes no {flag}. Leave it out, or use another model.")
        model.set_params(**{option: value})
    return model


def _covariates(args: Namespace) -> list[str]:
    """Return the names that --covariates lists."""
    return [name.strip() for value in args.covariates for name in value.split(",") if name.strip()]


def _with_named_columns(args: Namespace, views: Views, models: Iterable[Estimator]) -> Views:
    """Check that the names in the flags are those of views or columns, and split off the columns that models name."""
    named = {
        "--family": [name for name, _ in split_pairs(args.family, "--family", "rna=poisson")],
        "--target": [] if args.target is None else [args.target],
        "--covariates": _covariates(args),
    }
    for flag, names in named.items():
        for name in names:
            locate(name, views._tables, f" in {flag}")
    return separate(views, [name for model in models for name in model._named_views()])


def _label(name: str) -> str:
    """Return the name under which a model is shown: "file.py:MyModel" becomes "my-model"."""
    return kebab(name.rpartition(":")[2])


def _share_settings(models: dict[str, Estimator], settings: dict[str, Any]) -> None:
    """Apply --set to several models: "key" to each that has such an option, and "model.key" to that model alone."""
    own: dict[str, dict[str, Any]] = {name: {} for name in models}
    for key in sorted(settings, key=lambda key: "." in key):  # Those for one model come last, and so take precedence.
        name, dot, option = key.rpartition(".")
        if dot and _label(name) not in models:
            raise ValueError(f"--set {key} names a model that isn't being compared.{suggest(name, models)}")
        recipients = [_label(name)] if dot else [label for label, model in models.items() if has_option(model, key)]
        if not recipients:
            known = {option for model in models.values() for option in options_of(model)}
            raise ValueError(f"None of the models has the option {key!r}.{suggest(key, known)}")
        for label in recipients:
            # Each gets a copy, since a later setting may change the trainer of one model only.
            own[label][option] = copy.deepcopy(settings[key])
    for name, model in models.items():
        configure(model, name, own[name])


def _describe(views: Views) -> str:
    """Say how many rows there are, and how many columns each view has."""
    widths = ", ".join(f"{name} ({count(table.width, 'column')})" for name, table in views._tables.items())
    return f"{count(views.shape[0], 'row')}: {widths}"
