"""Write one self-contained HTML page about a fitted model or a comparison."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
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
from mvh.errors import FitWarning
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.comparison import COLUMNS, FAILURES, title_of
from mvh.evaluation.drawing import literal, percent
from mvh.evaluation.factor_plots import align_labels, align_rows
from mvh.evaluation.factor_section import factor_section
from mvh.evaluation.findings import find_factors, sample_rows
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
from mvh.evaluation.scorers import SCORERS, metric_sign
from mvh.evaluation.tasks import dependence_arguments, with_named_columns, without_sequences
from mvh.evaluation.trial import Trial, beside_baselines, run_trials
from mvh.evaluation.verdict import (
    Verdict,
    by_model,
    find_model,
    format_number,
    format_task,
    judge,
    scored_rows,
    standings,
)
from mvh.schema.schema import Schema, learn_schema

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
    metadata: Any = None,
    image_shapes: Mapping[Name, Shape] | None = None,
    title: str = "Multi-view report",
    groups: Any = None,
    time: Any = None,
) -> None:
    """Write a page with a model's leading factors, its scores beside baselines, plots, and a summary of the data.

    Copies of the model are fitted on four fifths of `train`, to check the factors on the other rows and to measure
    their stability. There are five copies if the table is small and the model is quick to fit, and otherwise one.

    Args:
        path: the HTML file. It is written atomically, and needs no network and no scripts.
        model: a fitted model.
        train: the views that it was fitted on, its target included.
        test: rows that it has not seen.
        comparison: a result of `compare`. Without one, baselines are fitted now and scored beside the model, on
            `test`, or else beside its copies.
        labels: a value for each row of `train`, to colour the latent scatter. A Series is matched by id.
        metadata: a DataFrame about the rows of `train`, matched by id, to test the factors against. Without `labels`,
            the column that the leading factors separate best colours the scatter.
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
    about_rows, colour = _about_rows(train, metadata, labels)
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

    leads_with_factors = comparison is None
    own_test = [] if model is None or test is None else [Trial(model, train, test)]
    remarks: list[str] = []
    copies: list[Trial] = []
    if model is not None and (test is None or _has_features(model)):
        copies, remarks = _fit_copies(model, train, dependence)
    trials = own_test or copies
    if comparison is None and trials:
        try:
            comparison = beside_baselines(trials, train, **dependence)
        except (ValueError, *FAILURES) as error:
            if own_test:
                raise
            remarks.append(str(error))  # The caller didn't choose this split, so its failure is only a remark.
    if comparison is None:
        verdict = Verdict(None, "mixed", "The model has no held-out score.", [])
    else:
        verdict = judge(comparison, None if model is None else find_model(comparison, title_of(model)))

    scores = [tag("h2", "Scores on held-out rows"), _verdict_card(verdict, [*_score_remarks(trials), *remarks])]
    scores += [] if comparison is None else _scores_section(comparison, verdict.subject)
    modelled_views = without_sequences(train, [model])
    summary = f"{count(len(modelled_views), 'view')} of {count(train.shape[0], 'training row')}"
    body = [
        tag("h1", title),
        tag("p", summary if model is None else f"{title_of(model)}, fitted on {summary}", kind="quiet"),
    ]
    if model is None:
        body += scores
    else:
        factors = _factors(model, train, [*copies, *own_test], about_rows, colour, shapes, dependence)
        body += [*factors, *scores] if leads_with_factors else [*scores, *factors]
        where = "held-out rows" if trials else "training rows, which flatter the model"
        plots = {
            f"Predictions for {where}": _prediction_figures(model, trials or [Trial(model, train, train)], shapes),
            "Training": _training_figures(model),
        }
        for heading, figures in plots.items():
            body += [tag("h2", heading), tag("div", figures, kind="grid")] if figures else []
    body += [tag("h2", "The data"), *_data_section(schema, modelled_views, notes)]
    with atomic_write(path) as temporary:
        temporary.write_text(document(title, body), encoding="utf-8", errors="replace")


