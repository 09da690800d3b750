"""Exact inference in the core of an energy: the blocks that are a Gaussian mixture given all the others.

With the other blocks fixed, the energy of the dense Gaussian units h, the diagonal ones v and the state k of the
mixture indicator is

    h'Ah / 2 + v'diag(d)v / 2 - h'Wv - (a + N_k)'h - b'v - e_k,

where only a, b and e depend on those other blocks. Integrating out the missing v leaves h with the precision
A - W diag(missing / d) W', which is the same for every k. The work is in three stages, so that each can be shared:

1. `Coefficients` (A, d, W and N) are read off the energy by automatic differentiation, once for all examples.
2. A `Factorisation` is made once for each pattern of missing values.
3. A `GaussianMixturePosterior` is made for each example.

`untied.py` extends this to blocks whose precisions or couplings depend on k, and `Enumeration` to a few discrete units
outside the core. Everything here takes one example, with no batch axis. A unit is *free* if it is to be inferred, and
*fixed* if it keeps its value.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.class_tables import at_each_class
from mvh.energies.one_hot import is_one_class
from mvh.families import Categorical
from mvh.families.base import Family, Natural, extra_of, n_states, states
from mvh.families.multinomial import MAX_LOG_ODDS, PartlyObservedMultinomial
from mvh.inference.cholesky import inverse_cholesky
from mvh.inference.plan import InferencePlan, self_interacting_blocks

LOG_2PI = math.log(2 * math.pi)

Masks = Mapping[str, Array]
"""Block -> a boolean for each unit, in the shape `family.unit_shape`."""


class Coefficients(NamedTuple):
    """The arrays of the core that depend on the value of no block."""

    precision: Array
    """A, (dense units, dense units)."""
    diagonal: dict[str, Array]
    """Diagonal block -> d, (its size,)."""
    couplings: dict[str, Array]
    """Block -> W, (the dense units that it is coupled to, its size)."""
    shifts: Array
    """N, (the dense units that the indicator is coupled to, components). Without an indicator it is (0, 1)."""
    states: Array | None
    """The indicator's states, (components, *shape). None for a one-hot unit, whose states are the identity."""
    emissions: dict[str, Natural]
    """Emission block -> its natural parameters in each component, (components, *shape)."""
    log_base: Array
    """The indicator's log base measure, (components,)."""
    untied: Any = None
    """The arrays of the untied blocks, if there are any."""


class Factorisation(NamedTuple):
    """What follows from which units are free, whatever the values of the fixed ones."""

    free: Masks
    dense_free: Array
    """Which dense units are free, (dense units,)."""
    conditional_variances: dict[str, Array]
    """Diagonal block -> 1 / d where it is free, and 0 elsewhere."""
    covariance_factor: Array
    """R, (dense units, dense units). Within a component, the covariance of the dense units is R'R."""
    log_volume: Array
    """The log of the integral of the quadratic term alone over the free units."""
    whitened_shifts: Array
    """RN, (dense units, components)."""
    untied: Any = None
    """The factorisation of the untied blocks in each component, if there are any."""


