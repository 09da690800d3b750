"""The uncertainty of a difference between two models' scores, on one set of test rows or over folds."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from scipy import stats

from mvh._encoded import Data
from mvh.schema.row_order import Dependence, arrange_rows

LEVEL = 0.95
"""The confidence level of every interval."""
_SERIES_SEGMENTS = 10
_JACKKNIFE_PARTS = (10, 40)
_JACKKNIFE_CELLS = 8_000_000
"""The jackknife uses fewer parts, within the range above, once it would read more values than this."""


def row_units(data: Data, groups: np.ndarray | None) -> np.ndarray:
    """(rows,): a number for each group, or else each row with its copies. It ignores the order of the rows."""
    rows, _ = arrange_rows(data, Dependence(groups), streams=False)
    return rows.grouping.units()[np.argsort(rows.positions)]


def independent_units(views: Iterable[np.ndarray], dependence: Dependence) -> np.ndarray:
    """(rows,): labels of units that are about independent: groups, stretches of a series, or rows with their copies.

    Args:
        views: each view's values, (rows, columns).
        dependence: the groups and the times of those rows.
    """
    data = {str(i): values.clip(-1e18, 1e18).astype(np.float32) for i, values in enumerate(views)}
    if dependence.serial and dependence.groups is None:
        times = np.arange(len(data["0"])) if dependence.times is None else dependence.times
        return times * _SERIES_SEGMENTS // (times.max() + 1)
    return row_units(data, dependence.groups)


def jackknife_rows(units: np.ndarray, labelled: np.ndarray, n_cells: int) -> Iterator[np.ndarray]:
    """Divide the labelled rows into parts of whole units, and yield the positions of all but each part in turn."""
    rows = np.flatnonzero(labelled)
    distinct, numbers = np.unique(units[rows], return_inverse=True)
    n_parts = min(len(distinct), int(np.clip(_JACKKNIFE_CELLS // n_cells, *_JACKKNIFE_PARTS)))
    for part in range(n_parts):
        yield rows[numbers % n_parts != part]


def paired_margins(pseudo_values: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Model -> each later model -> the half-width of the interval for their difference, from the same jackknife."""
    margins: dict[str, dict[str, float]] = {}
    for one, other in itertools.combinations(pseudo_values, 2):
        margins.setdefault(one, {})[other] = jackknife_margin(pseudo_values[one] - pseudo_values[other])
    return margins


def jackknife_margin(pseudo_values: np.ndarray) -> float:
    """The half-width of a t interval for a difference, from its jackknife pseudo-values.

    Two classifiers may disagree on only a few rows, and the spread of so few understates the uncertainty. So the
    variance counts three more typical disagreements. Five rows to none is then a tie and six is not,
    as in the exact sign test. The margin is infinite if a single part decides whether the metric is defined.
    """
    n = len(pseudo_values)
    if n < 2 or not np.isfinite(pseudo_values).all():
        return np.inf
    sizes = np.abs(pseudo_values)
    typical = np.median(sizes[sizes >= 0.2 * sizes.max()])
    return _t_margin(pseudo_values.var(ddof=1) / n + 3 * (typical / n) ** 2, n - 1)


def fold_margin(differences: np.ndarray, test_to_train: float) -> float:
    """The half-width of the corrected resampled t interval of Nadeau and Bengio (2003) for a mean over folds.

    Folds share training rows, so their differences are correlated. The correction adds the ratio of test rows to
    training rows to the usual 1 / folds. Under five equal differences, as accuracies can give, show no spread to go by.
    """
    n = len(differences)
    if n < 2 or (n < 5 and differences[0] and np.allclose(differences, differences[0], rtol=1e-9, atol=0)):
        return np.inf
    return _t_margin((1 / n + test_to_train) * differences.var(ddof=1), n - 1)


def _t_margin(variance: float, degrees_of_freedom: int) -> float:
    return float(stats.t.ppf((1 + LEVEL) / 2, degrees_of_freedom) * np.sqrt(variance))
