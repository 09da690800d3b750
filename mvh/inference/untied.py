"""Exact inference in a Gaussian mixture whose indicator sets some blocks' precisions and couplings.

Beside the tied units h and v of `gaussian_mixture.py`, the core has dense units u and diagonal units y with the energy

    u'Q_k u / 2 - h'U_k u - c_k'u + y'diag(d_k)y / 2 - u'W_k y - b_k'y.

Given u, the tied units are a mixture with one covariance S, in which u only adds U_k u to the field of h. So they are
factorised once for each pattern of missing values, with u held at zero. Integrating out h and the missing y leaves u
with the precision Q_k - U_k' S U_k - W_k diag(missing / d_k) W_k', and only that is factorised for each component.

A mixture of factor analysers has only u and y, and a mixture of Gaussians with full covariances only u.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.energies.base import State
from mvh.energies.binding import BoundEnergy
from mvh.energies.class_tables import at_each_class
from mvh.inference.gaussian_mixture import (
    LOG_2PI,
    Coefficients,
    Factorisation,
    GaussianMixtureBlock,
    GaussianMixturePosterior,
    Masks,
    covariance_factor,
    gather,
)
from mvh.inference.plan import InferencePlan, linked_blocks

_CHUNK_ELEMENTS = 2**20
"""How many numbers the covariances of the components that are summed together may hold."""


class UntiedCoefficients(NamedTuple):
    """The arrays of the untied blocks. Each has a first axis for the components."""

    precision: Array
    """Q, (components, u, u)."""
    coupling: Array
    """The transpose of U, (components, u, linked units). The linked units are the part of h that depends on k or u."""
    shifts: Array
    """What the indicator adds to c, (components, u)."""
    diagonal: State
    """Diagonal block -> d, (components, its size)."""
    loadings: State
    """Diagonal block -> W, (components, u, its size)."""
    diagonal_shifts: State
    """Diagonal block -> what the indicator adds to b, (components, its size)."""


class UntiedFactorisation(NamedTuple):
    """What follows for each component from which units are free."""

    free: Array
    """Which of the units u are free, (u,)."""
    coupling: Array
    """The transpose of U, with the coupling through the free v, (components, u, linked units)."""
    precision: Array
    """That of u with the other free units integrated out, (components, u, u)."""
    covariance_factor: Array
    """R, (components, u, u). In component k, the covariance of u is R_k'R_k."""
    field: Array
    """What the indicator adds to the field of u, directly and through h, (components, u)."""
    conditional_variances: State
    """Diagonal block -> 1 / d where it is free, and 0 elsewhere, (components, its size)."""
    log_volume: Array
    """The log of the integral of the quadratic term alone over the free u and y, (components,)."""


