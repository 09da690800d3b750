"""Write one self-contained HTML page about a fitted model or a comparison."""

import os
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from mvh.data.containers import Name
from mvh.data.io.atomic import atomic_write, check_writable
from mvh.data.messages import count
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout, read_view
from mvh.evaluation.comparison import COLUMNS, FAILURES, title_of
from mvh.evaluation.drawing import literal, percent
from mvh.evaluation.factor_plots import align_labels, plot_explained_variance, plot_latents, plot_top_weights
from mvh.evaluation.image_plots import Shape, picture_shape, plot_images, plot_weight_images
from mvh.evaluation.page import Markup, bullets, document, figure, table, tag
from mvh.evaluation.plots import (
    draw_predictions,
    histories,
    missing_fractions,
    plot_learning_curve,
    plot_missing,
    plot_precision_recall,
    plotted_kind,
)
from mvh.evaluation.scorers import SCORERS
from mvh.evaluation.tasks import dependence_arguments, is_sequential, with_named_columns, without_sequences
from mvh.evaluation.trial import beside_baselines, hold_out, refit_without_some, split_seed
from mvh.evaluation.verdict import Verdict, by_model, find_model, format_number, format_task, judge, metric_sign
from mvh.schema.schema import Schema, learn_schema

MAX_PLOTTED_ROWS = 3000
FEW_ROWS = 200
"""With fewer held-out rows than this, the report cautions against small differences."""
MAX_VIEWS = 8
"""The most views that get plots of their own."""
KINDS = {"number": "amounts", "binary": "yes/no", "class": "classes"}
PREDICTION_CAPTIONS = {
    "number": "Each dot is one value of “{}”, predicted from the rest of its row; perfect ones lie on the dashed line.",
    "binary": "The probabilities that the model gave to entries of “{}”; the less the two groups overlap, the better.",
    "class": "Rows by their true and predicted class in “{}”; those on the diagonal are right.",
}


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
    """Write a page with a verdict, scores beside baselines, plots, and a summary of the training data.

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
    _check_arguments(model, comparison)
    models = [] if model is None else [model]
    train = with_named_columns(train, models)
    test = None if test is None else with_named_columns(test, models)
    labels = None if labels is None else align_labels(labels, train)
    dependence = dependence_arguments(train, groups=groups, time=time)
    if model is None:
        schema, _, notes = learn_schema(train, None, scale=True, target=None, supported=None)
    else:
        schema = model.schema_
        notes = model.notes_
        for name in schema.views:
            if str(name) not in map(str, train):
                raise ValueError(f"train lacks the view {name!r}. Pass every view that the model was fitted on.")
    shapes = _picture_shapes(schema, image_shapes or {})

    scored, held_out = model, test
    remarks: list[str] = []
    if model is not None and comparison is None:
        scored, comparison, held_out, remarks = _score_beside_baselines(model, train, test, dependence)
    if comparison is None:
        verdict = Verdict(None, "mixed", "The model has no held-out score.", [])
    else:
        verdict = judge(comparison, None if model is None else find_model(comparison, title_of(model)))

    modelled_views = without_sequences(train, [model])
    summary = f"{count(len(modelled_views), 'view')} of {count(train.shape[0], 'training row')}"
    body = [
        tag("h1", title),
        tag("p", summary if model is None else f"{title_of(model)}, fitted on {summary}", kind="quiet"),
        _verdict_card(verdict, [*_held_out_remarks(scored, held_out), *remarks]),
    ]
    if comparison is not None:
        body += [tag("h2", "Scores on held-out rows"), *_scores_section(comparison, verdict.subject)]
    if model is not None and scored is not None:
        rows = _rows_to_plot(model, train)
        shown = train if held_out is None else held_out
        where = "training rows, which flatter the model" if held_out is None else "held-out rows"
        plots = {
            "What the model found": _factor_figures(
                model, train[rows], None if labels is None else labels.iloc[rows], shapes
            ),
            f"Predictions for {where}": _prediction_figures(scored, shown[_rows_to_plot(model, shown)], shapes),
            "Training": _training_figures(model),
        }
        for heading, figures in plots.items():
            body += [tag("h2", heading), tag("div", figures, kind="grid")] if figures else []
    body += [tag("h2", "The data"), *_data_section(schema, modelled_views, notes)]
    with atomic_write(path) as temporary:
        temporary.write_text(document(title, body), encoding="utf-8", errors="replace")


class _Scored(NamedTuple):
    """The result of scoring a model for the report."""

    model: Estimator
    """The model whose predictions are shown: the caller's, or a copy that was fitted without the held-out rows."""
    comparison: pd.DataFrame | None
    held_out: Views | None
    remarks: list[str]


