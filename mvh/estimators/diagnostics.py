"""Warnings about a result that came back but should not be trusted. Each gives a remedy."""

import warnings
from collections.abc import Mapping

import numpy as np

from mvh.errors import FitWarning
from mvh.estimators.encoding import Data


def check_skill(score: float) -> None:
    """Given `score` on held-out rows."""
    if score <= 0.001:
        _warn(
            f"On held-out rows the model predicts no better than the mean (score {score:.3f}). Check that the views'"
            " rows are paired correctly, and use mvh.compare to see whether any baseline does better. If one does, try"
            " the default trainer and sizes."
        )


def check_collapse(features: Data) -> None:
    """Given each hidden block's posterior means over some training rows."""
    for name, x in features.items():
        still = np.ptp(x.reshape(len(x), -1), axis=0) < 1e-3
        if still.mean() > 0.5:
            _warn(
                f"{still.sum()} of the {len(still)} hidden units in {name!r} have collapsed: they take the same value"
                " for every row. Use fewer of them, or a smaller learning rate."
            )


def check_convergence(change: np.ndarray, sweeps: int) -> None:
    """Given how far each row's mean field moved in its last sweep."""
    if (moving := change > 0.01).mean() > 0.05:
        _warn(
            f"Inference has not converged in {moving.sum()} of {len(moving)} rows after {sweeps} sweeps. Raise them"
            f" with model.set_params(sweeps={4 * sweeps}), which needs no new fit."
        )


def check_mixing(halfway: Data, final: Data, gaps: Mapping[str, np.ndarray], sweeps: int) -> None:
    """Given draws (chains, rows, ...) at two times. Chains that mix forget where they were; stuck ones don't."""
    chains = len(next(iter(final.values())))
    for name in final:
        before, after = (np.where(gaps[name], x[name] - x[name].mean(axis=0), 0) for x in (halfway, final))
        memory = np.sum(before * after) / max(np.sqrt(np.sum(before**2) * np.sum(after**2)), 1e-12)
        if memory > 0.3 + 3 / np.sqrt(chains):
            _warn(
                f"The chains don't mix: draws of {name!r} half a run apart have correlation {memory:.2f}, so the"
                f" samples depend on where they began. Run longer with model.set_params(sweeps={8 * sweeps}), or fit"
                " with trainer=mvh.ParallelTempering()."
            )
            return


def _warn(message: str) -> None:
    warnings.warn(message, FitWarning, stacklevel=5)