def _about_rows(train: Views, metadata: Any, labels: Any) -> tuple[pd.DataFrame, Hashable | None]:
    """The metadata and the labels as one table, aligned with the training rows, and the name of the labels in it."""
    frame = pd.DataFrame(index=range(train.shape[0])) if metadata is None else align_rows(metadata, train, "metadata")
    if labels is None:
        return frame, None
    aligned = align_labels(labels, train)
    name = "label" if aligned.name is None else aligned.name
    frame = frame.copy()
    frame[name] = aligned.array
    return frame, name


def _has_features(model: Estimator) -> bool:
    try:
        return bool(len(model.get_feature_names_out()))
    except NotImplementedError:
        return False


def _fit_copies(model: Estimator, train: Views, dependence: dict[str, Any]) -> tuple[list[Trial], list[str]]:
    """Fit copies of the model with rows held out. The caller didn't choose those, so a failure is only a remark."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # They would repeat those of the model's own fit.
        try:
            return run_trials(model, train, **dependence), []
        except (ValueError, *FAILURES) as error:
            return [], [str(error)]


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


# The sections of the page.


def _score_remarks(trials: Sequence[Trial]) -> list[str]:
    """Sentences on the model's score for the held-out rows that have a value to predict, and on what was fitted."""
    if not trials:
        return []
    model = trials[0].model
    remarks = []
    target = model.schema_.target
    sizes = np.array([_n_labelled(trial.test, target) for trial in trials])
    try:
        scores = [trial.model.score(trial.test) for trial, size in zip(trials, sizes, strict=True) if size]
    except (ValueError, *FAILURES):  # The notes under the table of scores give the reason.
        scores = []
    if scores:
        rows = count(sizes.sum(), "held-out row" if target is None else "labelled held-out row")
        score = np.average(scores, weights=sizes[sizes > 0])
        remarks.append(
            f"On {rows}, {title_of(model)} has a score of {score:.2f}, where 0 is guessing the training average and 1"
            " is perfect."
        )
    if len(trials) > 1:
        remarks.append(
            f"To get it, {len(trials)} copies of the model were fitted, each without the rows that it scores."
        )
    elif trials[0].fold is not None:
        remarks.append(f"To get it, a copy of the model was fitted on {trials[0].train.shape[0]:,} rows.")
    return remarks if scores else []


def _n_labelled(views: Views, target: Name | None) -> int:
    """The number of rows that have a value of the target or, if there is no target, of any view."""
    tables = [table for name, table in views._tables.items() if target is None or str(name) == str(target)]
    return int(np.any([~table.blank_rows() for table in tables], axis=0).sum())


def _verdict_card(verdict: Verdict, remarks: list[str]) -> Markup:
    paragraphs = [tag("p", " ".join(sentences)) for sentences in (verdict.details, remarks) if sentences]
    return tag("section", tag("strong", verdict.headline), paragraphs, kind=f"card verdict {verdict.tone}")


def _scores_section(comparison: pd.DataFrame, subject: Hashable) -> list[Markup]:
    """A card of scores for each task, followed by the meanings of the metrics, the timings and the notes."""
    sizes = scored_rows(comparison)
    cards = [_task_card(task, rows, sizes.get(task), subject) for task, rows in comparison.groupby("task", sort=False)]
    known = [SCORERS[metric] for metric in comparison["metric"].unique() if metric in SCORERS]
    better = {-1: " Lower is better.", 0: "", 1: " Higher is better."}
    remarks = [f"{scorer.title} is {scorer.meaning}.{better[scorer.sign]}" for scorer in known]
    if "fold" in comparison:
        remarks.append(f"Values are means over {count(comparison['fold'].nunique(), 'fold')}.")
    if comparison["model"].nunique() > 1 and ("fold" in comparison or comparison.attrs.get("margins")):
        remarks.append("Differences are from the best model, with 95% intervals. One whose interval holds 0 is a tie.")
    seconds = comparison.groupby("model", sort=False)["fit_seconds"].mean().dropna()
    if len(seconds):
        remarks.append(f"Seconds to fit and predict: {', '.join(f'{name} {s:.1f}' for name, s in seconds.items())}.")
    noted = comparison[comparison["note"].fillna("") != ""]
    for note, rows in noted.groupby("note", sort=False):
        remarks.append(f"{', '.join(map(str, rows['model'].unique()))}: {note}")
    return [tag("div", cards, kind="grid"), bullets(remarks)]


