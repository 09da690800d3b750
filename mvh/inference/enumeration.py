"""Exact inference when a few yes/no or class units lie outside a Gaussian core: a sum over their joint states."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.families.base import Family
from mvh.families.enumeration import n_states, states
from mvh.inference.core import Masks
from mvh.inference.core_law import CoreLaw


class Enumeration:
    """One example's posterior, as a mixture with a component for each joint state of some blocks.

    Args:
        blocks: the blocks whose states are enumerated.
        core_given: the core's distribution at a state of all the blocks.
        state: the example. Its free units are ignored.
        free: which units are missing.
    """

    def __init__(
        self, blocks: Mapping[str, Family], core_given: Callable[[State], CoreLaw], state: State, free: Masks
    ) -> None:
        self.blocks, self.core_given, self.state, self.free = blocks, core_given, state, free
        self.counts = [n_states(family) or 0 for family in blocks.values()]
        self.numbers = jnp.arange(math.prod(self.counts))

    def moments(self, spread: tuple[str, ...]) -> tuple[State, State]:
        """The mean of every block, and the variances of those in `spread`."""

        @jax.checkpoint  # A gradient would otherwise keep every component's arrays.
        def add(carry: tuple[Array, State, State], number: Array) -> tuple[tuple[Array, State, State], None]:
            state, core, log_weight = self._component(number)
            total = jnp.logaddexp(carry[0], log_weight)
            share = jnp.exp(log_weight - total)
            return (total, *blend(*carry[1:], state | core.means(), core.variances(spread), share)), None

        zero = jax.tree.map(jnp.zeros_like, self.state)
        start = jnp.asarray(-jnp.inf), zero, {name: zero[name] for name in spread}
        return jax.lax.scan(add, start, self.numbers)[0][1:]

    def sample(self, key: Array) -> State:
        """One exact draw of every block."""
        component_key, core_key = jax.random.split(key)
        state, core, _ = self._component(jax.random.categorical(component_key, self._log_weights()))
        return state | core.sample(core_key)

    def log_evidence(self) -> Array:
        """The log of `exp(-energy)` summed over all the free units, with their base measures."""
        repeats = sum((~self.free[name]).sum() * math.log(f.n_values or 1) for name, f in self.blocks.items())
        return jax.nn.logsumexp(self._log_weights()) - repeats

    def _log_weights(self) -> Array:
        return jax.lax.map(lambda number: self._component(number)[2], self.numbers)

    def _component(self, number: Array) -> tuple[State, CoreLaw, Array]:
        """A joint state, the core's distribution given it, and its log weight.

        An observed unit keeps its value. So every state of the others comes up equally often, once for each value
        that it might have had.
        """
        digits = jnp.unravel_index(number, self.counts)
        state = self.state | {
            name: jnp.where(family.per_element(self.free[name]), states(family, digit[None])[0], self.state[name])
            for (name, family), digit in zip(self.blocks.items(), digits, strict=True)
        }
        core = self.core_given(state)
        log_base = sum(family.log_base(state[name]).sum() for name, family in self.blocks.items())
        return state, core, core.log_evidence() + log_base


def blend(mean: State, variance: State, now: State, spread: State, share: Array) -> tuple[State, State]:
    """The moments of a mixture once a new part makes up this `share`. A block not in `spread` has none in that part."""
    steps = {name: now[name] - x for name, x in mean.items()}
    variance = {n: (1 - share) * (x + share * steps[n] ** 2) + share * spread.get(n, 0) for n, x in variance.items()}
    return {name: x + share * steps[name] for name, x in mean.items()}, variance