class GaussianMixtureBlock:
    """The core of an energy. Like the `BoundEnergy`, it must be made and used inside one `jit`.

    Args:
        energy: the energy, with no inputs left to give.
        plan: which blocks are in the core.
        coefficients: those of an earlier block, to spare computing them. Its energy must have differed from this
            one only in the fields a, b and e.
    """

    def __init__(self, energy: BoundEnergy, plan: InferencePlan, coefficients: Coefficients | None = None) -> None:
        self.energy = energy
        self.plan = plan
        self.zero = {name: jnp.zeros(family.shape) for name, family in energy.blocks.items()}
        self.self_interacting = self_interacting_blocks(energy, plan)

        ends = np.cumsum([0, *(energy.blocks[name].size for name in plan.dense)])
        self.size = int(ends[-1])
        self.positions = {name: np.arange(ends[i], ends[i + 1]) for i, name in enumerate(plan.dense)}
        """Dense block -> the positions of its units among all the dense units."""
        self.diagonal = [name for name in plan.diagonal if name not in plan.untied]
        """The tied diagonal blocks."""
        coupled = [*self.diagonal, *self.self_interacting, *([plan.indicator] if plan.indicator else [])]
        self.neighbours = {name: self._dense_neighbours(name) for name in coupled}
        """Block -> the positions of the dense units that it is coupled to."""
        self.shifted = self.neighbours[plan.indicator] if plan.indicator else np.zeros(0, int)
        """The positions of the dense units that the indicator is coupled to."""
        self.coefficients = coefficients or self._read_coefficients()

    def factorise(self, free: Masks) -> Factorisation:
        """Factorise the precision of one example's free units. An improper energy gives NaN."""
        return self._factorise_tied(free)[0]

    def posterior(self, factorisation: Factorisation, state: State) -> "GaussianMixturePosterior":
        """The distribution of one example's free units, given the rest of `state`."""
        return GaussianMixturePosterior(self, factorisation, state)

    def _factorise_tied(self, free: Masks) -> tuple[Factorisation, Array]:
        """The factorisation, and the precision of all the dense units with the free diagonal ones integrated out."""
        diagonal = self.coefficients.diagonal
        variances = {name: free[name].ravel() / d for name, d in diagonal.items()}
        precision = self.coefficients.precision
        for name, variance in variances.items():
            rows, weight = self.coupling(name)
            precision -= self.scatter(rows, self.scatter(rows, weight * variance @ weight.T).T)

        dense_free = self.join(free).astype(bool)
        factor, log_volume = covariance_factor(precision, dense_free)
        for name, d in diagonal.items():
            log_volume += 0.5 * jnp.where(free[name].ravel(), LOG_2PI - jnp.log(d), 0).sum()
        shifts = gather(self.shifted, factor.T).T @ self.coefficients.shifts
        return Factorisation(free, dense_free, variances, factor, log_volume, shifts), precision

    def coupling(self, name: str) -> tuple[np.ndarray, Array]:
        """The `rows` and `weight` of a block x whose term in the energy is `-h[rows]' weight x`."""
        return self.neighbours[name], self.coefficients.couplings[name]

    def flat_states(self) -> Array | None:
        """The indicator's states, (components, its size). None stands for the identity, which is never multiplied."""
        values = self.coefficients.states
        return None if values is None else values.reshape(len(values), -1)

    def join(self, values: Mapping[str, Array]) -> Array:
        """The dense blocks as one vector."""
        return jnp.concatenate([values[name].ravel() for name in self.plan.dense] or [jnp.zeros(0)])

    def split(self, vector: Array) -> State:
        """The inverse of `join`."""
        return {name: gather(rows, vector).reshape(self.zero[name].shape) for name, rows in self.positions.items()}

    def scatter(self, rows: np.ndarray, x: Array) -> Array:
        """Put `x` at these increasing positions among the dense units, with zeros elsewhere."""
        pieces = []
        filled = 0
        used = 0
        for run in _consecutive_runs(rows):
            pieces += [jnp.zeros((run[0] - filled, *x.shape[1:])), x[used : used + len(run)]]
            filled = run[-1] + 1
            used += len(run)
        return jnp.concatenate([*pieces, jnp.zeros((self.size - filled, *x.shape[1:]))])

    def _dense_neighbours(self, name: str) -> np.ndarray:
        neighbours = self.energy.structure.neighbours[name]
        found = [rows for other, rows in self.positions.items() if other in neighbours]
        return np.concatenate(found or [np.zeros(0, int)])

    def _read_coefficients(self) -> Coefficients:
        indicator = self.plan.indicator
        precision, diagonal, couplings = self._read_curvature(self.energy, self.zero, list(self.neighbours))
        if not indicator:
            return Coefficients(precision, diagonal, couplings, jnp.zeros((0, 1)), None, {}, jnp.zeros(1))
        values, emissions, log_base = self._read_components(indicator)
        shifts = _at_each_state(couplings[indicator], None if values is None else values.reshape(len(values), -1))
        return Coefficients(precision, diagonal, couplings, shifts, values, emissions, log_base)

    def _read_curvature(self, energy: BoundEnergy, origin: State, coupled: list[str]) -> tuple[Array, State, State]:
        """A, d, and W for the blocks in `coupled`, from the Hessian at `origin`."""
        hessian = self._hessian(energy, origin, [*self.plan.dense, *coupled])
        precision = jnp.hstack([hessian[name][:-1] for name in self.plan.dense] or [jnp.zeros((0, 0))])
        couplings = {name: -gather(self.neighbours[name], hessian[name]) for name in coupled}
        return precision, {name: hessian[name][-1] for name in self.diagonal}, couplings

    def _read_components(self, indicator: str) -> tuple[Array | None, dict[str, Natural], Array]:
        """The `states`, `emissions` and `log_base` of the coefficients."""
        family = self.energy.blocks[indicator]
        energy = self.energy.at_classes([indicator])

        def component(value: Array) -> tuple[dict[str, Natural], Array]:
            return energy.naturals(self.plan.emissions, {**self.zero, indicator: value}), family.log_base(value).sum()

        if is_one_class(family):
            naturals, log_base = at_each_class(component, family.shape)
            return None, naturals, log_base
        # The barrier stops the compiler from working out every state ahead of time, which it does very slowly.
        values = states(family, jax.lax.optimization_barrier(jnp.arange(n_states(family) or 0)))
        return values, *jax.vmap(component)(values)

    def _hessian(self, energy: BoundEnergy, origin: State, columns: list[str]) -> dict[str, Array]:
        """Block -> its columns of the Hessian, (dense units + 1, its size).

        The last row is the sum of the rows of all the diagonal units. Those units don't interact, so in their own
        columns that sum is their precision. One pass for everything compiles several times faster than one for each
        block.
        """

        def gradient(x: Array) -> State:
            diagonal = {name: self.zero[name] + x[-1] for name in self.diagonal}
            point = {**origin, **self.split(x[:-1]), **diagonal}
            found = jax.grad(lambda part: energy({**point, **part}))({name: point[name] for name in columns})
            return {name: slope.ravel() for name, slope in found.items()}

        return {name: x.T for name, x in jax.jacfwd(gradient)(jnp.zeros(self.size + 1)).items()}