def _score_beside_baselines(model: Estimator, train: Views, test: Views | None, dependence: dict[str, Any]) -> _Scored:
    """Score the model on `test`, or else a copy of it on rows held out of `train`, whose groups and time are given."""
    if test is not None:
        return _Scored(model, beside_baselines(model, train, test, **dependence), test, [])
    try:
        held = hold_out([model], train, split_seed(model), **dependence)
        copy, kept, held_out = refit_without_some(model, train, held=held, **dependence)
        comparison = beside_baselines(copy, kept, held_out, **dependence_arguments(train, ~held, **dependence))
    except (ValueError, *FAILURES) as error:  # The caller didn't choose this split, so its failure is only a remark.
        return _Scored(model, None, None, [str(error)])
    remark = f"To get these scores, a copy of the model was fitted on {kept.shape[0]:,} rows."
    return _Scored(copy, comparison, held_out, [remark])


def _check_arguments(model: Any, comparison: Any) -> None:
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


def _rows_to_plot(model: Estimator, views: Views) -> np.ndarray:
    """The positions of the rows to plot: a random sample or, for a model of sequences, the first ones."""
    if is_sequential(model):
        return np.arange(min(views.shape[0], MAX_PLOTTED_ROWS))
    return np.sort(np.random.default_rng(0).permutation(views.shape[0])[:MAX_PLOTTED_ROWS])


# The sections of the page.


def _held_out_remarks(model: Estimator | None, test: Views | None) -> list[str]:
    """Sentences on how many rows were held out, and on the model's score for them."""
    if test is None:
        return []
    rows = count(test.shape[0], "held-out row")
    remarks = [f"The scores come from {rows}."]
    if model is not None:
        try:
            score = model.score(test)
        except (ValueError, *FAILURES):  # The notes under the table of scores give the reason.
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


def _scores_section(comparison: pd.DataFrame, subject: Hashable) -> list[Markup]:
    """A card of scores for each task, followed by the meanings of the metrics, the timings and the notes."""
    cards = [_task_card(task, by_model(rows), subject) for task, rows in comparison.groupby("task", sort=False)]
    known = [SCORERS[metric] for metric in comparison["metric"].unique() if metric in SCORERS]
    better = {-1: " Lower is better.", 0: "", 1: " Higher is better."}
    remarks = [f"{scorer.title} is {scorer.meaning}.{better[scorer.sign]}" for scorer in known]
    seconds = comparison.groupby("model", sort=False)["fit_seconds"].mean().dropna()
    if len(seconds):
        remarks.append(f"Seconds to fit and predict: {', '.join(f'{name} {s:.1f}' for name, s in seconds.items())}.")
    noted = comparison[comparison["note"].fillna("") != ""]
    for note, rows in noted.groupby("note", sort=False):
        remarks.append(f"{', '.join(map(str, rows['model'].unique()))}: {note}")
    return [tag("div", cards, kind="grid"), bullets(remarks)]


def _task_card(task: Hashable, values: pd.DataFrame, subject: Hashable) -> Markup:
    """One task's values, model by metric, with bars for the first metric and the `subject` model in bold."""
    first = values.iloc[:, 0]
    widths = (first / first[np.isfinite(first)].max()).clip(0, 1).fillna(0) * abs(metric_sign(first.name))
    rows = [
        tag(
            "tr",
            tag("th", name, scope="row"),
            tag("td", tag("div", kind="bar", style=f"width: {widths[name]:.1%}"), kind="track"),
            [tag("td", format_number(value)) for value in row],
            kind="subject" if name == subject else "",
        )
        for name, row in values.iterrows()
    ]
    header = ["Model", "", *(SCORERS[metric].title if metric in SCORERS else metric for metric in values)]
    return tag(
        "div", tag("h3", format_task(task)), table(header, rows), kind="card wide" if values.shape[1] > 3 else "card"
    )


