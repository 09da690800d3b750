"""The metrics that `compare` knows by name, each applied to the columns that it suits."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Table
from mvh.data.messages import count, suggest
from mvh.evaluation import metrics
from mvh.evaluation.metrics import UndefinedMetricError
from mvh.evaluation.sheets import Layout
from mvh.schema.results import label_array

LEAST_CHANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One model's answer to one task. The matrices share the layout."""

    layout: Layout
    table: Table
    train: np.ndarray
    truth: np.ndarray
    mean: np.ndarray
    std: np.ndarray | None

    def amounts(self) -> np.ndarray:
        """The columns that have an error in numbers."""
        return self.need(self.layout.where("number", "binary"), "numbers")

    def tags(self) -> tuple[np.ndarray, np.ndarray]:
        """Truth and scores to rank: of the yes/no columns and classes or, failing those, of counts."""
        columns = self.layout.where("binary", "class")
        columns = columns if columns.any() else self.amounts()
        return self.truth[:, columns], self.mean[:, columns]

    def choices(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """One-hot truths and their probabilities, (entries, classes), for every known discrete entry."""
        self.need(self.layout.where("binary", "class"), "classes or yes/no columns")
        yes, chance = (x[:, self.layout.where("binary")].ravel() for x in (self.truth, self.mean.clip(0, 1)))
        pairs = [(np.c_[1 - yes, yes], np.c_[1 - chance, chance])]
        pairs += [(self.truth[:, columns], self.mean[:, columns]) for columns in self.layout.labelled.values()]
        known = [~np.isnan(truth[:, 0]) for truth, _ in pairs]
        self.need(np.concatenate(known), "known labels in the test rows")
        return [(truth[rows], chances[rows]) for (truth, chances), rows in zip(pairs, known, strict=True)]

    def need(self, mask: np.ndarray, what: str) -> np.ndarray:
        """The mask, if it selects anything."""
        if not mask.any():
            raise UndefinedMetricError(f"View {self.layout.view.name!r} has no {what}.")
        return mask


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A metric, with words for a reader."""

    measure: Callable[[Outcome], float]
    title: str = ""
    meaning: str = ""
    sign: int = 0
    """1 if higher is better, -1 if lower is, and 0 if neither or unknown."""
    needs_std: bool = False
    note: Callable[[Outcome], str] = lambda outcome: ""


def _error(metric: Callable[..., float]) -> Callable[[Outcome], float]:
    return lambda o: metric(o.truth[:, o.amounts()], o.mean[:, o.amounts()])


def _scaled_rmse(o: Outcome) -> float:
    columns = o.amounts()
    return metrics.scaled_rmse(o.truth[:, columns], o.mean[:, columns], train=o.train[:, columns])


def _accuracy(o: Outcome) -> float:
    return float(np.concatenate([truth[np.arange(len(p)), p.argmax(axis=1)] for truth, p in o.choices()]).mean())


def _log_loss(o: Outcome) -> float:
    chances = np.concatenate([(truth * p).sum(axis=1) for truth, p in o.choices()])
    return float(-np.log(chances.clip(LEAST_CHANCE)).mean())


def _coverage(o: Outcome) -> float:
    columns = o.need(o.layout.where("number") & o.layout.varies, "amounts")
    assert o.std is not None
    return metrics.interval_coverage(o.truth[:, columns], o.mean[:, columns], o.std[:, columns])


SCORERS = {
    "scaled_rmse": Scorer(
        _scaled_rmse,
        "Scaled RMSE",
        "the typical error, in standard deviations of each column; guessing the average gives about 1",
        -1,
    ),
    "rmse": Scorer(_error(metrics.rmse), "RMSE", "the typical error, in the data's own units", -1),
    "mae": Scorer(_error(metrics.mae), "MAE", "the average size of an error, in the data's own units", -1),
    "accuracy": Scorer(_accuracy, "Accuracy", "the share of labels that were predicted correctly", 1),
    "log_loss": Scorer(_log_loss, "Log loss", "the average surprise at the true label, in nats", -1),
    "auc": Scorer(lambda o: metrics.auc(*o.tags()), "AUC", "the chance that a yes outranks a no; guesses get 0.5", 1),
    "average_precision": Scorer(
        lambda o: metrics.average_precision(*o.tags()),
        "Average precision",
        "how near the top of each row's ranking its true tags come; 1 is perfect",
        1,
    ),
    "precision_recall_area": Scorer(
        lambda o: metrics.precision_recall_area(*o.tags()),
        "Precision-recall area",
        "the area under the precision-recall curve of each row's top tags",
        1,
    ),
    "coverage": Scorer(
        _coverage, "Coverage", "the share of true values inside their 90% intervals; 0.9 is ideal", needs_std=True
    ),
}


def default_scorers(layout: Layout) -> dict[str, Scorer]:
    """The metrics that suit a view's columns, the most telling first."""
    has = set(layout.kinds[layout.varies]) or set(layout.kinds)
    wanted = {
        "scaled_rmse": "number" in has,  # Among yes/no columns alone, the rarest would decide it.
        "rmse": bool(has & {"number", "binary"}),
        "auc": "binary" in has,
        "average_precision": has - {"empty"} == {"binary"} and layout.view.width > 1,
        "accuracy": "class" in has,
        "log_loss": "class" in has,
    }
    return {name: SCORERS[name] for name, suits in wanted.items() if suits}


def chosen_scorers(request: Any) -> dict[str, Scorer]:
    """Name -> scorer, from a name or a function, a list of those, or a dict of them."""
    if isinstance(request, Mapping):
        pairs = list(request.items())
    else:
        items = [request] if isinstance(request, str) or callable(request) else list(request)
        pairs = [(getattr(item, "__name__", str(item)), item) for item in items]
    if not pairs:
        raise ValueError("metrics is empty. Leave it out to get metrics that suit each view.")
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Two metrics have the same name. Pass metrics as a dict of name -> metric.")
    return {name: _scorer(item) for name, item in pairs}


def _scorer(item: Any) -> Scorer:
    if callable(item):
        return Scorer(lambda o: float(item(*_plain_arrays(o))), note=_rows_left_out)
    if not isinstance(item, str) or item not in SCORERS:
        raise ValueError(
            f"Unknown metric {item!r}.{suggest(item, SCORERS)} Give a function of (truth, prediction), or one of"
            f" {', '.join(SCORERS)}."
        )
    return SCORERS[item]


def _complete(o: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the columns that have any truth, and of the rows that have all of those."""
    known = ~np.isnan(o.truth)
    columns = known.any(axis=0)
    return known[:, columns].all(axis=1), columns


def _rows_left_out(o: Outcome) -> str:
    partial = int((~_complete(o)[0] & ~np.isnan(o.truth).all(axis=1)).sum())
    return f"Left out {count(partial, 'row')} with gaps in the truth." if partial else ""


def _plain_arrays(o: Outcome) -> list[np.ndarray]:
    """Truth and prediction as a user's function expects them: in the view's shape, with labels, and without gaps."""
    rows, columns = _complete(o)
    o.need(rows, "test row without gaps, which a metric given as a function needs")
    view, labelled = o.layout.view, o.layout.labelled
    positions, first = np.unique(o.layout.positions, return_index=True)
    arrays = [pd.DataFrame(x[np.ix_(rows, first)]) for x in (o.truth, o.mean)]
    for position, classes in labelled.items():
        arrays[0][position] = label_array(o.table.labels(np.array([position]))[rows, 0].tolist())
        arrays[1][position] = label_array(view.classes[position])[o.mean[np.ix_(rows, classes)].argmax(axis=1)]
    kept = positions[columns[first]]
    return [x[kept].to_numpy().reshape(-1, *(view.shape if len(kept) == view.width else kept.shape)) for x in arrays]
