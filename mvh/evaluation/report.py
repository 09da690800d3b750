"""One self-contained HTML page on a model or a comparison.

The parts of a report.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.utils.validation import check_is_fitted

from mvh.data.containers import Name
from mvh.data.io.atomic import atomic_write, check_writable
from mvh.data.messages import count
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.evaluation import factor_plots
from mvh.evaluation import factor_plots as image_plots
from mvh.evaluation import plots as fit_plots
from mvh.evaluation.comparison import COLUMNS, FAILURES, title_of
from mvh.evaluation.drawing import literal, percent
from mvh.evaluation.factor_plots import Shape, align_labels, picture_shape
from mvh.evaluation.page import Markup, bullets, document, figure, table, tag
from mvh.evaluation.scorers import SCORERS
from mvh.evaluation.sheets import Layout, read_view
from mvh.evaluation.tasks import described, is_sequential, without_sequences
from mvh.evaluation.trial import beside_baselines, hold_out, refit_without_some, split_seed
from mvh.evaluation.verdict import Verdict, find, judge, number, pivot, pretty, sign
from mvh.schema.schema import Schema, learn_schema

MAX_VIEWS = 8
"""The most views that get plots of their own."""
KINDS = {"number": "amounts", "binary": "yes/no", "class": "classes"}
PREDICTION_CAPTIONS = {
    "number": "Each dot is one value of “{}”, predicted from the rest of its row; perfect ones lie on the dashed line.",
    "binary": "The chances that the model gave to entries of “{}”; the less the two groups overlap, the better.",
    "class": "Rows by their true and predicted class in “{}”; those on the diagonal are right.",
}


def scores(comparison: pd.DataFrame, subject: Any) -> list[Markup]:
    """A card for each task, then what the metrics mean, the times, and the notes."""
    cards = [_task_card(task, pivot(rows), subject) for task, rows in comparison.groupby("task", sort=False)]
    known = [SCORERS[metric] for metric in comparison["metric"].unique() if metric in SCORERS]
    better = {-1: " Lower is better.", 0: "", 1: " Higher is better."}
    remarks = [f"{scorer.title} is {scorer.meaning}.{better[scorer.sign]}" for scorer in known]
    if len(seconds := comparison.groupby("model", sort=False)["fit_seconds"].mean().dropna()):
        remarks.append(f"Seconds to fit and predict: {', '.join(f'{name} {s:.1f}' for name, s in seconds.items())}.")
    noted = comparison[comparison["note"].fillna("") != ""]
    for note, rows in noted.groupby("note", sort=False):
        remarks.append(f"{', '.join(map(str, rows['model'].unique()))}: {note}")
    return [tag("div", cards, kind="grid"), bullets(remarks)]


def _task_card(task: Any, values: pd.DataFrame, subject: Any) -> Markup:
    first = values.iloc[:, 0]
    widths = (first / first[np.isfinite(first)].max()).clip(0, 1).fillna(0) * abs(sign(first.name))
    rows = [
        tag(
            "tr",
            tag("th", name, scope="row"),
            tag("td", tag("div", kind="bar", style=f"width: {widths[name]:.1%}"), kind="track"),
            [tag("td", number(value)) for value in row],
            kind="subject" if name == subject else "",
        )
        for name, row in values.iterrows()
    ]
    header = ["Model", "", *(SCORERS[metric].title if metric in SCORERS else metric for metric in values)]
    return tag("div", tag("h3", pretty(task)), table(header, rows), kind="card wide" if values.shape[1] > 3 else "card")


def data(schema: Schema, train: Views, notes: list[str]) -> list[Markup]:
    """What went in, and a plot of its gaps if it has any."""
    rows, gaps = [], False
    for name, source in train._tables.items():
        missing, kinds = fit_plots.missing_shares(source), Layout.of(schema.views[schema.view_name(name)]).kinds
        holds = ", ".join(word for kind, word in KINDS.items() if kind in kinds)
        cells = [holds, f"{source.width:,}", f"{(missing < 1).sum():,}", percent(missing.mean())]
        rows.append(tag("tr", tag("th", name, scope="row"), [tag("td", cell) for cell in cells]))
        gaps |= bool(missing.any())
    card = tag("div", table(["View", "Holds", "Columns", "Rows", "Missing"], rows), bullets(notes), kind="card")
    if not gaps:
        return [card]
    caption = "Each stripe is a row: blue where the view is complete, and pale where it is missing."
    return [tag("div", card, figure(partial(fit_plots.plot_missing, train), caption), kind="grid")]


def findings(model: Estimator, rows: Views, labels: Any, shapes: Mapping[Name, Shape]) -> list[Markup]:
    """Plots of the factors, if the model has any."""
    try:
        views = list(model.explained_variance(rows).columns)[:MAX_VIEWS]
    except NotImplementedError:
        return []
    except FAILURES as error:
        return [tag("p", f"There are no factors to show. {error}", kind="card")]
    plots = [
        figure(
            partial(factor_plots.plot_explained_variance, model, rows),
            "How much of each view a factor explains on its own; one that is dark in several views links them.",
        ),
        figure(
            partial(factor_plots.plot_latents, model, rows, labels=labels),
            "Each dot is a row, placed by two leading factors; rows that lie close together are alike in those.",
        ),
    ]
    for view in views:
        if view in shapes:
            draw = partial(image_plots.plot_weight_images, model, rows, view, shape=shapes[view])
            plots.append(figure(draw, f"The pixels of “{view}” that rise (blue) and fall (red) with each factor."))
        elif len(Layout.of(model.schema_.views[view]).positions) > 2 or model.schema_.views[view].width > 1:
            caption = f"The columns of “{view}” that rise (blue) or fall (orange) most surely with its leading factor."
            plots.append(figure(partial(factor_plots.plot_top_weights, model, rows, view), caption))
    return plots


def predictions(model: Estimator, rows: Views, shapes: Mapping[Name, Shape]) -> list[Markup]:
    """Plots of each view, or of the target, as predicted from the others."""
    target, plots = model.schema_.target, []
    modelled = [name for name in rows if str(name) not in map(str, model.inputs_)]
    for view in [name for name in modelled if target is None or str(name) == str(target)][:MAX_VIEWS]:
        layout, source, truth = read_view(model, rows, view)
        if (kind := fit_plots.leading_kind(layout, truth)) is None:
            continue
        try:
            mean, _ = layout.predict_from_others(model, source)
        except FAILURES as error:
            plots.append(tag("p", f"There is no prediction of “{view}”. {error}", kind="card"))
            continue
        draw = partial(fit_plots.draw_predictions, layout, truth, mean)
        plots.append(figure(draw, PREDICTION_CAPTIONS[kind].format(view)))
        if (shape := shapes.get(layout.view.name)) is not None:
            draw = partial(_pictures, view, truth, mean, shape)
            plots.append(figure(draw, f"Some pictures of “{view}”, above what the model predicted for them."))
        elif (tags := layout.where("binary")).sum() > 2 and (truth[:, tags] == 1).any():
            draw = partial(fit_plots.plot_precision_recall, truth[:, tags], {title_of(model): mean[:, tags]})
            caption = f"Going down a row's ranking of “{view}” finds more true ones (recall) but adds false ones."
            plots.append(figure(draw, caption))
    return plots


def _pictures(view: Name, truth: np.ndarray, mean: np.ndarray, shape: Shape, *, ax: Axes) -> Axes:
    known = ~np.isnan(truth).all(axis=1)
    rows = {"true": truth[known], "predicted": mean[known].clip(np.nanmin(truth), np.nanmax(truth))}
    ax.set_title(f"Examples of {literal(view)}")
    return image_plots.plot_images(rows, shape=shape, n=8 if shape[0] > shape[1] else 5, ax=ax)


def training(model: Estimator) -> list[Markup]:
    """The learning curve, if the model has one."""
    caption = "The loss that training lowers and, if rows were held out to decide when to stop, their score."
    return [figure(partial(fit_plots.plot_learning_curve, model), caption)] if fit_plots.histories(model) else []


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
        body += [tag("h2", "Scores on held-out rows"), *scores(comparison, verdict.subject)]
    if model is not None and scored is not None:
        rows = _some_rows(model, train)
        shown = train if held_out is None else held_out
        where = "training rows, which flatter the model" if held_out is None else "held-out rows"
        plots = {
            "What the model found": findings(model, train[rows], None if labels is None else labels.iloc[rows], shapes),
            f"Predictions for {where}": predictions(scored, shown[_some_rows(model, shown)], shapes),
            "Training": training(model),
        }
        for heading, figures in plots.items():
            body += [tag("h2", heading), tag("div", figures, kind="grid")] if figures else []
    body += [tag("h2", "The data"), *data(schema, measured, notes)]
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