class GaussianMixturePosterior:
    """The joint distribution of the core's free units, for one example.

    Args:
        core: the core.
        factorisation: that of the example's free units.
        state: the values of the core's fixed units, and of every block outside the core.
    """

    def __init__(self, core: GaussianMixtureBlock, factorisation: Factorisation, state: State) -> None:
        self.core = core
        self.factorisation = factorisation
        self.state = state
        plan = core.plan
        blocks = core.energy.blocks
        coefficients = core.coefficients

        # The energy and its gradient with the core at zero give the constant and the linear terms.
        given = {name: state[name] for name in plan.rest}
        origin = {name: core.zero[name] for name in plan.core}
        constant, slopes = jax.value_and_grad(lambda point: core.energy({**point, **given}))(origin)

        # Condition on the fixed dense units. `information` becomes the information vector of the free ones.
        self.fixed = jnp.where(factorisation.dense_free, 0, core.join(state))
        information = -core.join(slopes)
        from_fixed = coefficients.precision @ self.fixed
        self.log_weight = factorisation.log_volume - constant + (information - 0.5 * from_fixed) @ self.fixed
        information -= from_fixed

        # Integrate out the free diagonal units, and condition on the fixed ones.
        self.baseline: State = {}
        """Diagonal block -> its mean with the free dense units at zero."""
        for name, d in coefficients.diagonal.items():
            rows, weight = core.coupling(name)
            field = -slopes[name].ravel() + gather(rows, self.fixed) @ weight
            x = jnp.where(factorisation.free[name].ravel(), field / d, state[name].ravel())
            self.baseline[name] = x
            self.log_weight += (field - 0.5 * d * x) @ x
            information += core.scatter(rows, weight @ x)

        self.information = information
        self.whitened = factorisation.covariance_factor @ information
        self.log_weight += 0.5 * self.whitened @ self.whitened

        self.multinomials = {
            name: MultinomialEmission(
                blocks[name], coefficients.emissions[name].field, state[name], factorisation.free[name]
            )
            for name in plan.emissions
            if blocks[name].has_fixed_total
        }
        self.logits = jnp.zeros(1)
        if plan.indicator:
            self.logits = self._component_logits(plan.indicator, -slopes[plan.indicator].ravel())
        self.logits = self._with_untied(self.logits, slopes)
        self.weights = jax.nn.softmax(self.logits)
        """The posterior probability of each component."""

    def log_evidence(self) -> Array:
        """The log of `exp(-energy)` summed over the core's free units, with the core's base measures."""
        return self.log_weight + jax.nn.logsumexp(self.logits)

    def means(self) -> State:
        """The expected value of each core block. Fixed units keep their values."""
        core = self.core
        means = self._gaussian_means()
        if indicator := core.plan.indicator:
            flat_states = core.flat_states()
            mean = self.weights if flat_states is None else self.weights @ flat_states
            means[indicator] = mean.reshape(core.zero[indicator].shape)
        for name in core.plan.emissions:
            if name in self.multinomials:
                mean = self.multinomials[name].mean(self.weights)
            else:
                by_component = core.energy.blocks[name].mean(core.coefficients.emissions[name])
                mean = jnp.tensordot(self.weights, by_component, 1)
            means[name] = self._where_free(name, mean, self.state[name])
        return means

    def variances(self, names: tuple[str, ...]) -> State:
        """The variance of each element of these blocks. Those that are not in the core are left out."""
        core = self.core
        variances = {}
        for name in names:
            if name in self.multinomials:
                variances[name] = self._where_free(name, self.multinomials[name].variance(self.weights), 0)
            elif name in core.plan.emissions:
                family = core.energy.blocks[name]
                natural = core.coefficients.emissions[name]
                within = jnp.tensordot(self.weights, family.variance(natural), 1)
                variances[name] = self._where_free(name, within + self._between_components(family.mean(natural)), 0)
            elif name == core.plan.indicator:
                flat = core.flat_states()
                variance = self.weights * (1 - self.weights) if flat is None else self._between_components(flat)
                variances[name] = variance.reshape(core.zero[name].shape)
            elif name in core.plan.core:
                variances[name] = self._gaussian_variance(name).reshape(core.zero[name].shape)
        return variances

    def sample(self, key: Array) -> State:
        """One exact draw of every core block."""
        core = self.core
        keys = iter(jax.random.split(key, 2 + len(core.plan.core)))
        k = jax.random.categorical(next(keys), self.logits)
        noise = jax.random.normal(next(keys), (core.size,))
        draws, conditional_variances = self._dense_draw(k, noise)
        for name, variance in conditional_variances.items():
            noise = jnp.sqrt(variance) * jax.random.normal(next(keys), variance.shape)
            draws[name] += noise.reshape(draws[name].shape)
        if indicator := core.plan.indicator:
            flat_states = core.flat_states()
            value = jax.nn.one_hot(k, len(self.logits)) if flat_states is None else flat_states[k]
            draws[indicator] = value.reshape(core.zero[indicator].shape)
        for name in core.plan.emissions:
            family = core.energy.blocks[name]
            natural = jax.tree.map(lambda x: x[k], core.coefficients.emissions[name])
            natural = family._condition_on(natural, self.state[name], self.factorisation.free[name])
            draws[name] = self._where_free(name, family.sample(next(keys), natural), self.state[name])
        failed = jnp.isnan(self.weights).any()  # `categorical` would hide a NaN.
        return {name: jnp.where(failed, jnp.nan, x) for name, x in draws.items()}

    def without_self_interaction(self, name: str, field: Array) -> Array:
        """Correct a block's field, found at the core's means, for each unit's own effect on those means.

        With the Gaussian units integrated out, the block's units are coupled by J = W' Cov W. Plain mean field couples
        a unit to its own mean through J, which makes it overconfident. Here its own term is exact, since x^2 is linear
        in a two-valued x. This is akin to the Onsager correction.
        """
        family = self.core.energy.blocks[name]
        mean = self.state[name]
        rows, weight = self.core.coupling(name)
        response = gather(rows, self.factorisation.covariance_factor.T).T @ weight
        response = response.reshape(self.core.size, *family.shape)
        diagonal = jnp.sum(response**2, axis=0)
        if isinstance(family, Categorical):
            from_own_mean = jnp.einsum("h...c,h...->...c", response, jnp.einsum("h...c,...c->h...", response, mean))
            return field + 0.5 * diagonal - from_own_mean
        assert family._binary_midpoint is not None
        return field + diagonal * (family._binary_midpoint - mean)

    def _component_logits(self, indicator: str, field: Array) -> Array:
        """The log weight of each component, up to `log_weight`, given the indicator's field with the core at zero."""
        core = self.core
        factorisation = self.factorisation
        shifts = core.coefficients.shifts
        flat_states = core.flat_states()
        logits = _at_each_state(field, flat_states) + core.coefficients.log_base
        logits += gather(core.shifted, self.fixed + self.whitened @ factorisation.covariance_factor) @ shifts
        logits += 0.5 * jnp.sum(factorisation.whitened_shifts**2, axis=0)

        for name in core.plan.emissions:
            if name in self.multinomials:
                logits += self.multinomials[name].logits
                continue
            family = core.energy.blocks[name]
            natural = core.coefficients.emissions[name]
            free = factorisation.free[name]
            x = self._where_free(name, 0, self.state[name])
            logits += jnp.where(free, 0, family.log_base(x)).sum()
            sides = [(natural, x)]
            if family.is_piecewise_quadratic:
                sides = list(zip((natural, extra_of(natural) or natural), family._split_at_zero(x), strict=True))
            for side, part in sides:
                logits += jnp.tensordot(side.field, part, x.ndim)
                if side.precision is not None:
                    logits -= 0.5 * jnp.tensordot(side.precision, part**2, x.ndim)
            logits += jnp.tensordot(family.log_partition(natural), free.astype(x.dtype), free.ndim)

        # Rule out the components that disagree with the indicator's fixed units.
        values = self._where_free(indicator, 0, self.state[indicator]).ravel()
        if flat_states is None:
            return jnp.where(factorisation.free[indicator].any() | (values > 0), logits, -jnp.inf)
        is_fixed = self._where_free(indicator, 0.0, 1.0).ravel()
        squared_distance = flat_states**2 @ is_fixed - 2 * flat_states @ values + values @ values
        return jnp.where(squared_distance < 0.5, logits, -jnp.inf)

    def _with_untied(self, logits: Array, slopes: State) -> Array:
        """The components' log weights with the untied blocks integrated out, given the energy's gradient at zero."""
        return logits

    def _gaussian_means(self) -> State:
        """The means of the dense and diagonal blocks."""
        whitened = self.whitened + self.factorisation.whitened_shifts @ self.weights
        return self._gaussian_blocks(whitened @ self.factorisation.covariance_factor)

    def _dense_draw(self, k: Array, noise: Array) -> tuple[State, State]:
        """Component k's dense blocks for some white noise, with the diagonal ones' means and variances given those."""
        whitened = self.whitened + self.factorisation.whitened_shifts[:, k] + noise
        values = self._gaussian_blocks(whitened @ self.factorisation.covariance_factor)
        return values, self.factorisation.conditional_variances

    def _gaussian_blocks(self, free_values: Array) -> State:
        """The dense blocks with these values added to the fixed ones, and the diagonal ones at their means there."""
        core = self.core
        values = core.split(self.fixed + free_values)
        for name, variance in self.factorisation.conditional_variances.items():
            rows, weight = core.coupling(name)
            mean = self.baseline[name] + variance * (gather(rows, free_values) @ weight)
            values[name] = mean.reshape(core.zero[name].shape)
        return values

    def _gaussian_variance(self, name: str) -> Array:
        """The variances of a dense or diagonal block, flat."""
        core = self.core
        factor = self.factorisation.covariance_factor
        response = self._response(name, factor)
        variance = self.factorisation.conditional_variances.get(name, 0) + jnp.sum(response**2, axis=0)
        if core.plan.indicator:
            variance += self._variance_from_shifts(name, gather(core.shifted, factor.T) @ response)
        return variance

    def _response(self, name: str, directions: Array) -> Array:
        """How a tied block's mean moves along some directions of the dense units: (n, dense units) -> (n, its size)."""
        if name in self.core.positions:
            return gather(self.core.positions[name], directions.T).T
        rows, weight = self.core.coupling(name)
        return gather(rows, directions.T).T @ weight * self.factorisation.conditional_variances[name]

    def _variance_from_shifts(self, name: str, response: Array) -> Array:
        """What the components add to a block's variances, given the derivative of its mean in the shifted fields."""
        return self._between_components(self.core.coefficients.shifts.T @ response)

    def _between_components(self, values: Array) -> Array:
        """The variance over the components of `values`, (components, ...)."""
        values = values - values.mean(axis=0)
        return jnp.maximum(jnp.tensordot(self.weights, values**2, 1) - jnp.tensordot(self.weights, values, 1) ** 2, 0)

    def _where_free(self, name: str, if_free: Array | float, if_fixed: Array | float) -> Array:
        family = self.core.energy.blocks[name]
        return jnp.where(family.per_element(self.factorisation.free[name]), if_free, if_fixed)


