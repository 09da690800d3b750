"""One self-contained HTML page on a model or a comparison."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from mvh.data.atomic import atomic_write, check_writable
from mvh.data.containers import Name
from mvh.data.messages import count
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.schema import Schema, learn_schema
from mvh.evaluation import sections
from mvh.evaluation.comparison import COLUMNS, FAILURES, title_of
from mvh.evaluation.dependent_rows import described
from mvh.evaluation.factor_plots import align_labels
from mvh.evaluation.image_plots import Shape, picture_shape
from mvh.evaluation.page import Markup, document, tag
from mvh.evaluation.tasks import is_sequential, without_sequences
from mvh.evaluation.trial import beside_baselines, hold_out, refit_without_some, split_seed
from mvh.evaluation.verdict import Verdict, find, judge

MAX_PLOTTED_ROWS = 3000
FEW_ROWS = 200


def write_report(
    path: str | os.PathLike[str],
    *,
    model: Estimator | None = None,
    train: Any,
    test: Any = None,
    comparison: pd.DataFrame | None = None,
    labels: Any = None,
    image_shapes: Mapping[Name, Shape] | None = None,
    title: str = "Multi-view report",
    groups: Any = None,
    time: Any = None,
) -> None:
    """Write a page with a verdict, scores beside baselines, the data that went in, and plots.

    Args:
        path: the HTML file. It is written atomically, and needs no network and no scripts.
        model: a fitted model.
        train: the views that it was fitted on, its target included.
        test: rows that it has not seen.
        comparison: a result of `compare`. Without one, baselines are fitted now and scored beside the model; and
            without `test` either, a copy of the model is fitted on four fifths of `train` to be scored on the rest.
        labels: a value for each row of `train`, to colour the latent scatter. A Series is matched by id.
        image_shapes: view -> (height, width), for flat views that are pictures.
        title: the page's heading.
        groups, time: the group and the time of each row of `train`, as for `fit`. Models that are fitted now get them,
            and rows that are held out now are whole groups, or the latest.
    """
    check_writable(path)
    _check(model, comparison)
    train, test = Views(train), None if test is None else Views(test)
    labels = None if labels is None else align_labels(labels, train)
    dependence = described(train, groups=groups, time=time)
    if model is None:
        schema, _, notes = learn_schema(train, None, scale=True, target=None, supported=None)
    else:
        schema, notes = model.schema_, model.notes_
        if absent := [name for name in schema.views if str(name) not in map(str, train)]:
            raise ValueError(f"train lacks the view {absent[0]!r}. Pass every view that the model was fitted on.")
    shapes = _picture_shapes(schema, image_shapes or {})

    scored, seen, held_out, remarks = model, train, test, []
    if model is not None and comparison is None:
        if test is None:
            try:
                held = hold_out([model], train, split_seed(model), **dependence)
                scored, seen, held_out = refit_without_some(model, train, held=held, **dependence)
                comparison = beside_baselines(scored, seen, held_out, **described(train, ~held, **dependence))
                remarks.append(f"To get these scores, a copy of the model was fitted on {seen.shape[0]:,} rows.")
            except (ValueError, *FAILURES) as error:  # The split is ours, so its faults aren't the caller's.
                scored, held_out, remarks = model, None, [str(error)]
        else:
            comparison = beside_baselines(model, train, test, **dependence)
    if comparison is None:
        verdict = Verdict(None, "mixed", "The model has no held-out score.", [])
    else:
        verdict = judge(comparison, None if model is None else find(comparison, title_of(model)))

    measured = without_sequences(train, [model])
    summary = f"{count(len(measured), 'view')} of {count(train.shape[0], 'training row')}"
    body = [
        tag("h1", title),
        tag("p", summary if model is None else f"{title_of(model)}, fitted on {summary}", kind="quiet"),
        _verdict_card(verdict, [*_held_out_remarks(scored, held_out), *remarks]),
    ]
    if comparison is not None:
        body += [tag("h2", "Scores on held-out rows"), *sections.scores(comparison, verdict.subject)]
    if model is not None and scored is not None:
        rows = _some_rows(model, train)
        shown = train if held_out is None else held_out
        where = "training rows, which flatter the model" if held_out is None else "held-out rows"
        plots = {
            "What the model found": sections.findings(
                model, train[rows], None if labels is None else labels.iloc[rows], shapes
            ),
            f"Predictions for {where}": sections.predictions(scored, shown[_some_rows(model, shown)], shapes),
            "Training": sections.training(model),
        }
        for heading, figures in plots.items():
            body += [tag("h2", heading), tag("div", figures, kind="grid")] if figures else []
    body += [tag("h2", "The data"), *sections.data(schema, measured, notes)]
    with atomic_write(path) as temporary:
        temporary.write_text(document(title, body), encoding="utf-8", errors="replace")


def _check(model: Any, comparison: Any) -> None:
    if model is None and comparison is None:
        raise ValueError("There is nothing to report on. Pass a fitted model, a comparison from mvh.compare, or both.")
    if model is not None:
        if not isinstance(model, Estimator):
            raise ValueError(f"model must be a fitted mvh estimator, not {title_of(model)}.")
        check_is_fitted(model)
    if comparison is not None and not (isinstance(comparison, pd.DataFrame) and set(COLUMNS) <= set(comparison)):
        raise ValueError(f"comparison must be a result of mvh.compare, with the columns {', '.join(COLUMNS)}.")


def _picture_shapes(schema: Schema, given: Mapping[Name, Shape]) -> dict[Name, Shape]:
    """The shapes of the views that are pictures: those given, and those whose rows are matrices of numbers."""
    shapes: dict[Name, Any] = {name: None for name, v in schema.views.items() if len(v.shape) == 2 and not v.classes}
    shapes |= {schema.view_name(name): shape for name, shape in given.items()}
    return {name: picture_shape(schema.views[name].shape, shape, name) for name, shape in shapes.items()}


def _some_rows(model: Estimator, views: Views) -> np.ndarray:
    if is_sequential(model):
        return np.arange(min(views.shape[0], MAX_PLOTTED_ROWS))
    return np.sort(np.random.default_rng(0).permutation(views.shape[0])[:MAX_PLOTTED_ROWS])


def _held_out_remarks(model: Estimator | None, test: Views | None) -> list[str]:
    if test is None:
        return []
    rows = count(test.shape[0], "held-out row")
    remarks = [f"The scores come from {rows}."]
    if model is not None:
        try:
            score = model.score(test)
        except (ValueError, *FAILURES):  # The table of scores has the reason.
            pass
        else:
            remarks = [
                f"On {rows}, {title_of(model)} has a score of {score:.2f}, where 0 is guessing the training"
                " average and 1 is perfect."
            ]
    if test.shape[0] < FEW_ROWS:
        remarks.append("With so few rows, small differences between models may be chance.")
    return remarks


def _verdict_card(verdict: Verdict, remarks: list[str]) -> Markup:
    paragraphs = [tag("p", " ".join(sentences)) for sentences in (verdict.details, remarks) if sentences]
    return tag("section", tag("strong", verdict.headline), paragraphs, kind=f"card verdict {verdict.tone}")
