"""The totals of multinomial views. A model is conditional on them, as it is on its inputs.

How many tokens a multinomial view holds where no row of data says so: in its gaps, and in persistent chains.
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
from mvh.families.multinomial import Gapped


def counted(energy: Energy) -> dict[str, Multinomial]:
    """The multinomial views."""
    return {name: family for name, family in energy.visible.items() if isinstance(family, Multinomial)}


def conditions(
    energy: Energy, inputs: Mapping[str, ArrayLike] | None, totals: Mapping[str, ArrayLike] | None
) -> tuple[dict[str, np.ndarray], bool]:
    """All that Z depends on, as a batch in which a view's total is a column; and whether it came with no batch axis."""
    rows, single = input_rows(energy, inputs) if inputs is not None or inputs_of(energy) else ({}, True)
    views, asked = counted(energy), {} if totals is None else totals
    if not isinstance(asked, Mapping) or not asked.keys() <= views.keys():
        raise ValueError(f"`totals` must map some of the multinomial views {list(views)} to numbers; got {totals!r}.")
    for name, family in views.items():
        if (total := asked.get(name, family.total)) is None:
            raise ValueError(f"log Z depends on the total of {name!r}. Give it, as in totals={{{name!r}: 100}}.")
        x = np.asarray(total, jnp.result_type(float))
        if x.ndim > 1 or not x.size or not np.all(np.isfinite(x) & (x >= 0) & (x == x.round())):
            raise ValueError(f"totals[{name!r}] must be a whole number, 0 or more, or a vector of them; got {total!r}.")
        rows[name], single = x.reshape(-1, 1), single and not x.ndim
    if len(lengths := {len(x) for x in rows.values()} - {1} or {1}) > 1:
        raise ValueError(f"`totals` and `inputs` must agree on the number of rows; got {sorted(lengths)}.")
    return {name: np.broadcast_to(x, (*lengths, *x.shape[1:])) for name, x in rows.items()}, single


SHORT = 16
"""The most tokens with which a view that is wholly missing is inferred.

Imagined tokens vote for the hidden state that drew them. Thousands would outvote all that the other views have seen.
"""


def with_gaps(staged: BoundEnergy) -> BoundEnergy:
    """The same energy for inference on data. A clamp leaves the total as it is, but a gap leaves it unknown."""
    views = {name: Gapped(f.shape) for name, f in staged.visible.items() if isinstance(f, Multinomial)}
    return dataclasses.replace(staged, visible=staged.visible | views)


def refilled(staged: BoundEnergy, state: State, free: Mapping[str, Array], names: Collection[str]) -> State:
    """One example with the gaps in these blocks, which hold training means, brought to the depth of their row."""
    state = dict(state)
    for name, family in with_gaps(staged).visible.items():
        if isinstance(family, Gapped) and name in names:
            field = -jax.grad(lambda x, name=name: staged({**state, name: x}))(state[name])
            mean = family.mean(family._given(Natural(field), state[name], free[name]))
            state[name] = jnp.where(free[name] & ~free[name].all(), mean, state[name])
    return state


def shortened(staged: BoundEnergy, state: State, free: Mapping[str, Array]) -> State:
    """One example with each wholly missing view cut down to `SHORT` tokens."""
    return state | {name: state[name] / ratio for name, ratio in _ratios(staged, state, free).items()}


def lengthened(
    staged: BoundEnergy, state: State, free: Mapping[str, Array], means: State, variances: State
) -> tuple[State, State]:
    """Moments that were found from the `shortened` example, at the totals that it had before."""
    means, variances = dict(means), dict(variances)
    for name, ratio in _ratios(staged, state, free).items():
        if name in variances:  # Counts of total t have the variance t p (1 - p) + t (t - 1) var(p).
            chance = means[name] * (1 - means[name] / SHORT)
            of_shares = jnp.maximum(variances[name] - chance, 0) * (ratio * SHORT - 1) / (SHORT - 1)
            variances[name] = jnp.where(ratio > 1, ratio * (chance + of_shares), variances[name])
        means[name] = means[name] * ratio
    return means, variances


def _ratios(staged: BoundEnergy, state: State, free: Mapping[str, Array]) -> State:
    views = [name for name, family in staged.visible.items() if family._has_fixed_total]
    return {name: jnp.where(free[name].all(), jnp.maximum(state[name].sum() / SHORT, 1), 1) for name in views}


def following(views: Mapping[str, Family], chains: State, data: State) -> State:
    """Persistent chains, scaled to the totals of a batch. They are matched by rank, so that each changes little.

    Chains that kept their first totals would hold too many or too few tokens for good, and bias every gradient.
    """
    moved = {}
    for name, family in views.items():
        if isinstance(family, Multinomial):
            x, totals = chains[name], jnp.sort(family._sum(data[name]).ravel())
            count = x.shape[-len(family.shape) - 1]  # Any axes before this one hold copies.
            ranks = jnp.argsort(jnp.argsort(family._sum(x).reshape(-1, count)[0]))
            wanted = totals[((ranks + 0.5) * (len(totals) / count)).astype(int)]
            moved[name] = rescaled(family, x, jnp.expand_dims(wanted, family._axes))
    return chains | moved


def rescaled(family: Multinomial, x: Array, total: Array) -> Array:
    """Counts with the same shares and this total. An empty row gets equal shares."""
    own = family._sum(x)
    return jnp.where(own == 0, total / family.size, x * (total / jnp.where(own == 0, 1, own)))