class MultinomialEmission:
    """A multinomial block that is coupled only to the mixture indicator, for one example.

    The family's own methods would make an array of components by columns for each example. Here an example costs
    only matrix products.

    Args:
        family: the block's family.
        fields: its field in each component, (components, *shape).
        x: its counts. Those of the free columns matter only through their total.
        free: which columns are free.
    """

    def __init__(self, family: Family, fields: Array, x: Array, free: Array) -> None:
        self.shape = family.shape
        fields = fields.reshape(len(fields), -1)
        x = x.ravel()
        free = free.ravel()
        peak = jax.lax.stop_gradient(fields.max(axis=1))
        self.odds = jnp.exp(fields - peak[:, None])
        log_free = jnp.log(jnp.maximum(self.odds @ free.astype(x.dtype), 1e-30))
        log_observed = jnp.log(jnp.maximum(self.odds @ (~free).astype(x.dtype), 1e-30))
        observed = jnp.where(free, 0, x)
        free_total = jnp.where(free, x, 0).sum()

        # If some columns are missing, the observed ones are a multinomial of their own, with the total that they have.
        self.unknown_total = isinstance(family, PartlyObservedMultinomial) & free.any() & ~free.all()
        log_odds = jnp.where(self.unknown_total, log_free - log_observed, 0)
        of_free = jnp.where(
            self.unknown_total, observed.sum() * jax.nn.softplus(log_odds), free_total * (log_free + peak)
        )
        self.logits = fields @ observed + of_free + family.log_base(observed.reshape(self.shape)).sum()
        """What the block adds to the log weight of each component."""

        implied_total = observed.sum() * jnp.exp(jnp.minimum(log_odds, MAX_LOG_ODDS))
        self.totals = jnp.where(self.unknown_total, implied_total, free_total) * free.any()
        self.scales = self.totals * jnp.exp(-jnp.maximum(log_free, math.log(1e-9)))
        """Multiplied by `odds`, these give each component's expected counts in the free columns."""

    def mean(self, weights: Array) -> Array:
        """The expected counts of the free columns, given the probability of each component."""
        return ((weights * self.scales) @ self.odds).reshape(self.shape)

    def variance(self, weights: Array) -> Array:
        """Their variances. Moments are taken about the likeliest component, or large counts would cancel."""
        best = weights.argmax()
        squares = self.odds**2
        centre = self.scales[best] * self.odds[best]
        others = weights.at[best].set(0)
        first = (others * self.scales) @ self.odds
        second = (others * self.scales**2) @ squares
        between = second - 2 * centre * first + centre**2 * others.sum() - (first - centre * others.sum()) ** 2
        fixed_total = (weights * self.scales**2 / jnp.maximum(self.totals, 1e-20)) @ squares
        within = self.mean(weights).ravel() - jnp.where(self.unknown_total, 0, fixed_total)
        return jnp.maximum(within + between, 0).reshape(self.shape)


