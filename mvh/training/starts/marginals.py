"""Start any energy's `Unary` and `Coupling` terms from the means and variances of the data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh._folds import Grouped, Grouping, grouping_of, take_rows
from mvh._streams import summary
from mvh.energies import terms
from mvh.energies.base import Energy, State, inputs_of
from mvh.families.base import Natural

MAX_ROWS = 20_000
"""Starts look at no more rows than this."""
_MAX_CELLS, _LEAST_ROWS = 2**25, 1000


class Marginals(NamedTuple):
    """Each view's column means and variances."""

    means: dict[str, np.ndarray]
    variances: dict[str, np.ndarray]


def sample_size(data: Mapping[str, Any], most: int = MAX_ROWS) -> int:
    """How many rows a sample has: at most `most`, and beyond 1,000 of them at most 128 MiB."""
    width = sum(math.prod(x.shape[1:]) for x in data.values())
    return min(len(next(iter(data.values()))), most, max(_MAX_CELLS // max(width, 1), _LEAST_ROWS))


def spaced_positions(grouping: Grouping, size: int) -> np.ndarray:
    """`size` rows from all over the table: evenly spaced in a series, and otherwise one at random from each stretch.

    An even stride could meet only one class of a table whose classes take turns.
    """
    if grouping.serial:
        return np.linspace(0, grouping.n_rows - 1, size).astype(int)
    edges = np.arange(size + 1) * grouping.n_rows // max(size, 1)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def spaced_rows(data: Mapping[str, Any], most: int = MAX_ROWS) -> Grouped:
    """`sample_size` rows of each view, at `spaced_positions`."""
    grouping, size = grouping_of(data), sample_size(data, most)
    return take_rows(data, slice(None) if size == grouping.n_rows else spaced_positions(grouping, size))


def marginals(data: Mapping[str, Any]) -> Marginals:
    """The moments of the observed entries. A column with none has mean 0; one that doesn't vary has variance 1."""
    means, variances = {}, {}
    for name, x in data.items():
        found = summary(x)
        means[name] = found.mean.astype(np.float32)
        variances[name] = np.where(found.std > 1e-6 * np.abs(found.mean), found.std**2, 1).astype(np.float32)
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

    blocks = {**inputs_of(energy), **energy.blocks}
    jax.eval_shape(run, {name: jax.ShapeDtypeStruct(f.shape, jnp.result_type(float)) for name, f in blocks.items()})
    return [(term, names) for term, names in calls if id(term) in own]
