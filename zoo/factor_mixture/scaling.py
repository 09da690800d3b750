"""Convert views of any family to the standardised units of the estimator, and its estimates back to parameters."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh import Family, Multinomial
from mvh.extend import Encoded
from mvh.zoo.factor_mixture.energy import MIN_NOISE, Coordinates, Loadings, is_counts
from mvh.zoo.factor_mixture.estimate import FactorEstimate

MIN_DISCRETE_SCALE = 0.5
"""The least scale of a discrete column, which is a fair coin's standard deviation.

If rare events were scaled up to unit variance, their weights would be too strong for mean-field inference.
"""
RANDOM_TRACE = 0.01
"""The fraction of the random initial loadings that is kept, so that a factor with no loadings has a gradient."""


class StandardisedView(NamedTuple):
    """A view as `(values - offset) / scale`."""

    table: np.ndarray
    """(rows, columns), with NaN for a missing value."""
    offset: np.ndarray
    """(columns,)."""
    scale: np.ndarray
    """(columns,)."""


def standardised(views: Mapping[str, Family], data: Mapping[str, np.ndarray]) -> list[StandardisedView]:
    """Flatten and standardise each view, on a sample of the rows if there are many. Counts become `log(1 + x)` first.

    Args:
        views: name -> family, for the blocks to standardise.
        data: name -> (rows, *family.shape), with NaN for a missing value.
    """
    result = []
    for name, values in Encoded({name: data[name] for name in views}).sample().items():
        family = views[name]
        table = at_mean_total(family, values)
        if is_counts(family):
            table = np.log1p(table)
        means, variances = Encoded({name: table}).marginals()
        scale = np.maximum(np.sqrt(variances[name]), MIN_DISCRETE_SCALE * family.discrete)
        if family._binary_midpoint is not None:
            scale = np.full_like(scale, discrete_scale(family))
        if isinstance(family, Coordinates):
            scale = np.ones_like(scale)
        result.append(StandardisedView((table - means[name].astype(float)) / scale, means[name], scale))
    return result


def at_mean_total(family: Family, x: np.ndarray) -> np.ndarray:
    """Flatten a view to (rows, columns), and normalise the library sizes if it is multinomial.

    Each multinomial row is scaled to the mean total of the columns that it has. A row whose total is 0 becomes missing.
    """
    table = x.reshape(len(x), -1)
    if not isinstance(family, Multinomial):
        return table
    observed = ~np.isnan(table)
    column_means = np.nansum(table, axis=0, dtype=float) / np.maximum(observed.sum(axis=0), 1)
    totals = np.nansum(table, axis=1, dtype=float)
    return table * (observed @ column_means / np.where(totals > 0, totals, np.nan)).astype(table.dtype)[:, None]


def discrete_scale(family: Family) -> float:
    """The scale of a family whose elements take two values: the greatest standard deviation that they can have."""
    return MIN_DISCRETE_SCALE * (family.bounds[1] - family.bounds[0])


def with_discrete_noise(estimate: FactorEstimate, families: Iterable[Family]) -> FactorEstimate:
    """The estimate with the noise variances of its discrete views moved towards 1.

    A discrete unit responds to a field in proportion to its whole variance, not to its noise variance alone. Many
    such units with little noise would reinforce each other until they saturate. So the noise of a view of n units is
    raised to the power `1 / sqrt(n)`.
    """
    noise = [
        psi if family.quadratic else psi ** np.prod(family.unit_shape) ** -0.5
        for psi, family in zip(estimate.noise, families, strict=True)
    ]
    return dataclasses.replace(estimate, noise=noise)


def initialize_loadings(
    view: Loadings, rows: int, offset: np.ndarray, scale: np.ndarray, a: np.ndarray, b: np.ndarray, noise: np.ndarray
) -> None:
    """Set one view's parameters, in place. The bias of a binary or categorical view is left to `set_discrete_units`.

    Args:
        view: the parameters to set.
        rows: the number of rows behind the estimate.
        offset, scale: (columns,), the standardisation of the view.
        a, b: (columns, factors), the shared and the private loadings, in standardised units.
        noise: (columns,), the noise variances, in standardised units.
    """
    family = view.family
    if not view.learns_noise:  # The variance is fixed at 1 in the data's own units, so the view is not rescaled.
        a = a * scale[:, None]
        b = b * scale[:, None]
        scale = np.ones_like(scale)
    if not family.quadratic and family._binary_midpoint is None:
        smoothed_mean = as_parameter((rows * offset + 0.25) / (rows + 0.5)).reshape(family.shape)
        view.bias[...] = family.match(smoothed_mean, as_parameter(scale**2).reshape(family.shape)).field.ravel()
    view.offset[...] = as_parameter(offset)
    view.scale[...] = as_parameter(scale)
    set_noise(view, noise)
    view.shared[...] = as_parameter(a + RANDOM_TRACE * np.asarray(view.shared[...]))
    view.private[...] = as_parameter(b + RANDOM_TRACE * np.asarray(view.private[...]))


def set_noise(view: Loadings, noise: np.ndarray) -> None:
    """Set a view's noise variances, (columns,), in standardised units. None goes below twice `MIN_NOISE`."""
    view.log_noise[...] = as_parameter(np.log(np.maximum(noise - MIN_NOISE, MIN_NOISE)))


def as_parameter(x: np.ndarray) -> Array:
    """The array on the device, in JAX's default float type."""
    return jnp.asarray(np.asarray(x, jnp.result_type(float)))
