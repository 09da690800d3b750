"""The likelihood of a model with multinomial views, given each row's totals."""

import numpy as np
from jax import Array

from mvh.energies.base import Energy, inputs_of
from mvh.energies.totals import counted
from mvh.inference.depths import SHORT
from mvh.inference.evidence import log_evidence
from mvh.inference.partition import log_partition
from mvh.inference.posterior import Rows, gaps_of


def log_likelihood_given_totals(key: Array, energy: Energy, data: Rows, fill: Rows) -> np.ndarray:
    """Each row's, for tables whose gaps are NaN. A view that is wholly missing counts as a short one."""
    observed = {name: ~gaps_of(family, data[name]) for name, family in energy.visible.items()}
    values = {name: np.where(np.isnan(x), fill[name], x) for name, x in data.items()}
    totals = {}
    for name, family in counted(energy).items():
        seen, x = observed[name].reshape(-1, family.size), values[name].reshape(-1, family.size).astype(float)
        if np.any(seen.any(axis=1) != seen.all(axis=1)):
            raise ValueError(
                f"The likelihood of the multinomial view {name!r} is given each row's total, which a gap in some of its"
                " columns leaves unknown. Fill those gaps, or make the whole view NaN in such rows."
            )
        total = x.sum(axis=1)
        # Z is a sum over whole counts, so fractional ones are scaled to the nearest whole total.
        totals[name] = np.round(np.where(seen[:, 0], total, np.minimum(total, SHORT)))
        values[name] = (x * (totals[name] / np.where(total > 0, total, 1))[:, None]).reshape(-1, *family.shape)
    inputs = {name: values[name] for name in inputs_of(energy)} or None
    return log_evidence(key, energy, values, observed) - log_partition(key, energy, inputs=inputs, totals=totals).value
