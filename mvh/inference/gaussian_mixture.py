"""A multinomial block that touches only the switch of an exact core, for one example.

The family's own methods would make an array of states by columns for each row. Here a row costs matrix products.

The exact part of an energy: its matrices, read off by autodiff, and their factorisation for a pattern of gaps.

With the other blocks fixed, the energy of dense Gaussian units h, diagonal ones v and the switch's state k is

    h'Ah / 2 + v'diag(d)v / 2 - h'Wv - (a + N_k)'h - b'v - e_k,

where only a, b and e depend on those other blocks. Summing out the missing v leaves h with the precision
A - W diag(missing / d) W', which is the same for every k.

The joint law of the core's free units for one example: a mixture over the switch's states.

Exact inference when a few yes/no or class units lie outside a Gaussian core: a sum over their joint states.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.families import Categorical
from mvh.families.base import Family, n_states, states
from mvh.families.multinomial import MAX_LOG_ODDS, Gapped
from mvh.inference.plan import InferencePlan, is_one_class, reacting_blocks


class MultinomialEmission:
    """The block at `x`, given its field in each state of the switch, `(states, *shape)`."""

    def __init__(self, family: Family, fields: Array, x: Array, free: Array) -> None:
        self.shape, fields, x, free = family.shape, fields.reshape(len(fields), -1), x.ravel(), free.ravel()
        peak = jax.lax.stop_gradient(fields.max(axis=1))
        self.odds = jnp.exp(fields - peak[:, None])
        log_free, log_seen = (jnp.log(jnp.maximum(self.odds @ m.astype(x.dtype), 1e-30)) for m in (free, ~free))
        seen, kept = jnp.where(free, 0, x), jnp.where(free, x, 0).sum()

        self.unknown_total = isinstance(family, Gapped) & free.any() & ~free.all()
        log_odds = jnp.where(self.unknown_total, log_free - log_seen, 0)
        # Beside gaps, the observed columns are a multinomial of their own, at the depth that they have.
        unseen = jnp.where(self.unknown_total, seen.sum() * jax.nn.softplus(log_odds), kept * (log_free + peak))
        self.logits = fields @ seen + unseen + family.log_base(seen.reshape(self.shape)).sum()
        """What the block adds to the log weight of each state."""

        implied = seen.sum() * jnp.exp(jnp.minimum(log_odds, MAX_LOG_ODDS))
        self.totals = jnp.where(self.unknown_total, implied, kept) * free.any()
        self.scales = self.totals * jnp.exp(-jnp.maximum(log_free, math.log(1e-9)))
        """Times the odds, each state's expected counts in the free columns."""

    def mean(self, weights: Array) -> Array:
        """Of the free columns, given the probability of each state."""
        return ((weights * self.scales) @ self.odds).reshape(self.shape)

    def variance(self, weights: Array) -> Array:
        """The same for their variance. It is taken about the likeliest state, or deep counts would cancel it."""
        best, squares = weights.argmax(), self.odds**2
        centre, others = self.scales[best] * self.odds[best], weights.at[best].set(0)
        first, second = (others * self.scales) @ self.odds, (others * self.scales**2) @ squares
        between = second - 2 * centre * first + centre**2 * others.sum() - (first - centre * others.sum()) ** 2
        fixed_total = (weights * self.scales**2 / jnp.maximum(self.totals, 1e-20)) @ squares
        within = self.mean(weights).ravel() - jnp.where(self.unknown_total, 0, fixed_total)
        return jnp.maximum(within + between, 0).reshape(self.shape)


LOG_2PI = math.log(2 * math.pi)

Masks = Mapping[str, Array]
"""Block -> a boolean for each unit."""


class DenseCoupling(NamedTuple):
    """A block's coupling to the dense units numbered `rows`: the energy has `-h[rows]' weight x`."""

    rows: np.ndarray
    weight: Array


class Factorisation(NamedTuple):
    """What follows from which units are free, whatever the values of the others."""

    free: Masks
    dense: Array
    """Which dense units are free."""
    slack: dict[str, Array]
    """Per diagonal block, 1 / d where free and 0 elsewhere."""
    root: Array
    """The covariance of the dense units is `root' root`."""
    log_volume: Array
    """The log of the integral of the quadratic term alone."""
    shifts: Array
    """(dense units, states): the switch's fields, whitened by `root`."""


