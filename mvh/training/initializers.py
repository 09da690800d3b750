"""An energy's parameters before training, from the data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh._encoded import Data, Encoded, Marginals
from mvh.energies import terms
from mvh.energies.base import Energy, State, inputs_of
from mvh.families.base import Natural
from mvh.inference.posterior import draws

Initialize = Callable[[Energy, Data], None]

_FOLDS = 4
_SWEEPS = 20


@dataclasses.dataclass(frozen=True)
class InfersGaps:
    """A start that is given the data with its gaps as NaN."""

    initialize: Initialize

    def __call__(self, energy: Energy, data: Data) -> None:
        self.initialize(energy, data)

    def __get__(self, energy: Energy | None, _: type | None = None) -> Any:
        """As a decorator, it leaves `initialize` a method."""
        return self if energy is None else functools.partial(self, energy)


class Starter:
    """Makes started copies of an energy, from all rows or some. Unless it `InfersGaps`, a hook gets complete rows."""

    def __init__(self, blank: Energy, data: Data, initialize: Initialize | None, seed: int) -> None:
        self.blank, self.initialize, self.moments = blank, initialize, Encoded(data).marginals()
        self.n = len(next(iter(data.values())))
        self.numbers = Encoded(data).sample_positions(Encoded(data).sample_size())
        self.sample: Data = Encoded(data).take(self.numbers) if initialize else {}
        if initialize and not isinstance(initialize, InfersGaps):
            self._fill(seed)

    def __call__(self, held: np.ndarray | None) -> Energy:
        """A start from all rows but those that are held out."""
        chosen = ~np.isin(self.numbers, [] if held is None else held)
        energy = nnx.clone(self.blank)
        start_terms(energy, self.moments, self.n)
        with jax.default_matmul_precision("highest"):  # A start or a constraint may factorise.
            if self.initialize:
                self.initialize(energy, Encoded(self.sample).take(chosen))
            energy.constrain()
        return energy

    def _fill(self, seed: int) -> None:
        """Give gaps their column's mean, then draw them from starts that did not see their rows."""
        gappy, means = self.sample, self.moments.means
        self.sample = gappy | {name: np.where(np.isnan(x), means[name], x) for name, x in gappy.items()}
        incomplete = np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in gappy.values()], axis=0)
        share = max(np.isnan(x).mean() for x in gappy.values())
        for turn in range(0 if share < 0.02 or self.n < 4 * _FOLDS else _FOLDS if share < 0.2 else 2 * _FOLDS):
            fold = Encoded(gappy).grouping.fold_numbers(_FOLDS) == turn % _FOLDS
            if (rows := fold & incomplete).any():
                key, part = jax.random.fold_in(jax.random.key(seed), turn), {n: x[rows] for n, x in gappy.items()}
                for name, x in draws(key, self(self.numbers[fold]), part, means, sweeps=_SWEEPS)[1].items():
                    self.sample[name][rows] = np.where(np.isfinite(x), x, self.sample[name][rows])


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
