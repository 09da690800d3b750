"""Summarise the table of a comparison in a few plain sentences."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mvh.data.messages import count
from mvh.estimators.registry import MEAN_BASELINE, MEAN_BASELINE_ALIASES, kebab
from mvh.evaluation.scorers import SCORERS, metric_sign
from mvh.evaluation.significance import by_fold, differences
from mvh.evaluation.tasks import ARROW

NEGLIGIBLE = 0.01
"""A relative difference below this is no gain over the mean and, where the uncertainty is unknown, a tie."""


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

    It is ahead on a task if it is clearly better than every other model, and behind if any is clearly better than it.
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

    metrics = {task: values[task].name for task in scores}
    rivals = {task: _against(comparison, subject, task, metrics[task]) for task in scores}
    ahead = pd.Series({task: (x["result"] == "worse").all() for task, x in rivals.items()}) & ours.notna()
    behind = pd.Series({task: (x["result"] == "better").any() for task, x in rivals.items()}) | ours.isna()
    tone = "good" if ahead.any() and not behind.any() else "mixed"
    details = []
    margins = _relative_margin(ours, scores.drop(subject).max())
    if margins.notna().any():
        # The weakest task is one that it loses, if there is any, or else one that it doesn't win.
        task = next(margins[among].idxmin() for among in (behind, ~ahead, ahead) if margins[among].notna().any())
        worst = "Its narrowest lead" if ahead.all() else "Its weakest showing"
        opening = "On" if len(ours) == 1 else f"{worst} is on"
        details.append(f"{opening} “{format_task(task)}”: {_beside_rival(values[task], subject, rivals[task])}")
    if any(x["high"].isna().any() for x in rivals.values()):
        details.append(f"The table has no record of its uncertainty, so values within {NEGLIGIBLE:.0%} count as tied.")
    if len(skipped):
        details.append(f"That leaves out {count(len(skipped), 'task')} of predicting a view that it takes as input.")

    mean = find_model(comparison, MEAN_BASELINE, *MEAN_BASELINE_ALIASES)
    if mean is not None and mean == subject:
        details.append("It only guesses the training average: the views told the other models little about each other.")
        tone = "poor"
    elif mean is not None:
        no_better = _relative_margin(ours, scores.loc[mean]) <= NEGLIGIBLE
        unproven = pd.Series({task: x["result"].get(mean) == "tie" for task, x in rivals.items()}) & ~no_better
        for which, words in [(no_better, "does no better than"), (unproven, "has no clear lead over")]:
            if which.any():
                more = f" and {count(which.sum() - 1, 'other task')}" if which.sum() > 1 else ""
                details.append(f"On “{format_task(which.idxmax())}”{more} it {words} guessing the training average.")
                tone = "poor" if no_better.all() else "mixed"
    return Verdict(subject, tone, _headline(subject, ahead, behind), details)


def _against(comparison: pd.DataFrame, subject: Hashable, task: Hashable, metric: Hashable) -> pd.DataFrame:
    """The `differences` of the other models that have a value from the subject, by name and with the best first."""
    table = differences(comparison[(comparison["task"] == task) & (comparison["metric"] == metric)], subject)
    table = table.set_index("model").drop(subject).dropna(subset="value")
    gains = table["difference"] * metric_sign(metric) / table["value"].abs().clip(lower=1e-300)
    by_rule = np.select([gains > NEGLIGIBLE, gains < -NEGLIGIBLE], ["better", "worse"], "tie")
    table["result"] = table["result"].where(table["high"].notna(), by_rule)
    return table.sort_values("value", ascending=metric_sign(metric) < 0, kind="stable")


def _beside_rival(values: pd.Series, subject: Hashable, rivals: pd.DataFrame) -> str:
    """The subject's value beside the best rival's, or beside the best that is clearly better if there is one."""
    better = rivals[rivals["result"] == "better"]
    rival = (better if len(better) else rivals).iloc[0]
    sentence = (
        f"{SCORERS[values.name].title} {format_number(values[subject])}, against {format_number(rival['value'])} for"
        f" {rival.name}."
    )
    if pd.isna(rival["high"]):
        return sentence
    gap = format_interval(abs(rival["difference"]), rival["high"] - rival["difference"], signed=False)
    return f"{sentence} The difference is {gap}{', which is a tie' if rival['result'] == 'tie' else ''}."


def _headline(subject: Hashable, ahead: pd.Series, behind: pd.Series) -> str:
    """One sentence that counts the tasks on which the model is ahead of, tied with and behind the best other one."""
    n_tasks = len(ahead)
    tally = {"ahead of": ahead.sum(), "tied with": (~ahead & ~behind).sum(), "behind": behind.sum()}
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
    """The values of one task, model by metric, averaged over folds or repeats.

    The first metric that can rank the models is the first column, and the best model by it is the first row.
    """
    means = {metric: by_fold(own).mean(skipna=False) for metric, own in rows.groupby("metric", sort=False)}
    table = pd.DataFrame(means).reindex(rows["model"].unique())
    for metric in table:
        if metric_sign(metric) and table[metric].notna().any():
            table = table[[metric, *table.columns.drop(metric)]]
            return table.sort_values(metric, ascending=metric_sign(metric) < 0, kind="stable")
    return table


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


def format_interval(difference: float, margin: float, *, signed: bool = True) -> str:
    """A difference and the half-width of its interval, both to the second significant digit of the latter.

    >>> format_interval(0.01234, 0.0251)
    '+0.012 ± 0.025'
    """
    size = margin if np.isfinite(margin) and margin > 0 else abs(difference) or 1
    digits = int(np.clip(1 - np.floor(np.log10(size)), 0, 6))
    text = f"{difference:{'+' if signed else ''}.{digits}f}"
    return text if np.isnan(margin) else f"{text} ± {'∞' if np.isinf(margin) else f'{margin:.{digits}f}'}"


def standings(rows: pd.DataFrame) -> pd.DataFrame:
    """For the rows of one task: each model's `result` against the best by the first metric, and its `gap` as text."""
    metric = by_model(rows).columns[0]
    table = differences(rows[rows["metric"] == metric]).set_index("model")
    shown = table["difference"].notna() & (table["result"] != "reference")
    margins = table["high"] - table["difference"]
    gaps = [format_interval(table["difference"][name], margins[name]) if shown[name] else "" for name in table.index]
    leader = "" if not metric_sign(metric) or not shown.any() else "tie" if "tie" in set(table["result"]) else "best"
    return pd.DataFrame({"result": table["result"].replace("reference", leader), "gap": gaps})


def scored_rows(comparison: pd.DataFrame) -> dict[Hashable, int]:
    """Task -> the number of test rows that have a value of its target, over all the folds, where that is known."""
    if "test_rows" not in comparison:
        return comparison.attrs.get("rows", {})
    return comparison.groupby(["task", "fold"], sort=False)["test_rows"].first().groupby("task").sum().to_dict()