def _task_card(task: Hashable, scores: pd.DataFrame, n_rows: int | None, subject: Hashable) -> Markup:
    """One task's values, model by metric, with bars and differences for the first metric and the `subject` in bold."""
    values = by_model(scores)
    standing = standings(scores)
    first = values.iloc[:, 0]
    widths = (first / first[np.isfinite(first)].max()).clip(0, 1).fillna(0) * abs(metric_sign(first.name))
    rows = [
        tag(
            "tr",
            tag("th", name, scope="row"),
            tag("td", tag("div", kind="bar", style=f"width: {widths[name]:.1%}"), kind="track"),
            tag("td", format_number(row.iloc[0])),
            [tag("td", standing.loc[name, column], kind="gap") for column in ("gap", "result")],
            [tag("td", format_number(value), kind="quiet") for value in row.iloc[1:]],
            kind="subject" if name == subject else "",
        )
        for name, row in values.iterrows()
    ]
    first_title, *titles = (SCORERS[metric].title if metric in SCORERS else metric for metric in values)
    heading = tag("h3", format_task(task), [] if n_rows is None else tag("span", count(n_rows, "row"), kind="quiet"))
    return tag("div", heading, table(["Model", "", first_title, "Difference", "", *titles], rows), kind="card wide")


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


def _factors(
    model: Estimator,
    train: Views,
    trials: Sequence[Trial],
    metadata: pd.DataFrame,
    colour: Hashable | None,
    shapes: Mapping[Name, Shape],
    dependence: dict[str, Any],
) -> list[Markup]:
    """The section on the factors, if the model has any."""
    if not _has_features(model):
        return []
    heading = tag("h2", "What the model found")
    try:
        findings = find_factors(model, train, trials, **dependence)
    except FAILURES as error:
        return [heading, tag("p", f"There are no factors to show. {error}", kind="card")]
    groups = np.asarray(dependence["groups"]) if "groups" in dependence else None
    section, figures = factor_section(model, findings, metadata, colour, groups)
    rows = train[sample_rows(model, train)]
    for view in list(shapes)[:MAX_VIEWS]:
        if any(view in factor.shares for factor in findings.factors):
            draw = partial(plot_weight_images, model, rows, view, shape=shapes[view])
            figures.append(figure(draw, f"The pixels of “{view}” that rise (blue) and fall (red) with each factor."))
    return [heading, *section, *([tag("div", figures, kind="grid more")] if figures else [])]


def _prediction_figures(model: Estimator, trials: Sequence[Trial], shapes: Mapping[Name, Shape]) -> list[Markup]:
    """Plots of each view, or of the target, as predicted from the others in the held-out rows of all the trials."""
    target = model.schema_.target
    sources = [trial.model._read(trial.test[sample_rows(model, trial.test)]) for trial in trials]
    plots = []
    modelled = [name for name in sources[0].tables if name not in model.inputs_]
    for view in [name for name in modelled if target is None or name == target][:MAX_VIEWS]:
        layout = ColumnLayout.of(model.schema_.views[view])
        try:
            means = [layout.predict_from_others(t.model, source)[0] for t, source in zip(trials, sources, strict=True)]
        except FAILURES as error:
            plots.append(tag("p", f"There is no prediction of “{view}”. {error}", kind="card"))
            continue
        mean = np.vstack(means)
        truth = np.where(np.isnan(mean), np.nan, np.vstack([layout.read(source.tables[view]) for source in sources]))
        kind = plotted_kind(layout, truth)
        if kind is None:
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
