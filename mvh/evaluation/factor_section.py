"""The part of a report that presents a model's leading factors."""

from collections.abc import Hashable, Iterable
from functools import partial

import numpy as np
import pandas as pd

from mvh.data.containers import Name
from mvh.data.messages import count, fold
from mvh.estimators.base import Estimator
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.comparison import title_of
from mvh.evaluation.drawing import percent
from mvh.evaluation.factor_plots import FALSE_DISCOVERY_RATE, draw_against, draw_latents, plot_associations
from mvh.evaluation.factor_tables import associate, discoveries
from mvh.evaluation.findings import OVERLAP, Factor, Findings
from mvh.evaluation.page import Markup, bullets, figure, image, table, tag

READABLE_MODEL = "StructureAdaptingHarmonium"
MAX_CARDS = 4
MAX_VIEWS = 6
"""The most views that get a column in the overview, or a list of columns in a factor's card."""
STABLE = 0.8
DASH = "\N{EN DASH}"


def factor_section(
    model: Estimator, findings: Findings, metadata: pd.DataFrame, colour: Hashable | None, groups: np.ndarray | None
) -> tuple[list[Markup], list[Markup]]:
    """Present the leading factors.

    Args:
        model: the fitted model.
        findings: its factors.
        metadata: a row for each training row, and any number of columns.
        colour: the column of `metadata` to colour the rows by. By default it is the one that they separate best.
        groups: a code for the group of each training row, or None.

    Returns:
        An overview followed by a card for each of the first factors, and further figures.
    """
    if not findings.factors:
        return [tag("p", "The model found no factor that varies in these rows.", kind="card")], []
    values = findings.values
    metadata = metadata.iloc[values.index]
    associations = associate(values, metadata, None if groups is None else groups[values.index])
    found = discoveries(associations)
    pair = [*values.columns[:2], ""][:2]
    if colour is None and len(associations):
        colour = associations.loc[associations["factor"].isin(pair), "variable"].iloc[0]
    rows = "held-out" if findings.values_are_held_out else "training"
    caption = f"Each dot is a {rows} row, placed by the leading factors."
    scatter = figure(partial(draw_latents, values, pair, None if colour is None else metadata[colour]), caption)

    modelled = {fold(name) for view in model.schema_.views.values() for name in ColumnLayout.of(view).source_names}
    if findings.values_are_held_out:
        modelled -= set(map(fold, ColumnLayout.of(model.schema_.views[model._wanted(None)]).source_names))
    section = [*_overlap_warning(model, findings), tag("div", _overview(model, findings, found), scatter, kind="grid")]
    for factor in findings.factors[:MAX_CARDS]:
        own = found[found["factor"] == factor.name]
        section.append(_card(factor, findings, own, metadata, modelled))
    if len(associations) <= len(findings.factors):
        return section, []
    caption = (
        f"The rank correlation of each factor with the metadata, in {rows} rows. A star marks those that hold at a"
        f" false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
    )
    return section, [figure(partial(plot_associations, associations), caption)]


def _overlap_warning(model: Estimator, findings: Findings) -> list[Markup]:
    if not findings.overlap:
        return []
    signs = []
    if findings.largest_correlation > OVERLAP:
        signs.append(f"two of them correlate at {findings.largest_correlation:.2f}")
    if findings.largest_total > 1:
        signs.append(f"their shares of one view add up to {findings.largest_total:.0%}")
    text = f" Of its {findings.n_features:,}, {', and '.join(signs)}. Don't read them as separate signals."
    if title_of(model) != READABLE_MODEL:
        text += f" For a few distinct factors, fit zoo.{READABLE_MODEL} (--model structure-adapting-harmonium)."
    return [tag("p", tag("strong", "This model's features overlap."), text, kind="card caution")]


