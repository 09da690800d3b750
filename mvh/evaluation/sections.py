"""The parts of a report."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.schema import Schema
from mvh.evaluation import factor_plots, fit_plots, image_plots
from mvh.evaluation.comparison import FAILURES, title_of
from mvh.evaluation.drawing import literal, percent
from mvh.evaluation.image_plots import Shape
from mvh.evaluation.page import Markup, bullets, figure, table, tag
from mvh.evaluation.scorers import SCORERS
from mvh.evaluation.sheets import Layout, read_view
from mvh.evaluation.verdict import number, pivot, pretty, sign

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
