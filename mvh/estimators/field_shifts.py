"""The covariates' effects on the blocks that they can't be subtracted from: yes/no columns, classes and counts.

`WithCovariates` models these effects. Here they are estimated, and taken out of the rows that initialisers see, so that
an energy's own initialiser needn't know of them.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

from mvh._arrays import as_array
from mvh._encoded import Encoded
from mvh._streams import Stream, summary
from mvh.energies.base import Energy
from mvh.energies.shifted import DESIGN, WithCovariates, with_shifts
from mvh.estimators.covariates import design_of, is_subtracted, kept_if_small
from mvh.estimators.design import MOST_ROWS, linear, regress
from mvh.families import Family, Natural
from mvh.inference.posterior import Posterior
from mvh.schema.schema import Schema

_PRIOR_PRECISION = 0.25
"""Of a coefficient of a field. It keeps the shift finite in a level that has only one class."""
_ROWS_TO_CALIBRATE = 2000
_MASKS = 3
_ROUNDS = 2


def conditional_on_design(energy: Energy, schema: Schema, own: Collection[str]) -> Energy:
    """An energy with a shift of zero for each block that needs one; or itself, if it needs no more inputs.

    Args:
        energy: the energy as its constructor left it.
        schema: the schema of its views.
        own: the blocks that it conditions by itself.
    """
    names = _shifted_blocks(schema, own)
    if not design_of(schema) or (own and not names):
        return energy
    return with_shifts(energy, design_of(schema)[DESIGN].size, names)


def _shifted_blocks(schema: Schema, own: Collection[str]) -> list[str]:
    needs = (name for name, family in schema.blocks.items() if not is_subtracted(family) and name not in own)
    return list(needs) if design_of(schema) else []


class FieldShifts:
    """The first estimates of the shifts in one fit. Without covariates, it changes nothing.

    Args:
        schema: the schema of the energy's views.
        data: the training rows, with the design if there are covariates.
        own: the blocks that the energy conditions by itself.
        seed: of the random rounding in `initial_rows`.
    """

    def __init__(self, schema: Schema, data: Encoded, own: Collection[str], seed: int) -> None:
        self.schema = schema
        self.data = data
        self.own = own
        self.seed = seed
        self.means: dict[str, np.ndarray] = {}
        self.on_mean: dict[str, np.ndarray] = {}
        self.on_field: dict[str, np.ndarray] = {}
        for name in _shifted_blocks(schema, own):
            family = schema.blocks[name]
            sample = Encoded({block: data[block] for block in (DESIGN, name)}).sample(MOST_ROWS)
            flat = _per_count(family, sample[name]).reshape(sample.n_rows, -1)
            self.means[name] = summary(flat).mean
            self.on_mean[name] = regress(sample[DESIGN], flat)
            self.on_field[name] = np.zeros_like(self.on_mean[name])
            if not family.quadratic:  # Otherwise the move of its values has shifted its field already.
                rows = sample.sample()
                usual = np.broadcast_to(schema.means[name], rows[name].shape)
                self.on_field[name] = _refined(family, rows[DESIGN], rows[name], usual, self.on_field[name])

    def initial_rows(self) -> Encoded:
        """The training rows for an initialiser: valid values of each family, whose means the covariates don't move.

        The target is left as it is, since no feature is computed from it.
        """
        if DESIGN not in self.data:
            return self.data
        target = self.schema.groups.get(self.schema.target, ())  # type: ignore[arg-type]
        streams = {name: self._equalised(name) for name in self.on_mean if name not in target}
        blocks = {name: x for name, x in self.data.items() if name != DESIGN or self.own} | kept_if_small(streams)
        return Encoded(blocks, self.data.grouping, self.data._positions)

    def attach(self, energy: Energy, posterior_of: Callable[[Energy], Posterior] | None = None) -> Energy:
        """Give an initialised energy the shifts.

        A column's shift given the other columns is larger than its marginal one. Training learns that. For an energy
        that may take no steps, pass `posterior_of`, and the shifts are calibrated against its predictions.
        """
        shifted = conditional_on_design(energy, self.schema, self.own)
        if isinstance(shifted, WithCovariates):
            for name, shift in shifted.shifts.items():
                shift.on_mean[...] = jnp.asarray(self.on_mean[name], shift.on_mean.dtype)
                shift.on_field[...] = jnp.asarray(self.on_field[name], shift.on_field.dtype)
            for _ in range(_ROUNDS if posterior_of else 0):
                self._calibrate(shifted, posterior_of(shifted))  # type: ignore[misc]
        return shifted

    def _calibrate(self, energy: WithCovariates, posterior: Posterior) -> None:
        """Predict each shifted unit with most of the others given, and refit its shift with that as an offset."""
        blocks = {name: energy.visible[name] for name in self.on_mean if not energy.visible[name].quadratic}
        rows = self.data.sample(_ROWS_TO_CALIBRATE)
        predicted = {name: np.zeros_like(rows[name]) for name in blocks}
        # Units are dealt to the masks in the order of their means, which the order of the columns doesn't change.
        keys = [np.asarray(self.means[name]).reshape(math.prod(f.unit_shape), -1).max(1) for name, f in blocks.items()]
        turns = np.argsort(np.argsort(np.concatenate([[], *keys]))) % _MASKS
        by_block = dict(zip(blocks, np.split(turns, np.cumsum([len(key) for key in keys])), strict=False))
        for turn in np.unique(turns):
            hidden = {
                n: np.asarray(f.per_element(by_block[n].reshape(f.unit_shape) == turn)) for n, f in blocks.items()
            }
            given = dict(rows) | {name: np.where(mask, np.float32("nan"), rows[name]) for name, mask in hidden.items()}
            means = posterior.moments(given, tuple(blocks)).means
            predicted = {name: np.where(mask, means[name], predicted[name]) for name, mask in hidden.items()}
        for name, family in blocks.items():
            weights = energy.shifts[name].on_field
            refined = _refined(family, rows[DESIGN], rows[name], predicted[name], np.asarray(weights[...]))
            weights[...] = jnp.asarray(refined, weights.dtype)

    def _equalised(self, name: str) -> Stream:
        family, x = self.schema.blocks[name], self.data[name]
        mean = self.means[name].reshape(family.shape)
        # A unit's random numbers follow from its values and the row's number, and not from its place in the table.
        first = np.nan_to_num(x[: min(len(x), 1000)]).round().astype(np.float64)
        first = first.reshape(len(first), math.prod(family.unit_shape), -1)
        signature = np.einsum("r,ruc->uc", np.arange(1.0, len(first) + 1) ** 2, first).max(axis=1)

        def read(rows: Any) -> np.ndarray:
            values = x[rows]
            local = mean + linear(self.data[DESIGN][rows], self.on_mean[name]).reshape(values.shape)
            noise = _uniforms(self.seed, as_array(rows), signature).reshape(len(values), *family.unit_shape)
            moved = (_redrawn_classes if family.shape != family.unit_shape else _rescaled)(
                family, values, local, mean, noise
            )
            return np.where(np.isnan(values), np.nan, moved).astype(np.float32)

        return Stream(read, x.shape)


def _per_count(family: Family, x: np.ndarray) -> np.ndarray:
    """The rows of a block; as proportions, if it has a fixed total."""
    if not family.has_fixed_total:
        return x
    total = np.nansum(x, axis=tuple(range(1, x.ndim)), keepdims=True)
    return x / np.where(total > 0, total, np.nan)


def _uniforms(seed: int, rows: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Uniform numbers, (rows, units), hashed from the numbers of the rows and a number for each unit by SplitMix64."""

    def mixed(x: np.ndarray) -> np.ndarray:
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> 31)

    of_units = mixed(np.abs(units).astype(np.uint64) + np.uint64(seed + 1))
    return (mixed(mixed(rows.astype(np.uint64) + np.uint64(1))[:, None] + of_units) >> 11) / 2.0**53