class UntiedMixtureBlock(GaussianMixtureBlock):
    """A core with untied blocks. Its `shifted` units are the linked ones, and A is zero in the rows of u."""

    def __init__(self, energy: BoundEnergy, plan: InferencePlan, coefficients: Coefficients | None = None) -> None:
        self.untied_dense = [name for name in plan.dense if name in plan.untied]
        self.untied_diagonal = [name for name in plan.diagonal if name in plan.untied]
        self.linked = linked_blocks(energy, plan)
        super().__init__(energy, plan, coefficients)
        self.shifted = self._positions_of(self.linked)

    @functools.cached_property
    def untied(self) -> np.ndarray:
        """The positions of the units u among all the dense units."""
        return self._positions_of(self.untied_dense)

    def factorise(self, free: Masks) -> Factorisation:
        own: UntiedCoefficients = self.coefficients.untied
        held = {name: jnp.zeros_like(free[name]) for name in self.untied_dense}
        tied, dense_precision = self._factorise_tied({**free, **held})

        precision = own.precision
        coupling = own.coupling
        if any(np.intersect1d(self.neighbours[name], self.untied).size for name in self.diagonal):
            through_diagonal = gather(self.untied, dense_precision).T
            precision += gather(self.untied, through_diagonal)
            coupling -= (gather(self.shifted, through_diagonal).T) * gather(self.shifted, tied.dense_free)
        factor = gather(self.shifted, tied.covariance_factor.T)
        response = coupling @ (factor @ factor.T)
        precision -= jnp.einsum("kil,kjl->kij", response, coupling)
        field = own.shifts + jnp.einsum("kil,lk->ki", response, self.coefficients.shifts)

        variances = {name: free[name].ravel() / d for name, d in own.diagonal.items()}
        for name, loadings in own.loadings.items():
            precision -= jnp.einsum("kic,kjc->kij", loadings * variances[name][:, None], loadings)
        is_free = gather(self.untied, self.join(free).astype(bool))
        factors, log_volume = covariance_factor(precision, is_free)
        for name, d in own.diagonal.items():
            log_volume += 0.5 * jnp.where(free[name].ravel(), LOG_2PI - jnp.log(d), 0).sum(axis=1)
        untied = UntiedFactorisation(is_free, coupling, precision, factors, field, variances, log_volume)
        return tied._replace(free=free, untied=untied)

    def posterior(self, factorisation: Factorisation, state: State) -> "UntiedPosterior":
        return UntiedPosterior(self, factorisation, state)

    def _positions_of(self, names: list[str] | tuple[str, ...]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self.positions[name] for name in names)])

    def _read_coefficients(self) -> Coefficients:
        indicator = self.plan.indicator
        assert indicator is not None
        family = self.energy.blocks[indicator]
        energy = self.energy.at_classes([indicator])

        # The tied part of the Hessian is the same at every class.
        first_class = jax.nn.one_hot(jax.lax.optimization_barrier(jnp.zeros((), int)), family.size)
        origin = self.zero | {indicator: first_class.reshape(family.shape)}
        coupled = [name for name in self.neighbours if name != indicator]
        precision, diagonal, couplings = self._read_curvature(energy, origin, coupled)
        is_tied = ~np.isin(np.arange(self.size), self.untied)
        precision = precision * is_tied * is_tied[:, None]

        names = [*self.linked, *self.untied_dense, *self.untied_diagonal]

        def gradient(energy: BoundEnergy, point: State) -> State:
            found = jax.grad(lambda part: energy({**point, **part}))({name: point[name] for name in names})
            return {name: slope.ravel() for name, slope in found.items()}

        def component(k: Array) -> tuple[State, State]:
            """The Hessian's rows for u and the sum of its rows for y, as in `_hessian`; and the gradient at zero."""

            def moved(x: Array) -> tuple[State, State]:
                dense = self.split(self.scatter(self.untied, x[:-1]))
                point = self.zero | {name: dense[name] for name in self.untied_dense} | {indicator: k}
                slopes = gradient(energy, point | {name: self.zero[name] + x[-1] for name in self.untied_diagonal})
                return slopes, slopes

            columns, slopes = jax.jacfwd(moved, has_aux=True)(jnp.zeros(len(self.untied) + 1))
            return {name: x.T for name, x in columns.items()}, slopes

        hessian, slopes = at_each_class(component, family.shape)
        # An example's own fields are read with the indicator at zero, so the shifts are measured from there.
        shifts = {name: slope - slopes[name] for name, slope in gradient(self.energy, self.zero).items()}

        def side_by_side(arrays: list[Array], *shape: int) -> Array:
            return jnp.concatenate([jnp.zeros((family.size, *shape, 0)), *arrays], axis=-1)

        untied = UntiedCoefficients(
            side_by_side([hessian[name][:, :-1] for name in self.untied_dense], len(self.untied)),
            -side_by_side([hessian[name][:, :-1] for name in self.linked], len(self.untied)),
            side_by_side([shifts[name] for name in self.untied_dense]),
            {name: hessian[name][:, -1] for name in self.untied_diagonal},
            {name: -hessian[name][:, :-1] for name in self.untied_diagonal},
            {name: shifts[name] for name in self.untied_diagonal},
        )
        linked_shifts = side_by_side([shifts[name] for name in self.linked]).T
        return Coefficients(precision, diagonal, couplings, linked_shifts, *self._read_components(indicator), untied)


