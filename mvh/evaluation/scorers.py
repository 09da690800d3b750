"""The metrics of `compare`, named or given as functions, each applied to the columns of a view that it suits."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Table
from mvh.data.messages import count, suggest
from mvh.evaluation import metrics
from mvh.evaluation.columns import ColumnLayout
from mvh.evaluation.metrics import UndefinedMetricError
from mvh.schema.results import label_array

MIN_PROBABILITY = 1e-6
"""The log loss clips probabilities to at least this, so that one confident mistake can't make it infinite."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One model's prediction for one task, with the true values. The arrays are (rows, the layout's columns).

    Attributes:
        layout: the columns of the target view.
        table: the target view of the test rows, as the caller gave it.
        scale: (the layout's columns,), their standard deviations in training, with NaN for a constant one.
        truth: its values in the test rows, with NaN for a missing one.
        mean: the predicted values and class probabilities.
        std: the predicted standard deviations, if there are any.
    """

    layout: ColumnLayout
    table: Table
    scale: np.ndarray
    truth: np.ndarray
    mean: np.ndarray
    std: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Outcome":
        """The outcome for some of the test rows."""
        std = None if self.std is None else self.std[rows]
        return Outcome(self.layout, self.table.take(rows), self.scale, self.truth[rows], self.mean[rows], std)

    def numeric_columns(self) -> np.ndarray:
        """A mask of the columns that have a numerical error: the numeric and the binary ones."""
        return self.require(self.layout.where("number", "binary"), "numbers")

    def rankings(self) -> tuple[np.ndarray, np.ndarray]:
        """The truth and the scores for a ranking metric: of the binary and class columns, or else the numeric ones."""
        columns = self.layout.where("binary", "class")
        columns = columns if columns.any() else self.numeric_columns()
        return self.truth[:, columns], self.mean[:, columns]

    def class_predictions(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs of one-hot truths and predicted probabilities, each (observed entries, classes).

        The first pair holds all the binary columns, and there is one more for each column of labels.
        """
        self.require(self.layout.where("binary", "class"), "classes or yes/no columns")
        binary = self.layout.where("binary")
        yes = self.truth[:, binary].ravel()
        p_yes = self.mean[:, binary].clip(0, 1).ravel()
        pairs = [(np.c_[1 - yes, yes], np.c_[1 - p_yes, p_yes])]
        pairs += [(self.truth[:, columns], self.mean[:, columns]) for columns in self.layout.class_columns.values()]
        known = [~np.isnan(truth[:, 0]) for truth, _ in pairs]
        self.require(np.concatenate(known), "known labels in the test rows")
        return [(truth[rows], p[rows]) for (truth, p), rows in zip(pairs, known, strict=True)]

    def require(self, mask: np.ndarray, what: str) -> np.ndarray:
        """Return the mask, or raise `UndefinedMetricError` if it selects nothing. `what` names what it selects."""
        if not mask.any():
            raise UndefinedMetricError(f"View {self.layout.view.name!r} has no {what}.")
        return mask


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A metric of an `Outcome`, and its description for a report."""

    measure: Callable[[Outcome], float]
    title: str = ""
    meaning: str = ""
    """Completes the sentence "<title> is ..."."""
    sign: int = 0
    """1 if higher is better, -1 if lower is, and 0 if neither or unknown."""
    needs_std: bool = False
    note: Callable[[Outcome], str] = lambda outcome: ""
    """Gives a remark to put beside the value."""


def _on_numeric_columns(metric: Callable[..., float]) -> Callable[[Outcome], float]:
    """Apply a function of (truth, prediction) to the numeric columns of an outcome."""
    return lambda o: metric(o.truth[:, o.numeric_columns()], o.mean[:, o.numeric_columns()])


def _scaled_rmse(o: Outcome) -> float:
    columns = o.numeric_columns()
    scale = o.scale[columns]
    if np.isnan(scale).all():
        raise UndefinedMetricError("No column varies in the training rows.")
    return metrics.rmse(o.truth[:, columns] / scale, o.mean[:, columns] / scale)


def _accuracy(o: Outcome) -> float:
    correct = [truth[np.arange(len(p)), p.argmax(axis=1)] for truth, p in o.class_predictions()]
    return float(np.concatenate(correct).mean())


def _log_loss(o: Outcome) -> float:
    probabilities = np.concatenate([(truth * p).sum(axis=1) for truth, p in o.class_predictions()])
    return float(-np.log(probabilities.clip(MIN_PROBABILITY)).mean())


def _coverage(o: Outcome) -> float:
    columns = o.require(o.layout.where("number") & o.layout.varies, "amounts")
    assert o.std is not None
    return metrics.interval_coverage(o.truth[:, columns], o.mean[:, columns], o.std[:, columns])


SCORERS = {
    "scaled_rmse": Scorer(
        _scaled_rmse,
        "Scaled RMSE",
        "the typical error, in standard deviations of each column; guessing the average gives about 1",
        -1,
    ),
    "rmse": Scorer(_on_numeric_columns(metrics.rmse), "RMSE", "the typical error, in the data's own units", -1),
    "mae": Scorer(_on_numeric_columns(metrics.mae), "MAE", "the average size of an error, in the data's own units", -1),
    "accuracy": Scorer(_accuracy, "Accuracy", "the share of labels that were predicted correctly", 1),
    "log_loss": Scorer(_log_loss, "Log loss", "the average surprise at the true label, in nats", -1),
    "auc": Scorer(
        lambda o: metrics.auc(*o.rankings()), "AUC", "the probability that a yes outranks a no; guesses get 0.5", 1
    ),
    "average_precision": Scorer(
        lambda o: metrics.average_precision(*o.rankings()),
        "Average precision",
        "how near the top of each row's ranking its true tags come; 1 is perfect",
        1,
    ),
    "precision_recall_area": Scorer(
        lambda o: metrics.precision_recall_area(*o.rankings()),
        "Precision-recall area",
        "the area under the precision-recall curve of each row's top tags",
        1,
    ),
    "coverage": Scorer(
        _coverage, "Coverage", "the share of true values inside their 90% intervals; 0.9 is ideal", needs_std=True
    ),
}


def metric_sign(metric: Hashable) -> int:
    """1 if higher is better, -1 if lower is, and 0 if that isn't known."""
    return SCORERS[metric].sign if isinstance(metric, str) and metric in SCORERS else 0


def default_scorers(layout: ColumnLayout) -> dict[str, Scorer]:
    """The metrics that suit a view's columns. The first of them is the one that models are ranked by."""
    kinds = set(layout.kinds[layout.varies]) or set(layout.kinds)
    wanted = {
        "scaled_rmse": "number" in kinds,  # With only binary columns, the rarest would dominate it.
        "rmse": bool(kinds & {"number", "binary"}),
        "auc": "binary" in kinds,
        "average_precision": kinds - {"empty"} == {"binary"} and layout.view.width > 1,
        "accuracy": "class" in kinds,
        "log_loss": "class" in kinds,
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
    """The scorer of a metric's name, or of a user's function of (truth, prediction)."""
    if callable(item):
        return Scorer(lambda o: float(item(*_arrays_for_function(o))), note=_rows_left_out)
    if not isinstance(item, str) or item not in SCORERS:
        raise ValueError(
            f"Unknown metric {item!r}.{suggest(item, SCORERS)} Give a function of (truth, prediction), or one of"
            f" {', '.join(SCORERS)}."
        )
    return SCORERS[item]


def _complete(o: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the complete rows, and of the columns that count for that: those with any true value."""
    known = ~np.isnan(o.truth)
    columns = known.any(axis=0)
    return known[:, columns].all(axis=1), columns


def _rows_left_out(o: Outcome) -> str:
    """A note on the partly observed rows, which a user's function does not get."""
    partial = int((~_complete(o)[0] & ~np.isnan(o.truth).all(axis=1)).sum())
    return f"Left out {count(partial, 'row')} with gaps in the truth." if partial else ""


def _arrays_for_function(o: Outcome) -> list[np.ndarray]:
    """The truth and the prediction for a user's function: complete rows, in the view's shape, with class labels."""
    rows, columns = _complete(o)
    o.require(rows, "test row without missing values, which a metric given as a function needs")
    view = o.layout.view
    positions, first = np.unique(o.layout.positions, return_index=True)
    truth = pd.DataFrame(o.truth[np.ix_(rows, first)])
    predicted = pd.DataFrame(o.mean[np.ix_(rows, first)])
    for position, classes in o.layout.class_columns.items():
        truth[position] = label_array(o.table.labels(np.array([position]))[rows, 0].tolist())
        predicted[position] = label_array(view.classes[position])[o.mean[np.ix_(rows, classes)].argmax(axis=1)]
    kept = positions[columns[first]]
    row_shape = view.shape if len(kept) == view.width else kept.shape
    return [table[kept].to_numpy().reshape(-1, *row_shape) for table in (truth, predicted)]