def _overview(model: Estimator, findings: Findings, found: pd.DataFrame) -> Markup:
    """A table of the factors, with their shares of the views, their stability, and the metadata that they go with."""
    used = [view for factor in findings.factors for view in factor.shares]
    candidates = list(model.schema_.views) if len(model.schema_.views) <= MAX_VIEWS else list(dict.fromkeys(used))
    views = [view for view in candidates if view in used or view not in model.inputs_][:MAX_VIEWS]
    largest = max([0.01, *(share for factor in findings.factors for share in factor.shares.values() if share > 0)])
    rows = []
    for factor in findings.factors:
        cells = [_share_cell(factor.shares.get(view), largest) for view in views]
        cells.append(tag("td", _number(factor.stability), kind="weak" if factor.stability < STABLE else ""))
        if len(found):
            cells.append(
                tag("td", ", ".join(map(str, found["variable"][found["factor"] == factor.name][:2])), kind="text")
            )
        rows.append(tag("tr", tag("th", factor.name, scope="row"), cells))
    header = ["Factor", *views, "Stability", *(["Goes with"] if len(found) else [])]
    n_shown = len(findings.factors)
    title = (
        count(n_shown, "factor") if n_shown == findings.n_features else f"{n_shown} of {findings.n_features:,} factors"
    )
    return tag("div", tag("h3", title), table(header, rows), bullets(_explanations(findings, len(views))), kind="card")


def _explanations(findings: Findings, n_views: int) -> list[str]:
    if not findings.n_held_out:
        return ["No rows could be held out, so these factors are unchecked. Each is marked in its main view only."]
    lines = [f"Shares are of each view's variance in {count(findings.n_held_out, 'held-out row')}."]
    if n_views > 1:
        lines[0] += " A dash means that they don't confirm the factor in that view."
    if findings.n_copies:
        partner = "its match in a fit" if findings.n_copies == 1 else f"its worst match in {findings.n_copies} fits"
        lines.append(f"Stability is a factor's correlation with {partner} on four fifths of the rows.")
    return lines


def _share_cell(share: float | None, largest: float) -> Markup:
    if share is None or np.isnan(share):
        return tag("td", DASH if share is None else "main", kind="quiet")
    return tag("td", percent(share), style=f"background: rgba(42, 111, 176, {0.08 + 0.42 * share / largest:.2f})")


def _card(
    factor: Factor, findings: Findings, found: pd.DataFrame, metadata: pd.DataFrame, modelled: set[str]
) -> Markup:
    """One factor: its views, its stability, its top columns, and a plot against the metadata that it goes with."""
    views = list(factor.shares)
    sentences = [f"Shared by {_in_words(views)}." if len(views) > 1 else f"Found in {views[0]}."]
    if factor.stability < STABLE:
        sentences.append(f"It is unstable: another fit matches it at only {factor.stability:.2f}.")
    links = [
        f"{row.variable} ({'also a column of the data; ' if fold(row.variable) in modelled else ''}"
        f"r = {row.correlation:.2f}, q {'< 0.001' if row.q_value < 0.001 else f'= {row.q_value:.3f}'})"
        for row in found[:3].itertuples()
    ]
    if links:
        sentences.append(f"It goes with {_in_words(links)}.")
    panels = [_column_list(view, factor) for view in views[:MAX_VIEWS]]
    if links:
        draw = partial(draw_against, findings.values[factor.name], metadata[found["variable"].iloc[0]])
        panels.append(tag("div", image(draw, size=(3.3, 2.05))))
    heading = tag("p", tag("strong", factor.name), " ", " ".join(sentences))
    return tag("section", heading, tag("div", panels, kind="panels"), kind="card factor")


def _column_list(view: Name, factor: Factor) -> Markup:
    """A factor's top columns in one view. The bars show their held-out correlations, where there are any."""
    rows = []
    for name, (fitted, held_out) in factor.columns[view].iterrows():
        shown = fitted if np.isnan(held_out) else held_out
        place = f"width: {abs(shown) / 2:.1%}; margin-left: {0.5 + min(shown, 0) / 2:.1%}"
        bar = tag("td", tag("div", kind="bar rises" if shown > 0 else "bar falls", style=place), kind="track centred")
        numbers = [tag("td", _number(fitted), kind="quiet"), tag("td", _number(held_out))]
        rows.append(tag("tr", tag("th", name, scope="row"), bar, numbers))
    return tag("div", table([f"Top columns of {view}", "Correlation", "Fitted", "Held out"], rows))


def _number(value: float) -> str:
    return DASH if np.isnan(value) else f"{value:.2f}"


def _in_words(items: Iterable[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last
