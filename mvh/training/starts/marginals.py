"""Start any energy's `Unary` and `Coupling` terms from the means and variances of the data."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh.energies import terms
from mvh.energies.base import Energy, State
from mvh.families.base import Natural

MAX_ROWS = 20_000
"""Starts look at no more rows than this."""


class Marginals(NamedTuple):
    """Each view's column means and variances."""

    means: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]


def spaced_rows(data: Mapping[str, np.ndarray], most: int = MAX_ROWS) -> dict[str, np.ndarray]:
    """At most `most` rows of each view, evenly spaced."""
    n = len(next(iter(data.values())))
    rows = slice(None) if n <= most else np.linspace(0, n - 1, most).astype(int)
    return {name: np.asarray(x[rows], np.float32) for name, x in data.items()}


def marginals(data: Mapping[str, np.ndarray]) -> Marginals:
    """The moments of the observed entries. A column with none has mean 0; one that doesn't vary has variance 1."""
    means, variances = {}, {}
    for name, x in spaced_rows(data).items():
        seen = np.maximum(np.sum(~np.isnan(x), axis=0), 1)
        means[name] = (np.nansum(x, axis=0, dtype=float) / seen).astype(np.float32)
        variance = np.nansum((x - means[name]) ** 2, axis=0, dtype=float) / seen
        variances[name] = np.where(variance > 1e-12 * means[name] ** 2, variance, 1).astype(np.float32)
    return Marginals(means, variances)


def start_terms(energy: Energy, moments: Marginals, rows: int) -> None:
    """Give each view's `Unary` the view's moments, and centre each `Coupling`. Other parameters are left alone."""
    offsets: dict[str, jax.Array] = {name: jnp.asarray(mean) for name, mean in moments.means.items()}
    for name, family in energy.hidden.items():
        if family.n_values:
            offsets[name] = family.mean(Natural(jnp.zeros(family.shape)))
    started = set()
    for term, names in _wiring(energy):
        if isinstance(term, terms.Coupling):
            for offset, block in zip((term.first_offset, term.second_offset), names, strict=True):
                if block in offsets:
                    offset[...] = offsets[block]
        elif (block := names[0]) and block in energy.visible and block not in started:
            family, mean = energy.visible[block], offsets[block]
            if family.discrete:  # Half an imagined row keeps a value that was never seen possible.
                mean = (rows * mean + 0.5 * family.mean(Natural(jnp.zeros(family.shape)))) / (rows + 0.5)
            term._start(family.match(mean, jnp.asarray(moments.variances[block])))
            started.add(block)


def _wiring(energy: Energy) -> list[tuple[terms.Unary | terms.Coupling, list[str | None]]]:
    """Each call of a term, with the block that each argument is; None for any other value."""
    calls, own = [], {id(node) for _, node in nnx.iter_graph(energy)}

    def run(state: State) -> None:
        names = {id(x): name for name, x in state.items()}
        token = terms.listener.set(lambda term, *values: calls.append((term, [names.get(id(x)) for x in values])))
        try:
            energy.energy(state)
        finally:
            terms.listener.reset(token)

    jax.eval_shape(
        run, {name: jax.ShapeDtypeStruct(f.shape, jnp.result_type(float)) for name, f in energy.blocks.items()}
    )
    return [(term, names) for term, names in calls if id(term) in own]