class UntiedPosterior(GaussianMixturePosterior):
    """The joint distribution of the free units of a core with untied blocks, for one example."""

    core: UntiedMixtureBlock

    def __init__(self, core: UntiedMixtureBlock, factorisation: Factorisation, state: State) -> None:
        self.own: UntiedCoefficients = core.coefficients.untied
        self.factors: UntiedFactorisation = factorisation.untied
        self.fixed_untied = jnp.where(self.factors.free, 0, gather(core.untied, core.join(state)))
        super().__init__(core, factorisation, state | {name: core.zero[name] for name in core.untied_dense})

    def _with_untied(self, logits: Array, slopes: State) -> Array:
        core, own, factors = self.core, self.own, self.factors
        # Fixed units h are coupled to u only directly, since their effect through v is in `information` already.
        linked_means = gather(core.shifted, self.fixed + self.whitened @ self.factorisation.covariance_factor)
        field = gather(core.untied, self.information) + factors.field + factors.coupling @ linked_means

        self.diagonal_means: State = {}
        """Untied diagonal block -> the means of its free units with u at zero, (components, its size)."""
        log_mass = factors.log_volume
        for name, d in own.diagonal.items():
            own_field = own.diagonal_shifts[name] - slopes[name].ravel()
            observed = self._where_free(name, 0, self.state[name]).ravel()
            means = self.diagonal_means[name] = own_field * factors.conditional_variances[name]
            log_mass += own_field @ observed - 0.5 * d @ observed**2 + 0.5 * jnp.sum(own_field * means, axis=1)
            field += own.loadings[name] @ observed + jnp.einsum("kic,kc->ki", own.loadings[name], means)

        from_fixed = factors.precision @ self.fixed_untied
        log_mass += (field - 0.5 * from_fixed) @ self.fixed_untied
        field -= from_fixed
        whitened = jnp.einsum("kij,kj->ki", factors.covariance_factor, field)
        self.untied_means = self.fixed_untied + jnp.einsum("ki,kij->kj", whitened, factors.covariance_factor)
        """The mean of u in each component, (components, u)."""
        return logits + log_mass + 0.5 * jnp.sum(whitened**2, axis=1)

    def _gaussian_means(self) -> State:
        weighted = self.weights[:, None] * self.untied_means
        whitened = self.whitened + self.factorisation.whitened_shifts @ self.weights
        values = self._tied_blocks(whitened, jnp.tensordot(weighted, self.factors.coupling, 2), weighted.sum(axis=0))
        for name, d in self.own.diagonal.items():
            through_dense = jnp.tensordot(weighted, self.own.loadings[name] / d[:, None], 2)
            values[name] = self._free_part(name, self.weights @ self.diagonal_means[name] + through_dense)
        return values

    def _dense_draw(self, k: Array, noise: Array) -> tuple[State, State]:
        # The tied covariance factor ignores the noise at the positions of u, which is therefore independent of h's.
        u = self.untied_means[k] + gather(self.core.untied, noise) @ self.factors.covariance_factor[k]
        whitened = self.whitened + self.factorisation.whitened_shifts[:, k] + noise
        values = self._tied_blocks(whitened, u @ self.factors.coupling[k], u)
        variances = {name: variance[k] for name, variance in self.factors.conditional_variances.items()}
        for name, variance in variances.items():
            values[name] = self._free_part(
                name, self.diagonal_means[name][k] + u @ self.own.loadings[name][k] * variance
            )
        return values, self.factorisation.conditional_variances | variances

    def _tied_blocks(self, whitened: Array, linked_field: Array, u: Array) -> State:
        """`_gaussian_blocks` at a point in whitened coordinates, given u and what it adds to the linked fields."""
        core = self.core
        factor = self.factorisation.covariance_factor
        whitened += linked_field @ gather(core.shifted, factor.T)
        u = jnp.where(self.factors.free, u, self.fixed_untied)
        return self._gaussian_blocks(whitened @ factor + core.scatter(core.untied, u))

    def _free_part(self, name: str, flat: Array) -> Array:
        return self._where_free(name, flat.reshape(self.state[name].shape), self.state[name])

    def _gaussian_variance(self, name: str) -> Array:
        core = self.core
        factors = self.factors.covariance_factor
        if name in core.untied_dense:
            units = np.searchsorted(core.untied, core.positions[name])
            part = slice(units[0], units[-1] + 1)
            within = jnp.sum(factors[:, :, part] ** 2, axis=1)
            means = self.untied_means[:, part]
        elif name in core.untied_diagonal:
            d = self.own.diagonal[name]
            response = self.own.loadings[name] / d[:, None]
            within = 1 / d + jnp.sum((factors @ response) ** 2, axis=1)
            means = self.diagonal_means[name] + jnp.einsum("ki,kic->kc", self.untied_means, response)
        else:
            return super()._gaussian_variance(name)
        variance = self.weights @ within + self.weights @ (means - self.weights @ means) ** 2
        return jnp.where(self.factorisation.free[name].ravel(), variance, 0)

    def _variance_from_shifts(self, name: str, response: Array) -> Array:
        core = self.core
        directions = core.scatter(core.untied, jnp.eye(len(core.untied))).T
        response = jnp.concatenate([response, self._response(name, directions)])
        return jnp.maximum(jnp.sum(self._field_covariance @ response * response, axis=0), 0)

    @functools.cached_property
    def _field_covariance(self) -> Array:
        """The covariance of what k and u add to the linked fields, followed by u. Components are summed in chunks."""
        shifts = self.core.coefficients.shifts.T
        coupling = self.factors.coupling
        weighted = self.weights[:, None] * self.untied_means
        mean = jnp.concatenate([self.weights @ shifts + jnp.tensordot(weighted, coupling, 2), weighted.sum(axis=0)])

        @jax.checkpoint  # A gradient would otherwise keep every component's covariance.
        def add(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
            weights, means, shifts, coupling, factors = chunk
            offsets = jnp.concatenate([shifts + jnp.einsum("ki,kil->kl", means, coupling), means], axis=1) - mean
            spread = jnp.concatenate([factors @ coupling, factors], axis=2)
            within = jnp.tensordot(weights, jnp.einsum("kia,kib->kab", spread, spread), 1)
            return total + within + offsets.T @ (weights[:, None] * offsets), None

        components = len(self.weights)
        n_chunks = -(-components // max(_CHUNK_ELEMENTS // max(len(mean), 1) ** 2, 1))
        size = -(-components // n_chunks)

        def chunked(x: Array) -> Array:
            padding = jnp.zeros((n_chunks * size - components, *x.shape[1:]))
            return jnp.concatenate([x, padding]).reshape(n_chunks, size, *x.shape[1:])

        arrays = self.weights, self.untied_means, shifts, coupling, self.factors.covariance_factor
        return jax.lax.scan(add, jnp.zeros((len(mean), len(mean))), tuple(map(chunked, arrays)))[0]
