"""An energy under examination: its own values at any states, and chains of it."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.structure import structure
from mvh.inference.exact import cheapest_plan
from mvh.inference.partition import log_partition
from mvh.inference.sampling import gibbs, init_state

Rows = dict[str, Any]
"""Block -> (rows, *shape), as NumPy arrays."""
_WORK = 2**27
"""About how many multiplications one sweep of all the chains, or one pass over a grid, may take."""
_DRAW = 1000
"""What a random number counts as."""
_SWEEPS = 16


class Specimen:
    """One setting of an energy's parameters. Those made from it by `like` share its compiled code."""

    def __init__(self, energy: Energy, seed: int) -> None:
        self.energy, self.seed, self.structure = energy, seed, structure(energy)
        self.blocks, self.inputs = energy.blocks, inputs_of(energy)
        weights, size = sum(map(np.size, jax.tree.leaves(energy))), sum(f.size for f in self.blocks.values())
        sweep = max(weights, 1024) * sum(map(self._evaluations, self.blocks)) + _DRAW * size
        self.chains = _power_of_two(_WORK / sweep, 32, 8192)
        self.points = _power_of_two(_WORK / (weights + 16 * size), 2**12, 2**19)
        """How many states a grid may have."""
        self._chunk = self.points // 128
        # New functions, so that what was compiled before this check can't stand in for the energy as it is now.
        self._values, self._sweeps = jax.jit(functools.partial(values)), jax.jit(functools.partial(_sweeps))
        self.draws: Rows = jax.device_get(init_state(jax.random.key(seed), energy, max(self.chains, 256)))
        """Independent draws at field 0, of the inputs too."""

    def like(self, energy: Energy) -> "Specimen":
        """The same energy with other values in its arrays."""
        other = copy.copy(self)
        other.energy = energy
        vars(other).pop("typical", None)
        return other

    def shaken(self, scale: float, only: int | None = None) -> "Specimen":
        """With a fixed noise, times `scale`, added to every parameter or to one."""
        graph, params, *others = nnx.split(self.energy, nnx.Param, ...)
        leaves, tree = jax.tree.flatten(params)
        leaves = [
            x + scale * self.noise(i, x) if only in (None, i) else x for i, x in enumerate(map(np.asarray, leaves))
        ]
        return self.like(nnx.merge(graph, jax.tree.unflatten(tree, jax.device_put(leaves)), *others, copy=True))

    def noise(self, number: int, x: np.ndarray) -> np.ndarray:
        """A direction for one parameter. A matrix's is scaled so that it gives fields of about 1."""
        noise = np.random.default_rng([self.seed, number]).normal(size=x.shape) / (x.size**0.25 if x.ndim > 1 else 1)
        return np.asarray(noise * (x.dtype.kind == "f"), x.dtype)

    def energies(self, state: Rows) -> np.ndarray:
        """The energy of each row, from calls of its own method and nothing derived."""
        return self._evaluate(state)[:, 0]

    def log_mass(self, state: Rows) -> np.ndarray:
        """Each row's unnormalised log probability: minus its energy, plus the log base measures."""
        energies, bases = self._evaluate(state).T
        return bases - energies

    def sweep(self, state: Rows, steps: int, free: Mapping[str, np.ndarray] | None = None) -> Rows:
        """`chains` chains after some Gibbs sweeps of the `free` units: by default, all."""
        fixed = {n: np.zeros(f.unit_shape, bool) if free is None else ~free[n] for n, f in self.blocks.items()}
        return jax.device_get(self._sweeps(jax.random.key(self.seed + steps), self.energy, state, steps, fixed))

    @functools.cached_property
    def typical(self) -> Rows:
        """Where chains go from the draws."""
        return self.sweep(pick(self.draws, slice(self.chains)), _SWEEPS)

    def exact_log_partition(self, row: Rows) -> float | None:
        """mvh's log Z at this row's inputs and totals, if it is exact and quick."""
        plan = cheapest_plan(self.blocks, self.structure, self.structure.names, self.points)
        if plan is None or plan.work > _WORK:
            return None
        inputs = {name: row[name][0] for name in self.inputs} or None
        totals = {name: row[name].sum() for name, family in self.energy.visible.items() if family._conserved} or None
        try:
            return log_partition(jax.random.key(0), self.energy, method="exact", inputs=inputs, totals=totals).value
        except ValueError:
            return None

    def allowed(self, state: Rows, n: int) -> Rows:
        """`n` rows of a state whose energy is finite, repeated if there are fewer. There may be none."""
        finite = np.flatnonzero(np.isfinite(self.energies(state := pick(state, slice(256)))))
        return pick(state, np.resize(finite, n) if len(finite) else finite)

    def _evaluate(self, state: Rows) -> np.ndarray:
        n = len(next(iter(state.values())))
        chunks = np.minimum(np.arange(n + -n % self._chunk), n - 1).reshape(-1, self._chunk)
        return np.concatenate([self._values(self.energy, pick(state, rows)) for rows in chunks], dtype=float)[:n]

    def _evaluations(self, name: str) -> int:
        """About how many times a block's update evaluates the energy."""
        family, kind = self.blocks[name], self.structure.form[name].kind
        if kind == "generic":
            return math.prod(family.unit_shape) * (family.n_values or 4) if family.discrete else 100
        return family.size if kind == "gaussian" else 1


def pick(state: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> Rows:
    """Some rows of every block."""
    return {name: x[rows] for name, x in state.items()}


def values(energy: Energy, state: State) -> jax.Array:
    """(rows, 2): the energy, and the sum of the log base measures."""

    def one(s: State) -> jax.Array:
        bases = sum(family.log_base(s[name]).sum() for name, family in energy.blocks.items())
        return jnp.array([energy.energy(dict(s)), bases], float)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(state)


def _sweeps(key: jax.Array, energy: Energy, state: State, steps: int, fixed: State) -> State:
    return gibbs(key, energy, state, steps=steps, clamp=fixed)


def _power_of_two(n: float, least: int, most: int) -> int:
    return 2 ** int(math.log2(min(max(n, least), most)))