class Enumeration:
    """One example's posterior, as a mixture with a component for each joint state of some blocks outside the core.

    Args:
        blocks: the blocks whose states are enumerated.
        core_given: the core's distribution at a state of all the blocks.
        state: the example. The values of its free units are ignored.
        free: which units are free.
    """

    def __init__(
        self,
        blocks: Mapping[str, Family],
        core_given: Callable[[State], GaussianMixturePosterior],
        state: State,
        free: Masks,
    ) -> None:
        self.blocks = blocks
        self.core_given = core_given
        self.state = state
        self.free = free
        self.counts = [n_states(family) or 0 for family in blocks.values()]
        self.numbers = jnp.arange(math.prod(self.counts))

    def moments(self, with_variance: tuple[str, ...]) -> tuple[State, State]:
        """The mean of every block, and the variances of those in `with_variance`."""

        @jax.checkpoint  # A gradient would otherwise keep every component's arrays.
        def add(carry: tuple[Array, State, State], number: Array) -> tuple[tuple[Array, State, State], None]:
            log_total, means, variances = carry
            state, core, log_weight = self._component(number)
            log_total = jnp.logaddexp(log_total, log_weight)
            weight = jnp.exp(log_weight - log_total)
            moments = mix_moments(means, variances, state | core.means(), core.variances(with_variance), weight)
            return (log_total, *moments), None

        zero = jax.tree.map(jnp.zeros_like, self.state)
        initial = jnp.asarray(-jnp.inf), zero, {name: zero[name] for name in with_variance}
        (_, means, variances), _ = jax.lax.scan(add, initial, self.numbers)
        return means, variances

    def sample(self, key: Array) -> State:
        """One exact draw of every block."""
        component_key, core_key = jax.random.split(key)
        state, core, _ = self._component(jax.random.categorical(component_key, self._log_weights()))
        return state | core.sample(core_key)

    def log_evidence(self) -> Array:
        """The log of `exp(-energy)` summed over all the free units, with their base measures."""
        log_repeats = sum((~self.free[name]).sum() * math.log(f.n_values or 1) for name, f in self.blocks.items())
        return jax.nn.logsumexp(self._log_weights()) - log_repeats

    def _log_weights(self) -> Array:
        return jax.lax.map(lambda number: self._component(number)[2], self.numbers)

    def _component(self, number: Array) -> tuple[State, GaussianMixturePosterior, Array]:
        """A joint state, the core's distribution given it, and its log weight.

        A fixed unit keeps its value. So every state of the free units comes up equally often, once for each value
        that the fixed ones might have had.
        """
        digits = jnp.unravel_index(number, self.counts)
        state = self.state | {
            name: jnp.where(family.per_element(self.free[name]), states(family, digit[None])[0], self.state[name])
            for (name, family), digit in zip(self.blocks.items(), digits, strict=True)
        }
        core = self.core_given(state)
        log_base = sum(family.log_base(state[name]).sum() for name, family in self.blocks.items())
        return state, core, core.log_evidence() + log_base


