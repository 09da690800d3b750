"""Summarise the table of a comparison in a few plain sentences."""

from collections.abc import Hashable
from typing import NamedTuple

import pandas as pd

from mvh.data.messages import count
from mvh.estimators.registry import MEAN_BASELINE, MEAN_BASELINE_ALIASES, kebab
from mvh.evaluation.scorers import SCORERS
from mvh.evaluation.tasks import ARROW

TIE_TOLERANCE = 0.01
"""Values whose relative difference is less than this count as tied."""


class Verdict(NamedTuple):
    """How one model did in a comparison."""

    subject: Hashable | None
    """The name of that model."""
    tone: str
    """One of "good", "mixed" and "poor"."""
    headline: str
    details: list[str]


def judge(comparison: pd.DataFrame, subject: Hashable | None = None) -> Verdict:
    """Say how a model did against the best of the others on each task, by that task's first metric.

    A conditional model is not judged on predicting its own inputs.

    Args:
        comparison: a result of `compare`.
        subject: the name of the model. By default it is the one with the best mean rank.
    """
    first_metrics = {task: by_model(rows).iloc[:, 0] for task, rows in comparison.groupby("task", sort=False)}
    values = {task: x for task, x in first_metrics.items() if metric_sign(x.name) and x.notna().any()}
    if not values:
        return Verdict(subject, "mixed", "No result here says which model is best.", [])
    # Model by task, with the signs that make higher better.
    scores = pd.DataFrame({task: x * metric_sign(x.name) for task, x in values.items()})
    if subject is None:
        subject = scores.rank(ascending=False, na_option="bottom").mean(axis=1).idxmin()
    skipped = scores.columns.intersection(comparison.attrs.get("inputs", {}).get(subject, []))
    scores = scores.drop(columns=skipped)
    if len(scores) == 1:
        return Verdict(subject, "mixed", f"{subject} is the only model here. Add baselines to judge it by.", [])
    ours = scores.loc[subject]
    if ours.isna().all():
        return Verdict(subject, "poor", f"{subject} gave no result. The notes below say why.", [])

    others = scores.drop(subject)
    margins = _relative_margin(ours, others.max())
    ahead = (margins > TIE_TOLERANCE) | others.isna().all()
    behind = (margins < -TIE_TOLERANCE) | ours.isna()
    tone = "mixed" if behind.any() else "good"
    details = []
    if margins.notna().any():
        task = margins.idxmin()
        rival = others[task].idxmax()
        worst = "Its narrowest lead" if ahead.all() else "Its weakest showing"
        opening = "On" if len(ours) == 1 else f"{worst} is on"
        details.append(
            f"{opening} “{format_task(task)}”: {SCORERS[values[task].name].title}"
            f" {format_number(values[task][subject])}, against {format_number(values[task][rival])} for {rival}."
        )
    if len(skipped):
        details.append(f"That leaves out {count(len(skipped), 'task')} of predicting a view that it takes as input.")

    mean = find_model(comparison, MEAN_BASELINE, *MEAN_BASELINE_ALIASES)
    if mean is not None and mean == subject:
        details.append("It only guesses the training average: the views told the other models little about each other.")
        tone = "poor"
    elif mean is not None:
        no_better = ours.index[_relative_margin(ours, scores.loc[mean]) <= TIE_TOLERANCE]
        if len(no_better):
            more = f" and {count(len(no_better) - 1, 'other task')}" if len(no_better) > 1 else ""
            details.append(
                f"On “{format_task(no_better[0])}”{more} it does no better than guessing the training average."
            )
            tone = "poor" if len(no_better) == len(ours) else "mixed"
    return Verdict(subject, tone, _headline(subject, ahead, behind), details)


def _headline(subject: Hashable, ahead: pd.Series, behind: pd.Series) -> str:
    """One sentence that counts the tasks on which the model is ahead of, level with and behind the best other one."""
    n_tasks = len(ahead)
    tally = {"ahead of": ahead.sum(), "level with": (~ahead & ~behind).sum(), "behind": behind.sum()}
    (relation, n), *rest = [(relation, int(n)) for relation, n in tally.items() if n]
    if rest:
        ending = " and ".join(f"{other} it on {m}" for other, m in rest)
        return f"{subject} is {relation} the best other model on {n} of {n_tasks} tasks, and {ending}."
    where = {1: "", 2: " on both tasks"}.get(n_tasks, f" on all {n_tasks} tasks")
    rivals = "every other model" if ahead.all() else "the best other model"
    return f"{subject} is {relation} {rivals}{where}."


def _relative_margin(ours: pd.Series, theirs: pd.Series) -> pd.Series:
    return (ours - theirs) / theirs.abs().clip(lower=1e-300)


def find_model(comparison: pd.DataFrame, class_name: str, *aliases: str) -> Hashable | None:
    """The name of the comparison's only model of this class, or None.

    A table that was read from a file has no record of the classes. The model is then recognised by its name, if that
    is the class's own or one of the `aliases`.
    """
    classes = comparison.attrs.get("classes", {})
    names = comparison["model"].unique()
    found = [name for name in names if classes.get(name) == class_name]
    if len(found) != 1:
        found = [name for name in names if kebab(str(name)).replace(" ", "-") in (kebab(class_name), *aliases)]
    return found[0] if len(found) == 1 else None


def by_model(rows: pd.DataFrame) -> pd.DataFrame:
    """The values of one task, model by metric, averaged over repeats.

    The first metric that can rank the models is the first column, and the best model by it is the first row.
    """
    table = rows.groupby(["model", "metric"], sort=False)["value"].mean().unstack()
    table = table.reindex(index=rows["model"].unique(), columns=rows["metric"].unique())
    for metric in table:
        if metric_sign(metric) and table[metric].notna().any():
            table = table[[metric, *table.columns.drop(metric)]]
            return table.sort_values(metric, ascending=metric_sign(metric) < 0, kind="stable")
    return table


def metric_sign(metric: Hashable) -> int:
    """1 if higher is better, -1 if lower is, and 0 if that isn't known."""
    return SCORERS[metric].sign if isinstance(metric, str) and metric in SCORERS else 0


def format_task(task: Hashable) -> str:
    """A task's name with a typeset arrow."""
    return str(task).replace(ARROW, " → ")


def format_number(value: float) -> str:
    """A number to about three significant digits, or a dash for NaN."""
    if pd.isna(value):
        return "\N{EN DASH}"
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) < 10 or value == 0 else f"{value:#.3g}"
