"""Whether an estimator keeps the promises that every model makes."""

import warnings
from typing import Any

import numpy as np

from mvh.errors import FitWarning
from mvh.evaluation.comparison import title_of
from mvh.evaluation.tasks import is_sequential
from mvh.testing import calls, fits
from mvh.testing.checklist import Checklist, require
from mvh.testing.fitted import Trial, difference, rows


def check_estimator(estimator: Any, X: Any = None, *, random_state: int = 0) -> None:
    """Check that a model keeps the promises of mvh's estimators. It is cloned, and fitted about four times.

    A call that raises `NotImplementedError` is taken as unsupported. How well the model predicts is not judged.

    Args:
        estimator: a model, best with small sizes and few epochs.
        X: views to try it on, with at least 20 rows. By default, the first of several small sets that it can fit.
        random_state: seeds the data, and the model if it has no seed of its own.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.
    """
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise TypeError(f"Pass a model, such as mvh.zoo.RBM(4) or mvh.EnergyModel(Wings); got {estimator!r}.")
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        CHECKS.run(Trial(estimator, X, random_state), title_of(estimator))


def batches(t: Trial) -> None:
    """A row's results are deterministic, and depend on no other row; in a time series, on no later row."""
    found = difference(t.usual, t.answers(t.model, t.test), 0)
    require(not found, f"on a second call {found}", "Take any random numbers from a fixed seed, the same for each row.")
    if is_sequential(t.model):
        trials = [(slice(3), "without the later rows"), (slice(1), "for the first row alone")]
    else:
        trials = [(slice(None, None, -1), "with the rows reversed"), (slice(2, 3), "for one row alone")]
    for which, how in trials:
        expected = {call: x[which] for call, x in t.usual.items()}
        found = difference(expected, t.answers(t.model, rows(t.test, which)), 1e-3)
        require(not found, f"{how}, {found}", "Take means, scales and stopping rules from the fit, not from the batch.")


def gaps(t: Trial) -> None:
    """A row with nothing observed has finite results, and an absent view is the same as one of NaN."""
    for call, x in t.answers(t.model, calls.unobserved(t, t.test)).items():
        finite = np.isfinite(x) == np.isfinite(t.usual[call][0])
        require(finite.all(), f"{call} is not finite where nothing is observed", "Fall back on the model's marginals.")
    if len(t.scored(t.test)) - len(t.inputs) > 1:  # Otherwise there might be nothing left to pass.
        name = next(name for name in t.scored(t.test) if name in t.modelled)
        blank = t.answers(t.model, t.test | {name: calls.blanked(t.test[name], slice(None))})
        found = difference(blank, t.answers(t.model, {n: x for n, x in t.test.items() if n != name}), 1e-3)
        require(not found, f"when {name!r} is absent and not NaN, {found}", "Treat both as missing.")


CHECKS = Checklist(
    fits.constructor,
    fits.fit,
    calls.predict,
    calls.impute,
    calls.transform,
    calls.likelihood,
    batches,
    calls.own_values,
    calls.deviations,
    calls.sample,
    calls.score,
    gaps,
    fits.saving,
    fits.refit,
    fits.units,
    fits.target,
)