def mix_moments(
    means: State, variances: State, new_means: State, new_variances: State, weight: Array
) -> tuple[State, State]:
    """The moments of a mixture of two distributions, the new one having this weight.

    A block that is not in `new_variances` is constant under the new distribution.
    """
    steps = {name: new_means[name] - mean for name, mean in means.items()}
    variances = {
        name: (1 - weight) * (variance + weight * steps[name] ** 2) + weight * new_variances.get(name, 0)
        for name, variance in variances.items()
    }
    return {name: mean + weight * steps[name] for name, mean in means.items()}, variances


def covariance_factor(precision: Array, free: Array) -> tuple[Array, Array]:
    """Factorise the precision of some Gaussian units, (..., n, n), of which only the `free` ones vary.

    Returns:
        R, such that their covariance is R'R; and the log of the integral of the quadratic term over them. Both are NaN
        if that is infinite.
    """
    factor = inverse_cholesky(jnp.where(free & free[:, None], precision, jnp.eye(len(free))))
    return factor * free, 0.5 * LOG_2PI * free.sum() + jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)


def _at_each_state(linear: Array, flat_states: Array | None) -> Array:
    """Evaluate linear functions of the indicator, (..., its size), at each of its states."""
    return linear if flat_states is None else linear @ flat_states.T


def gather(rows: np.ndarray, x: Array) -> Array:
    """`x[rows]` for increasing rows. It uses slices, which are faster than a gather, and so is their gradient."""
    return jnp.concatenate([x[run[0] : run[-1] + 1] for run in _consecutive_runs(rows)] or [x[:0]])


def _consecutive_runs(rows: np.ndarray) -> list[np.ndarray]:
    return [run for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(run)]
