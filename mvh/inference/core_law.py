"""The joint law of the core's free units for one example: a mixture over the switch's states."""

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.families import Categorical
from mvh.inference.core import Core, Pattern
from mvh.inference.count_leaf import CountLeaf


class CoreLaw:
    """The core given its fixed units and every other block, whose values are read from `state`."""

    def __init__(self, core: Core, pattern: Pattern, state: State) -> None:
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
            name: CountLeaf(staged.blocks[name], core.leaves[name].field, state[name], pattern.free[name])
            for name in plan.leaves
            if staged.blocks[name]._conserved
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
