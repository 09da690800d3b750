"""Treat a `FactorMixture` term's sizes as upper limits: estimate a smaller term, and pad it to the declared sizes.

Padding leaves the distribution of the views as it is. A surplus factor has no loadings, and a surplus mixture component
is a copy of another, with which it shares that one's weight.
"""

from collections.abc import Mapping

import numpy as np
from flax import nnx

from mvh import Categorical, Family
from mvh.zoo.factor_mixture.energy import FactorMixture
from mvh.zoo.factor_mixture.model_selection import FactorPlan
from mvh.zoo.factor_mixture.scaling import RANDOM_TRACE, as_parameter


def pruned(
    term: FactorMixture, views: Mapping[str, Family], hidden: Mapping[str, Family], plan: FactorPlan
) -> tuple[FactorMixture, dict[str, Family]]:
    """A new term with the plan's sizes, and its hidden blocks. `views` and `hidden` are the blocks of `term`."""
    sizes = {term.shared: plan.n_shared} | {block: plan.n_private[view] for view, block in term.private.items()}
    blocks = {name: type(hidden[name])(sizes[name], **hidden[name].options) for name in term.units}
    indicator = term.indicator if plan.n_prototypes else None
    if indicator is not None:
        blocks[indicator] = Categorical(1, classes=plan.n_prototypes)
    small = FactorMixture(
        views, blocks, shared=term.shared, indicator=indicator, private=term.private, label=term.label, rngs=nnx.Rngs(0)
    )
    return small, blocks


def copy_padded(small: FactorMixture, term: FactorMixture) -> None:
    """Give `term`, in place, the distribution of a smaller term over the same views."""
    for name, source in small.loadings.items():
        view = term.loadings[name]
        for field in "offset", "scale", "bias", "log_noise":
            getattr(view, field)[...] = getattr(source, field)[...]
        _pad(view.shared, np.asarray(source.shared[...]))
        _pad(view.private, np.asarray(source.private[...]))
    if not small.n_prototypes:
        if term.n_prototypes:  # All the components coincide, so the prior is a single Gaussian.
            _pad(term.centres, np.zeros((term.n_prototypes, 0)))
        return

    copied = np.arange(term.n_prototypes) % small.n_prototypes
    _pad(term.centres, np.asarray(small.centres[...])[copied])
    term.logits[...] = as_parameter((np.asarray(small.logits[...]) - np.log(np.bincount(copied)))[copied])
    for name, rates in small.rates.items():
        term.rates[name].usual[...] = rates.usual[...]
        term.rates[name].departures[...] = as_parameter(np.asarray(rates.departures[...])[copied])
    if term.label is not None:
        term.odds[...] = as_parameter(np.asarray(small.odds[...])[copied])


def _pad(matrix: nnx.Param, leading: np.ndarray) -> None:
    """Set the leading columns. The others keep a trace of their random values, so that they have a gradient."""
    matrix[...] = as_parameter(np.hstack([leading, RANDOM_TRACE * np.asarray(matrix[...])[:, leading.shape[1] :]]))