def _data_section(schema: Schema, train: Views, notes: list[str]) -> list[Markup]:
    """A table of the training views, and a plot of their missing values if there are any."""
    rows = []
    any_missing = False
    for name, source in train._tables.items():
        missing = missing_fractions(source)
        kinds = ColumnLayout.of(schema.views[schema.view_name(name)]).kinds
        holds = ", ".join(word for kind, word in KINDS.items() if kind in kinds)
        cells = [holds, f"{source.width:,}", f"{(missing < 1).sum():,}", percent(missing.mean())]
        rows.append(tag("tr", tag("th", name, scope="row"), [tag("td", cell) for cell in cells]))
        any_missing |= bool(missing.any())
    card = tag("div", table(["View", "Holds", "Columns", "Rows", "Missing"], rows), bullets(notes), kind="card")
    if not any_missing:
        return [card]
    caption = "Each stripe is a row: blue where the view is complete, and pale where it is missing."
    return [tag("div", card, figure(partial(plot_missing, train), caption), kind="grid")]


def _factor_figures(model: Estimator, rows: Views, labels: Any, shapes: Mapping[Name, Shape]) -> list[Markup]:
    """Plots of the factors, if the model has any."""
    try:
        views = list(model.explained_variance(rows).columns)[:MAX_VIEWS]
    except NotImplementedError:
        return []
    except FAILURES as error:
        return [tag("p", f"There are no factors to show. {error}", kind="card")]
    plots = [
        figure(
            partial(plot_explained_variance, model, rows),
            "How much of each view a factor explains on its own; one that is dark in several views links them.",
        ),
        figure(
            partial(plot_latents, model, rows, labels=labels),
            "Each dot is a row, placed by two leading factors; rows that lie close together are alike in those.",
        ),
    ]
    for view in views:
        if view in shapes:
            draw = partial(plot_weight_images, model, rows, view, shape=shapes[view])
            plots.append(figure(draw, f"The pixels of “{view}” that rise (blue) and fall (red) with each factor."))
        elif len(ColumnLayout.of(model.schema_.views[view]).positions) > 2 or model.schema_.views[view].width > 1:
            caption = f"The columns of “{view}” that rise (blue) or fall (orange) most surely with its leading factor."
            plots.append(figure(partial(plot_top_weights, model, rows, view), caption))
    return plots


def _prediction_figures(model: Estimator, rows: Views, shapes: Mapping[Name, Shape]) -> list[Markup]:
    """Plots of each view, or of the target, as predicted from the others."""
    target = model.schema_.target
    plots = []
    modelled = [name for name in rows if str(name) not in map(str, model.inputs_)]
    for view in [name for name in modelled if target is None or str(name) == str(target)][:MAX_VIEWS]:
        layout, source, truth = read_view(model, rows, view)
        kind = plotted_kind(layout, truth)
        if kind is None:
            continue
        try:
            mean, _ = layout.predict_from_others(model, source)
        except FAILURES as error:
            plots.append(tag("p", f"There is no prediction of “{view}”. {error}", kind="card"))
            continue
        draw = partial(draw_predictions, layout, truth, mean)
        plots.append(figure(draw, PREDICTION_CAPTIONS[kind].format(view)))
        shape = shapes.get(layout.view.name)
        tags = layout.where("binary")
        if shape is not None:
            draw = partial(_draw_examples, view, truth, mean, shape)
            plots.append(figure(draw, f"Some pictures of “{view}”, above what the model predicted for them."))
        elif tags.sum() > 2 and (truth[:, tags] == 1).any():
            draw = partial(plot_precision_recall, truth[:, tags], {title_of(model): mean[:, tags]})
            caption = f"Going down a row's ranking of “{view}” finds more true ones (recall) but adds false ones."
            plots.append(figure(draw, caption))
    return plots


def _draw_examples(view: Name, truth: np.ndarray, mean: np.ndarray, shape: Shape, *, ax: Axes) -> Axes:
    """Draw a few true images above their predictions."""
    known = ~np.isnan(truth).all(axis=1)
    rows = {"true": truth[known], "predicted": mean[known].clip(np.nanmin(truth), np.nanmax(truth))}
    ax.set_title(f"Examples of {literal(view)}")
    return plot_images(rows, shape=shape, n=8 if shape[0] > shape[1] else 5, ax=ax)


def _training_figures(model: Estimator) -> list[Markup]:
    """The learning curve, if the model has one."""
    caption = "The loss that training lowers and, if rows were held out to decide when to stop, their score."
    return [figure(partial(plot_learning_curve, model), caption)] if histories(model) else []