class GaussianMixtureBlock:
    """The core of one staged energy. Make and use it inside one `jit`."""

    def __init__(self, staged: BoundEnergy, plan: InferencePlan) -> None:
        self.staged, self.plan, blocks = staged, plan, staged.blocks
        ends = np.cumsum([0, *(blocks[name].size for name in plan.dense)])
        self.size = int(ends[-1])
        self.places = {name: np.arange(ends[i], ends[i + 1]) for i, name in enumerate(plan.dense)}
        self.zero = zero = {name: jnp.zeros(family.shape) for name, family in blocks.items()}
        self.reacting = reacting_blocks(staged, plan)

        outer = [*plan.diagonal, *self.reacting, *([plan.switch] if plan.switch else [])]
        hessian = self._hessian([*plan.dense, *outer])
        self.precision = jnp.hstack([hessian[name][:-1] for name in plan.dense] or [jnp.zeros((0, 0))])
        self.links = {name: self._link(name, hessian[name]) for name in outer}
        self.diagonal = {name: hessian[name][-1] for name in plan.diagonal}

        self.listing: Array | None = None
        """The switch's states, flattened; None when they are the rows of the identity."""
        self.switch_fields = DenseCoupling(np.zeros(0, int), jnp.zeros((0, 1)))
        if switch := plan.switch:
            family = blocks[switch]
            # The barrier stops the compiler from working out every state ahead of time, which it does very slowly.
            numbers = jax.lax.optimization_barrier(jnp.arange(n_states(family) or 0))
            if is_one_class(family):
                self.states = jax.nn.one_hot(numbers, family.size).reshape(-1, *family.shape)
            else:
                self.states = states(family, numbers)
                self.listing = self.states.reshape(-1, family.size)
            rows, weight = self.links[switch]
            self.switch_fields = DenseCoupling(rows, self.per_state(weight))
            at = jax.vmap(lambda x: {n: staged.natural(n, {**zero, switch: x}) for n in plan.leaves})
            self.leaves = at(self.states)

    def per_state(self, linear: Array) -> Array:
        """Evaluate linear functions of the switch, (..., its size), at each of its states."""
        return linear if self.listing is None else linear @ self.listing.T

    def pattern(self, free: Masks) -> Factorisation:
        """Factorise for one example's free units. An improper energy gives NaN."""
        slack = {name: free[name].ravel() / d for name, d in self.diagonal.items()}
        precision = self.precision
        for name, s in slack.items():
            rows, weight = self.links[name]
            precision -= self.spread(rows, self.spread(rows, weight * s @ weight.T).T)
        dense = self.join(free).astype(bool)
        lower = jnp.linalg.cholesky(jnp.where(dense & dense[:, None], precision, jnp.eye(self.size)))
        root = solve_triangular(lower, jnp.eye(self.size), lower=True) * dense
        log_volume = 0.5 * LOG_2PI * dense.sum() - jnp.log(jnp.diag(lower)).sum()
        for name, d in self.diagonal.items():
            log_volume += 0.5 * jnp.where(free[name].ravel(), LOG_2PI - jnp.log(d), 0).sum()
        rows, weight = self.switch_fields
        return Factorisation(free, dense, slack, root, log_volume, self.gather(rows, root.T).T @ weight)

    def join(self, values: Mapping[str, Array]) -> Array:
        """The dense blocks as one vector."""
        return jnp.concatenate([values[name].ravel() for name in self.plan.dense] or [jnp.zeros(0)])

    def split(self, vector: Array) -> State:
        """The inverse of `join`."""
        return {name: self.gather(rows, vector).reshape(self.zero[name].shape) for name, rows in self.places.items()}

    def gather(self, rows: np.ndarray, x: Array) -> Array:
        """`x[rows]` for increasing rows, by slices, which are faster than a gather and so is their gradient."""
        return jnp.concatenate([x[run[0] : run[-1] + 1] for run in _runs(rows)] or [x[:0]])

    def spread(self, rows: np.ndarray, x: Array) -> Array:
        """The transpose of `gather`: put `x` at `rows` among the dense units, with zeros elsewhere."""
        pieces, filled, used = [], 0, 0
        for run in _runs(rows):
            pieces += [jnp.zeros((run[0] - filled, *x.shape[1:])), x[used : used + len(run)]]
            filled, used = run[-1] + 1, used + len(run)
        return jnp.concatenate([*pieces, jnp.zeros((self.size - filled, *x.shape[1:]))])

    def _hessian(self, columns: list[str]) -> dict[str, Array]:
        """The Hessian's columns for these blocks: a row for each dense unit, and last the sum of the diagonal units'.

        The diagonal units don't interact, so in their own columns that sum is their precision. One pass for all of it
        compiles several times faster than one for each block.
        """

        def slopes(x: Array) -> State:
            point = {**self.zero, **self.split(x[:-1]), **{n: self.zero[n] + x[-1] for n in self.plan.diagonal}}
            found = jax.grad(lambda part: self.staged({**point, **part}))({name: point[name] for name in columns})
            return {name: slope.ravel() for name, slope in found.items()}

        return {name: x.T for name, x in jax.jacfwd(slopes)(jnp.zeros(self.size + 1)).items()}

    def _link(self, name: str, hessian: Array) -> DenseCoupling:
        near = [other for other in self.plan.dense if other in self.staged.structure.neighbours[name]]
        rows = np.concatenate([self.places[other] for other in near] or [np.zeros(0, int)])
        return DenseCoupling(rows, -self.gather(rows, hessian))


