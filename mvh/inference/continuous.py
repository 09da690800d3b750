"""Markov moves for one chain of a continuous block whose conditional has no closed form.

There are two. The *ladder* tries a fixed range of step sizes, so that some suit any scale, and needs no tuning.
Hamiltonian Monte Carlo is far cheaper, once it has learned a step size and a scale for each unit. A chain that has
sweeps to adapt in begins with the whole ladder, and then takes one random rung of it before each Hamiltonian move. That
rung frees a chain from a region that its tuning doesn't suit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from mvh.families.base import Family

_Tree = TypeVar("_Tree")

MIN_BURN_IN = 40
"""The fewest sweeps in which a chain can be tuned. With fewer, it keeps to the ladder."""

_RUNGS = 10
_SMALLEST_STEP = 1e-4
_LARGEST_STEP = 1e4
_LADDER_SWEEPS = 15
"""An adapting chain uses the whole ladder for this many sweeps, to reach the bulk of the distribution."""
_IGNORED_SWEEPS = 5
"""The first sweeps say more about where a chain began than about the scales of its units."""
_LEAPFROG_STEPS = 4
_TARGET_ACCEPTANCE = 0.75


class Tuning(NamedTuple):
    """What one chain has learned. The last three fields are moving averages, in the block's shape."""

    burn_in: Array
    """The number of sweeps in which to adapt. Afterwards the kernel is fixed, and so exact."""
    sweeps: Array
    """The number of sweeps that have adapted so far."""
    log_step: Array
    """The log of the leapfrog step, in units of `scales`."""
    mean: Array
    deviation: Array
    """The absolute distance from `mean`."""
    slope: Array
    """The absolute gradient of the energy."""

    @classmethod
    def initial(cls, x: Array, burn_in: Array | float) -> "Tuning":
        """The tuning of a chain that starts at `x`."""
        ones = jnp.ones_like(x)
        return cls(jnp.asarray(burn_in, x.dtype), jnp.zeros((), int), jnp.full((), -1, x.dtype), x, ones, ones)

    @property
    def scales(self) -> Array:
        """Each unit's standard deviation given all the others, if it is Gaussian.

        The gradients give that. The draws would give the marginal one, which is too wide if other blocks shift this
        one, and so they serve only as a bound, where the energy is flat.
        """
        return jnp.maximum(jnp.minimum(math.sqrt(2 / math.pi) / self.slope, 4 * self.deviation), 1e-3 * _SMALLEST_STEP)

    def updated(self, point: "_Point", acceptance: Array) -> "Tuning":
        """The tuning after one more sweep. The changes diminish, and they stop at the end of the burn-in."""
        age = jnp.maximum(self.sweeps - _IGNORED_SWEEPS, 0)
        weight = 3 / (age + 3)
        gain = jnp.where(self.sweeps < _IGNORED_SWEEPS, 0, 1.5 * (age + 3) ** -0.6)
        adapted = Tuning(
            self.burn_in,
            self.sweeps + 1,
            jnp.clip(self.log_step + gain * (acceptance - _TARGET_ACCEPTANCE), -12, 1),
            self.mean + weight * (point.x - self.mean),
            (1 - weight) * self.deviation + weight * jnp.abs(point.x - self.mean),
            (1 - weight) * self.slope + weight * jnp.minimum(jnp.abs(point.gradient), 1e12),
        )
        return _select(self.sweeps < self.burn_in, adapted, self)


class _Point(NamedTuple):
    """A value of the block, with the potential and its gradient there."""

    x: Array
    value: Array
    gradient: Array


def continuous_step(
    key: Array, family: Family, energy: Callable[[Array], Array], x: Array, free: Array, tuning: Tuning | None
) -> tuple[Array, Tuning | None]:
    """The next value of one chain's block, and its next tuning.

    Args:
        key: A random key.
        family: The block's family. The target is exp(-energy) times its base measure.
        energy: The energy as a function of this block.
        x: The current value, of shape `family.shape`.
        free: Which units may change, in the same shape.
        tuning: The chain's tuning, or None to use the ladder alone.
    """
    target = _Target(family, energy, x, free)
    point = target.at(jnp.where(free, jnp.abs(x), x) if target.reflects else x)
    if tuning is None:
        point = target.ladder(key, point, 0, _RUNGS)
    else:
        normals = jax.random.normal(jax.random.fold_in(key, 2 * _RUNGS), (3 + x.size,), x.dtype)
        rung = jnp.minimum(_RUNGS * norm.cdf(normals[0]), _RUNGS - 1).astype(int)
        is_tuned = tuning.burn_in >= MIN_BURN_IN
        one_rung = is_tuned & (tuning.sweeps >= _LADDER_SWEEPS)
        point = target.ladder(key, point, jnp.where(one_rung, rung, 0), jnp.where(one_rung, 1, _RUNGS))
        steps = jnp.exp(tuning.log_step) * tuning.scales
        point, acceptance = target.hamiltonian(normals[1:], point, steps, jnp.where(is_tuned, _LEAPFROG_STEPS, 0))
        tuning = tuning.updated(point, acceptance)
    return jnp.where(point.value > -jnp.inf, point.x, jnp.nan), tuning


