"""The totals of multinomial views, on which a model is conditional as it is on its inputs.

A complete row of data gives its own total. The functions here supply one where there is no such row: for log Z, for a
view with missing values, and for persistent chains.
"""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.binding import BoundEnergy, input_rows
from mvh.families import Family, Multinomial, Natural
from mvh.families.multinomial import PartlyObservedMultinomial

MAX_MISSING_TOTAL = 16
"""The largest total with which a wholly missing view is inferred.

Inferred counts act as evidence for the hidden state that produced them. Thousands of them would outweigh everything
that is observed in the other views.
"""


def multinomial_views(energy: Energy) -> dict[str, Multinomial]:
    """The energy's multinomial views."""
    return {name: family for name, family in energy.visible.items() if isinstance(family, Multinomial)}


def normaliser_conditions(
    energy: Energy, inputs: Mapping[str, ArrayLike] | None, totals: Mapping[str, ArrayLike] | None
) -> tuple[dict[str, np.ndarray], bool]:
    """Check and broadcast everything that Z depends on besides the parameters.

    Args:
        energy: the energy.
        inputs: input block -> one example or a batch of them.
        totals: multinomial view -> a total or a vector of them. The default is the family's own.

    Returns:
        A batch with each input, (rows, *shape), and each view's total, (rows, 1); and whether all of them were given
        with no batch axis.
    """
    rows, single = input_rows(energy, inputs) if inputs is not None or inputs_of(energy) else ({}, True)
    views = multinomial_views(energy)
    asked = {} if totals is None else totals
    if not isinstance(asked, Mapping) or not asked.keys() <= views.keys():
        raise ValueError(f"`totals` must map some of the multinomial views {list(views)} to numbers; got {totals!r}.")
    for name, family in views.items():
        total = asked.get(name, family.total)
        if total is None:
            raise ValueError(f"log Z depends on the total of {name!r}. Give it, as in totals={{{name!r}: 100}}.")
        x = np.asarray(total, jnp.result_type(float))
        if x.ndim > 1 or not x.size or not np.all(np.isfinite(x) & (x >= 0) & (x == x.round())):
            raise ValueError(f"totals[{name!r}] must be a whole number, 0 or more, or a vector of them; got {total!r}.")
        rows[name] = x.reshape(-1, 1)
        single = single and not x.ndim
    lengths = {len(x) for x in rows.values()} - {1} or {1}
    if len(lengths) > 1:
        raise ValueError(f"`totals` and `inputs` must agree on the number of rows; got {sorted(lengths)}.")
    return {name: np.broadcast_to(x, (*lengths, *x.shape[1:])) for name, x in rows.items()}, single


def allow_missing_counts(energy: BoundEnergy) -> BoundEnergy:
    """The same energy for inference on data, where a free column of a multinomial view is a missing value.

    Clamping some columns of a chain leaves the total as it is, but a missing value leaves the total unknown.
    """
    views = {
        name: PartlyObservedMultinomial(family.shape)
        for name, family in energy.visible.items()
        if isinstance(family, Multinomial)
    }
    return dataclasses.replace(energy, visible=energy.visible | views)


def fill_partial_counts(energy: BoundEnergy, state: State, free: Mapping[str, Array], names: Collection[str]) -> State:
    """Put the missing values of partly observed multinomial views at their conditional means, in one example.

    They come holding training means, which ignore the total that the observed columns of this row imply. Only the
    views in `names` are changed.
    """
    state = dict(state)
    for name, family in allow_missing_counts(energy).visible.items():
        if isinstance(family, PartlyObservedMultinomial) and name in names:
            field = -jax.grad(lambda x, name=name: energy({**state, name: x}))(state[name])
            mean = family.mean(family._condition_on(Natural(field), state[name], free[name]))
            state[name] = jnp.where(free[name] & ~free[name].all(), mean, state[name])
    return state


def cap_totals(energy: BoundEnergy, state: State, free: Mapping[str, Array]) -> State:
    """One example with each wholly missing multinomial view scaled down to a total of at most `MAX_MISSING_TOTAL`."""
    return state | {name: state[name] / ratio for name, ratio in _cap_ratios(energy, state, free).items()}


def restore_totals(
    energy: BoundEnergy, state: State, free: Mapping[str, Array], means: State, variances: State
) -> tuple[State, State]:
    """Scale moments that were inferred from `shortened(energy, state, free)` back to the totals of `state`."""
    means = dict(means)
    variances = dict(variances)
    for name, ratio in _cap_ratios(energy, state, free).items():
        if name in variances:
            # Counts of total t and probability p have the variance t p (1 - p) + t (t - 1) var(p).
            from_sampling = means[name] * (1 - means[name] / MAX_MISSING_TOTAL)
            from_p = (
                jnp.maximum(variances[name] - from_sampling, 0)
                * (ratio * MAX_MISSING_TOTAL - 1)
                / (MAX_MISSING_TOTAL - 1)
            )
            variances[name] = jnp.where(ratio > 1, ratio * (from_sampling + from_p), variances[name])
        means[name] = means[name] * ratio
    return means, variances


def _cap_ratios(energy: BoundEnergy, state: State, free: Mapping[str, Array]) -> State:
    """Multinomial view -> the factor by which it is scaled down, which is 1 unless it is wholly missing."""
    views = [name for name, family in energy.visible.items() if family.has_fixed_total]
    return {
        name: jnp.where(free[name].all(), jnp.maximum(state[name].sum() / MAX_MISSING_TOTAL, 1), 1) for name in views
    }


def match_totals(views: Mapping[str, Family], chains: State, data: State) -> State:
    """Scale persistent chains to the totals of a batch. They are matched by rank, so that each changes little.

    Chains that kept their first totals would hold too many or too few counts for good, and bias every gradient.

    Args:
        views: the visible blocks. Only the multinomial ones are changed.
        chains: block -> (..., chains, *shape). Any leading axes hold replicas, which have the same totals.
        data: block -> (rows, *shape).
    """
    scaled = {}
    for name, family in views.items():
        if isinstance(family, Multinomial):
            x = chains[name]
            totals = jnp.sort(family._sum(data[name]).ravel())
            n_chains = x.shape[-len(family.shape) - 1]
            ranks = jnp.argsort(jnp.argsort(family._sum(x).reshape(-1, n_chains)[0]))
            wanted = totals[((ranks + 0.5) * (len(totals) / n_chains)).astype(int)]
            scaled[name] = rescaled(family, x, jnp.expand_dims(wanted, family._axes))
    return chains | scaled


def rescaled(family: Multinomial, x: Array, total: Array) -> Array:
    """Counts with the proportions of `x` and this total. An empty row gets equal proportions."""
    own = family._sum(x)
    return jnp.where(own == 0, total / family.size, x * (total / jnp.where(own == 0, 1, own)))