def _runs(rows: np.ndarray) -> list[np.ndarray]:
    return [run for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(run)]


class GaussianMixturePosterior:
    """The core given its fixed units and every other block, whose values are read from `state`."""

    def __init__(self, core: GaussianMixtureBlock, pattern: Factorisation, state: State) -> None:
        self.core, self.pattern, self.state = core, pattern, state
        plan, staged = core.plan, core.staged
        given = {name: state[name] for name in plan.rest}
        energy, slopes = jax.value_and_grad(lambda s: staged({**s, **given}))({n: core.zero[n] for n in plan.core})

        fixed = jnp.where(pattern.dense, 0, core.join(state))
        field = -core.join(slopes)
        pull = core.precision @ fixed
        self.log_weight = pattern.log_volume - energy + (field - 0.5 * pull) @ fixed
        self.fixed, self.alone = fixed, {}
        field -= pull
        for name, d in core.diagonal.items():
            b, (rows, weight) = -slopes[name].ravel(), core.links[name]
            # Where the units would be with the free dense units at zero.
            own = b + core.gather(rows, fixed) @ weight
            self.alone[name] = x = jnp.where(pattern.free[name].ravel(), own / d, state[name].ravel())
            self.log_weight += (own - 0.5 * d * x) @ x
            field += core.spread(rows, weight @ x)
        self.whitened = pattern.root @ field
        self.log_weight += 0.5 * self.whitened @ self.whitened

        self.counts = {
            name: MultinomialEmission(staged.blocks[name], core.leaves[name].field, state[name], pattern.free[name])
            for name in plan.leaves
            if staged.blocks[name]._has_fixed_total
        }
        self.logits = jnp.zeros(1)
        if plan.switch:
            self.logits = self._switch_logits(plan.switch, -slopes[plan.switch].ravel())
        self.weights = jax.nn.softmax(self.logits)

    def log_evidence(self) -> Array:
        """The log of `exp(-energy)` summed over the core's free units, with the core's base measures."""
        return self.log_weight + jax.nn.logsumexp(self.logits)

    def means(self) -> State:
        """The expected value of each core block. Fixed units keep their values."""
        core, out = self.core, self._gaussian(self.whitened + self.pattern.shifts @ self.weights)
        if switch := core.plan.switch:
            mean = self.weights if core.listing is None else self.weights @ core.listing
            out[switch] = mean.reshape(core.zero[switch].shape)
        for name in core.plan.leaves:
            if name in self.counts:
                mean = self.counts[name].mean(self.weights)
            else:
                mean = jnp.tensordot(self.weights, core.staged.blocks[name].mean(core.leaves[name]), 1)
            out[name] = self._where_free(name, mean, self.state[name])
        return out

    def variances(self, names: tuple[str, ...]) -> State:
        """The variance of each element of those of these blocks that are in the core."""
        core, root, out = self.core, self.pattern.root, {}
        for name in names:
            if name in self.counts:
                out[name] = self._where_free(name, self.counts[name].variance(self.weights), 0)
            elif name in core.plan.leaves:
                family, natural = core.staged.blocks[name], core.leaves[name]
                variance = jnp.tensordot(self.weights, family.variance(natural), 1) + self._spread(family.mean(natural))
                out[name] = self._where_free(name, variance, 0)
            elif name == core.plan.switch:
                spread = self.weights * (1 - self.weights) if core.listing is None else self._spread(core.listing)
                out[name] = spread.reshape(core.zero[name].shape)
            elif name in core.plan.core:
                if name in core.diagonal:
                    (rows, weight), own = core.links[name], self.pattern.slack[name]
                    response = core.gather(rows, root.T).T @ weight * own
                else:
                    response, own = core.gather(core.places[name], root.T).T, jnp.zeros(())
                variance = own + jnp.sum(response**2, axis=0)
                if core.plan.switch:
                    rows, fields = core.switch_fields
                    variance += self._spread(fields.T @ (core.gather(rows, root.T) @ response))
                out[name] = variance.reshape(core.zero[name].shape)
        return out

    def sample(self, key: Array) -> State:
        """One exact draw of every core block."""
        core = self.core
        keys = iter(jax.random.split(key, 2 + len(core.plan.core)))
        k = jax.random.categorical(next(keys), self.logits)
        out = self._gaussian(self.whitened + self.pattern.shifts[:, k] + jax.random.normal(next(keys), (core.size,)))
        for name, slack in self.pattern.slack.items():
            out[name] += (jnp.sqrt(slack) * jax.random.normal(next(keys), slack.shape)).reshape(out[name].shape)
        if core.plan.switch:
            shape = core.zero[core.plan.switch].shape
            out[core.plan.switch] = (
                jax.nn.one_hot(k, len(self.logits)) if core.listing is None else core.listing[k]
            ).reshape(shape)
        for name in core.plan.leaves:
            leaf, natural = core.staged.blocks[name], jax.tree.map(lambda x: x[k], core.leaves[name])
            draw = leaf.sample(next(keys), leaf._given(natural, self.state[name], self.pattern.free[name]))
            out[name] = self._where_free(name, draw, self.state[name])
        failed = jnp.isnan(self.weights).any()  # `categorical` would hide a NaN
        return {name: jnp.where(failed, jnp.nan, x) for name, x in out.items()}

    def without_echo(self, name: str, field: Array) -> Array:
        """Correct a reacting block's field, found at the core's means, for each unit's effect on those means.

        With the Gaussian units summed out, the block's units are coupled by J = W' Cov W. Plain mean field lets a
        unit hear its own mean through J, which makes it overconfident. Here its own term is exact, as x^2 is linear.
        """
        core, family, mean = self.core, self.core.staged.blocks[name], self.state[name]
        rows, weight = core.links[name]
        response = (core.gather(rows, self.pattern.root.T).T @ weight).reshape(core.size, *family.shape)
        own = jnp.sum(response**2, axis=0)
        if isinstance(family, Categorical):
            heard = jnp.einsum("h...c,h...->...c", response, jnp.einsum("h...c,...c->h...", response, mean))
            return field + 0.5 * own - heard
        assert family._midpoint is not None
        return field + own * (family._midpoint - mean)

    def _switch_logits(self, switch: str, field: Array) -> Array:
        core, pattern, family = self.core, self.pattern, self.core.staged.blocks[switch]
        rows, fields = core.switch_fields
        logits = core.per_state(field) + family.log_base(core.states).reshape(fields.shape[1], -1).sum(axis=1)
        logits += core.gather(rows, self.fixed + self.whitened @ pattern.root) @ fields
        logits += 0.5 * jnp.sum(pattern.shifts**2, axis=0)
        for name in core.plan.leaves:
            if name in self.counts:
                logits += self.counts[name].logits
                continue
            leaf, natural, free = core.staged.blocks[name], core.leaves[name], pattern.free[name]
            x = self._where_free(name, 0, self.state[name])
            logits += jnp.tensordot(natural.field, x, x.ndim) + jnp.where(free, 0, leaf.log_base(x)).sum()
            if natural.precision is not None:
                logits -= 0.5 * jnp.tensordot(natural.precision, x**2, x.ndim)
            logits += jnp.tensordot(leaf.log_partition(natural), free.astype(x.dtype), free.ndim)
        held = self._where_free(switch, 0, self.state[switch]).ravel()
        if core.listing is None:
            return jnp.where(pattern.free[switch].any() | (held > 0), logits, -jnp.inf)
        fixed = self._where_free(switch, 0.0, 1.0).ravel()
        distance = core.listing**2 @ fixed - 2 * core.listing @ held + held @ held
        return jnp.where(distance < 0.5, logits, -jnp.inf)

    def _gaussian(self, whitened: Array) -> State:
        """The dense blocks at this whitened point, and the diagonal ones at their means given it."""
        core, moved = self.core, whitened @ self.pattern.root
        out = core.split(self.fixed + moved)
        for name, slack in self.pattern.slack.items():
            rows, weight = core.links[name]
            out[name] = (self.alone[name] + slack * (core.gather(rows, moved) @ weight)).reshape(core.zero[name].shape)
        return out

    def _spread(self, values: Array) -> Array:
        """The variance, over the switch's states, of `values[state]`."""
        values = values - values.mean(axis=0)
        return jnp.maximum(jnp.tensordot(self.weights, values**2, 1) - jnp.tensordot(self.weights, values, 1) ** 2, 0)

    def _where_free(self, name: str, free: Array | float, fixed: Array | float) -> Array:
        return jnp.where(self.core.staged.blocks[name].per_element(self.pattern.free[name]), free, fixed)


class Enumeration:
    """One example's posterior, as a mixture with a component for each joint state of some blocks.

    Args:
        blocks: the blocks whose states are enumerated.
        core_given: the core's distribution at a state of all the blocks.
        state: the example. Its free units are ignored.
        free: which units are missing.
    """

    def __init__(
        self,
        blocks: Mapping[str, Family],
        core_given: Callable[[State], GaussianMixturePosterior],
        state: State,
        free: Masks,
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

    def _component(self, number: Array) -> tuple[State, GaussianMixturePosterior, Array]:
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