class _Target:
    """One chain's conditional distribution, and the Metropolis moves on it. On [0, inf), they reflect at zero."""

    def __init__(self, family: Family, energy: Callable[[Array], Array], x: Array, free: Array) -> None:
        self.free = free
        self.reflects = family.bounds[0] == 0

        def potential(x: Array) -> Array:
            log_base = jnp.where(family._out_of_bounds(x), -jnp.inf, family.log_base(x))
            return energy(x) - jnp.where(free, log_base, 0).sum()

        self._evaluate = _value_and_gradient(potential, x)

    def at(self, x: Array) -> _Point:
        """Evaluate the potential and its gradient once."""
        value, gradient = self._evaluate(x)
        return _Point(x, value, jnp.nan_to_num(gradient))

    def ladder(self, key: Array, point: _Point, first: Array | int, rungs: Array | int) -> _Point:
        """Two proposals on each of some rungs, which go from the largest step size to the smallest, with jitter.

        The first is a Langevin proposal. The second is a random walk on a random subset of the units, which lets wide
        units move beside narrow ones, and keeps the chain mixing where the gradient misleads.
        """
        free = self.free

        def proposal_mean(x: Array, gradient: Array, step: Array) -> Array:
            # Clipping the drift keeps a chain from sticking where the energy is steep.
            return x - step * jnp.clip(0.5 * step * gradient, -2, 2)

        def log_proposal(to: Array, mean: Array, step: Array) -> Array:
            direct = norm.logpdf((to - mean) / step)
            return jnp.logaddexp(direct, norm.logpdf((to + mean) / step)) if self.reflects else direct

        def propose(i: Array, old: _Point) -> _Point:
            # All the random numbers come from one call, which compiles faster than several.
            normals = jax.random.normal(jax.random.fold_in(key, i), (3 + 2 * old.x.size,), old.x.dtype)
            jitter, sparsity, uniform = norm.cdf(normals[:3])
            noise, subset_noise = normals[3:].reshape(2, *old.x.shape)

            is_walk = i % 2 == 1
            position = (first + i // 2 + jitter) / _RUNGS
            step = _LARGEST_STEP * jnp.exp(position * math.log(_SMALLEST_STEP / _LARGEST_STEP))
            moves = free & (~is_walk | (norm.cdf(subset_noise) < jnp.maximum(free.sum(), 2) ** -sparsity))

            forward = proposal_mean(old.x, jnp.where(is_walk, 0, old.gradient), step)
            moved = forward + step * noise
            new = self.at(jnp.where(moves, jnp.abs(moved) if self.reflects else moved, old.x).astype(old.x.dtype))
            backward = proposal_mean(new.x, jnp.where(is_walk, 0, new.gradient), step)

            correction = log_proposal(old.x, backward, step) - log_proposal(new.x, forward, step)
            log_ratio = old.value - new.value + jnp.sum(correction, where=moves)
            return _select(jnp.isfinite(new.value) & (jnp.log(uniform) < log_ratio), new, old)

        return jax.lax.fori_loop(0, 2 * rungs, propose, point)

    def hamiltonian(self, normals: Array, old: _Point, steps: Array, length: Array) -> tuple[_Point, Array]:
        """One trajectory of `length` leapfrog steps, whose size for each unit is `steps` times a common jitter.

        Its randomness is `normals`, of which there are two more than the block has units.

        Returns:
            The next point, and the probability with which the end of the trajectory was accepted.
        """
        jitter, uniform = norm.cdf(normals[:2])
        initial_momentum = normals[2:].reshape(old.x.shape)
        steps = jnp.where(self.free, (0.5 + jitter) * steps, 0)

        def leapfrog(_: Array, carry: tuple[_Point, Array]) -> tuple[_Point, Array]:
            point, momentum = carry
            momentum -= 0.5 * steps * point.gradient
            x = point.x + steps * momentum
            if self.reflects:
                bounces = self.free & (x < 0)
                x = jnp.where(bounces, -x, x)
                momentum = jnp.where(bounces, -momentum, momentum)
            point = self.at(x)
            return point, momentum - 0.5 * steps * point.gradient

        new, momentum = jax.lax.fori_loop(0, length, leapfrog, (old, initial_momentum))
        log_ratio = old.value - new.value + 0.5 * jnp.sum(initial_momentum**2 - momentum**2)
        is_valid = jnp.isfinite(new.value) & jnp.isfinite(new.x).all() & ~jnp.isnan(log_ratio)
        acceptance = jnp.where(is_valid, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
        return _select(uniform < acceptance, new, old), acceptance


def _select(condition: Array, new: _Tree, old: _Tree) -> _Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), new, old)


def _value_and_gradient(energy: Callable[[Array], Array], x: Array) -> Callable[[Array], tuple[Array, Array]]:
    """`jax.value_and_grad`, or a zero gradient (so a random walk) if JAX has none, as for a `while_loop`."""
    try:
        jax.eval_shape(jax.grad(energy), x)
    except (ValueError, NotImplementedError):
        return lambda x: (energy(x), jnp.zeros_like(x))
    return jax.value_and_grad(energy)