def _rescaled(family: Family, x: np.ndarray, local: np.ndarray, mean: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Scale values about a bound so that the mean `local` becomes `mean`, and round them at random to the support."""
    low, high = family.bounds
    bound = np.where((local > mean) | math.isinf(high), low, high) if math.isfinite(low) else high
    room = np.abs(mean - bound)
    moved = bound + (x - bound) * room / np.maximum(np.abs(local.clip(low, high) - bound), 0.1 * room + 1e-12)
    if not family.discrete:
        return moved
    if family.n_values is None:
        return np.floor(moved + noise)
    values = np.sort(np.asarray(family.values()))
    index = np.interp(np.nan_to_num(moved), values, np.arange(len(values)))
    return values[np.floor(index + noise).astype(int).clip(max=len(values) - 1)]


def _redrawn_classes(family: Family, x: np.ndarray, local: np.ndarray, mean: np.ndarray, noise: np.ndarray) -> Any:
    """Change as few one-hot values as it takes to turn the class probabilities `local` into `mean`."""
    local = np.maximum(local, 1e-12)
    kept = x * np.minimum(mean / local, 1)
    lacking = np.maximum(mean - local, 0) + 1e-12
    probabilities = kept + (1 - kept.sum(axis=-1, keepdims=True)) * lacking / lacking.sum(axis=-1, keepdims=True)
    index = np.sum(np.cumsum(probabilities, axis=-1)[..., :-1] < noise[..., None], axis=-1)
    return np.eye(family.shape[-1])[index]


def _refined(family: Family, design: np.ndarray, x: np.ndarray, predicted: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The most probable shift of a block's field, by a generalised linear regression of its values on the design.

    Args:
        family: the block's family.
        design: (rows, design columns).
        x: (rows, *shape), with NaN for a missing value.
        predicted: the means of `x`, in the same shape, under the shift `start`.
        start: (1 + design columns, size).
    """
    observed = ~np.isnan(x)
    z = np.hstack([np.ones((len(design), 1), np.float32), design])
    x = np.where(observed, x, np.asarray(family._reference_state()) * (not family.has_fixed_total))
    offset, variance = _offset(family, predicted, x, observed)
    # Each coefficient is scaled by its curvature, so that rare and common columns converge together.
    step = (z.T**2 @ np.where(observed, variance, 0).reshape(len(x), -1) + _PRIOR_PRECISION) ** -0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = step * flat.reshape(step.shape)
        value, gradient = _loss(family, change.astype(np.float32), z, offset, x, observed)
        prior = _PRIOR_PRECISION * (start + change)
        return float(value) + np.sum(prior * (start + change)) / 2, (step * (np.asarray(gradient) + prior)).ravel()

    found = minimize(objective, np.zeros(step.size), jac=True, method="L-BFGS-B", options={"maxiter": 60, "gtol": 0.02})
    return start + step * found.x.reshape(step.shape)


@functools.partial(jax.jit, static_argnums=0)
def _offset(family: Family, mean: Array, x: Array, observed: Array) -> tuple[Natural, Array]:
    natural = family._condition_on(family.match(mean, jnp.ones_like(mean)), x, observed)
    return natural, family.variance(natural)


@functools.partial(jax.jit, static_argnums=0)
def _loss(family: Family, change: Array, z: Array, offset: Natural, x: Array, observed: Array) -> tuple[Array, Array]:
    """How much a change of the shift lowers the log-likelihood, and the gradient of that."""

    def loss(change: Array) -> Array:
        shift = jnp.dot(z, change, precision="highest").reshape(x.shape)
        gain = family.log_prob(offset._replace(field=offset.field + shift), x) - family.log_prob(offset, x)
        return -jnp.sum(jnp.where(family.per_unit(observed) > 0, gain, 0))

    return jax.value_and_grad(loss)(change)
