"""A comparison in plain words."""

from typing import Any, NamedTuple

import pandas as pd

from mvh.data.messages import count
from mvh.estimators.registry import kebab
from mvh.evaluation.scorers import SCORERS
from mvh.evaluation.tasks import ARROW

LEVEL = 0.01
"""Values that differ by less than this share count as level."""


class Verdict(NamedTuple):
    """`tone` is "good", "mixed" or "poor"; `subject` is the model that it is about."""

    subject: Any
    tone: str
    headline: str
    details: list[str]


def find(comparison: pd.DataFrame, class_name: str, *aliases: str) -> Any:
    """The name of the comparison's one model of this class, or None."""
    classes, names = comparison.attrs.get("classes", {}), comparison["model"].unique()
    found = [name for name in names if classes.get(name) == class_name]
    if len(found) != 1:
        found = [name for name in names if kebab(str(name)).replace(" ", "-") in (kebab(class_name), *aliases)]
    return found[0] if len(found) == 1 else None


def pivot(rows: pd.DataFrame) -> pd.DataFrame:
    """One task's values, model by metric, averaged over repeats. The deciding metric and best model come first."""
    table = rows.groupby(["model", "metric"], sort=False)["value"].mean().unstack()
    table = table.reindex(index=rows["model"].unique(), columns=rows["metric"].unique())
    if ranked := [metric for metric in table if sign(metric) and table[metric].notna().any()]:
        table = table[[ranked[0], *table.columns.drop(ranked[0])]]
        return table.sort_values(ranked[0], ascending=sign(ranked[0]) < 0, kind="stable")
    return table


def sign(metric: Any) -> int:
    """1 if higher is better, -1 if lower is, and 0 if that isn't known."""
    return SCORERS[metric].sign if metric in SCORERS else 0


def pretty(task: Any) -> str:
    """A task's name with a real arrow."""
    return str(task).replace(ARROW, " → ")


def judge(comparison: pd.DataFrame, subject: Any = None) -> Verdict:
    """How `subject` did against the best of the rest on each task; by default, the model with the best mean rank.

    A conditional model is not judged on predicting its own inputs.
    """
    firsts = {task: pivot(rows).iloc[:, 0] for task, rows in comparison.groupby("task", sort=False)}
    decided = {task: values for task, values in firsts.items() if sign(values.name) and values.notna().any()}
    if not decided:
        return Verdict(subject, "mixed", "No result here says which model is best.", [])
    merits = pd.DataFrame({task: values * sign(values.name) for task, values in decided.items()})
    if subject is None:
        subject = merits.rank(ascending=False, na_option="bottom").mean(axis=1).idxmin()
    skipped = merits.columns.intersection(comparison.attrs.get("inputs", {}).get(subject, []))
    merits = merits.drop(columns=skipped)
    if len(merits) == 1:
        return Verdict(subject, "mixed", f"{subject} is the only model here. Add baselines to judge it by.", [])
    if merits.loc[subject].isna().all():
        return Verdict(subject, "poor", f"{subject} gave no result. The notes below say why.", [])

    ours, others = merits.loc[subject], merits.drop(subject)
    margins = _margin(ours, others.max())
    ahead, behind = (margins > LEVEL) | others.isna().all(), (margins < -LEVEL) | ours.isna()
    tally = {"ahead of": ahead.sum(), "level with": (~ahead & ~behind).sum(), "behind": behind.sum()}
    outcomes = [(words, int(n)) for words, n in tally.items() if n]
    if len(outcomes) == 1:
        where = {1: "", 2: " on both tasks"}.get(len(ours), f" on all {len(ours)} tasks")
        rivals = "every other model" if ahead.all() else "the best other model"
        headline = f"{subject} is {outcomes[0][0]} {rivals}{where}."
    else:
        (words, n), *rest = outcomes
        ending = " and ".join(f"{words} it on {n}" for words, n in rest)
        headline = f"{subject} is {words} the best other model on {n} of {len(ours)} tasks, and {ending}."

    details, tone = [], "mixed" if behind.any() else "good"
    if margins.notna().any():
        task = margins.idxmin()
        values, rival = decided[task], others[task].idxmax()
        lead = "Its narrowest lead" if ahead.all() else "Its weakest showing"
        details.append(
            f"{'On' if len(ours) == 1 else f'{lead} is on'} “{pretty(task)}”: {SCORERS[values.name].title}"
            f" {number(values[subject])}, against {number(values[rival])} for {rival}."
        )
    if len(skipped):
        details.append(f"That leaves out {count(len(skipped), 'task')} of predicting a view that it takes as input.")
    mean = find(comparison, "MeanBaseline", "mean")
    if mean is not None and mean == subject:
        details.append("It only guesses the training average: the views told the other models little about each other.")
        tone = "poor"
    elif mean is not None and (useless := ours.index[_margin(ours, merits.loc[mean]) <= LEVEL]).size:
        where = f"“{pretty(useless[0])}”" + (f" and {count(len(useless) - 1, 'other task')}" * (len(useless) > 1))
        details.append(f"On {where} it does no better than guessing the training average.")
        tone = "poor" if len(useless) == len(ours) else "mixed"
    return Verdict(subject, tone, headline, details)


def number(value: float) -> str:
    """About three significant digits, or a dash for NaN."""
    if pd.isna(value):
        return "\N{EN DASH}"
    size = abs(value)
    return f"{value:,.0f}" if 100 <= size < 1e7 else f"{value:.3f}" if 0.1 <= size < 10 or not size else f"{value:#.3g}"


def _margin(ours: pd.Series, theirs: pd.Series) -> pd.Series:
    return (ours - theirs) / theirs.abs().clip(lower=1e-300)
