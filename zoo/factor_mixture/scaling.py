"""Counts as the start sees them.

A view of any family in the standard units where the start works, and the way back to its parameters.
"""

import dataclasses
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from mvh._encoded import Encoded
from mvh.families import Family, Multinomial
from mvh.zoo.factor_mixture.energy import LEAST_NOISE, Coordinates, Loadings, is_counts
from mvh.zoo.factor_mixture.estimate import FactorEstimate


def at_mean_depth(family: Family, x: np.ndarray) -> np.ndarray:
    """A view's flattened rows. A multinomial's are scaled to the mean depth, and its empty ones become gaps."""
    table = x.reshape(len(x), -1)
    if not isinstance(family, Multinomial):
        return table
    seen = ~np.isnan(table)
    usual = np.nansum(table, axis=0, dtype=float) / np.maximum(seen.sum(axis=0), 1)
    totals = np.nansum(table, axis=1, dtype=float)
    return table * (seen @ usual / np.where(totals > 0, totals, np.nan)).astype(table.dtype)[:, None]


LEAST_DISCRETE_SCALE = 0.5
"""A fair coin's deviation. Blown up to unit variance, rare events would get weights too strong for mean field."""


def standardised(views: Mapping[str, Family], data: Mapping[str, np.ndarray]) -> list[tuple[np.ndarray, ...]]:
    """For each view: its flattened table in standard units, and the offset and scale that gave it."""
    found: list[tuple[np.ndarray, ...]] = []
    for name, x in Encoded({name: data[name] for name in views}).sample().items():
        family, table = views[name], at_mean_depth(views[name], x)
        table = np.log1p(table) if is_counts(family) else table
        (offset,), (variance,) = (moment.values() for moment in Encoded({name: table}).marginals())
        scale = np.maximum(np.sqrt(variance), LEAST_DISCRETE_SCALE * family.discrete)
        scale = scale if family._midpoint is None else np.full_like(scale, discrete_scale(family))
        scale = np.ones_like(scale) if isinstance(family, Coordinates) else scale
        found.append(((table - offset.astype(float)) / scale, offset, scale))
    return found


def discrete_scale(family: Family) -> float:
    """The standard unit of a family whose elements take two values: the greatest deviation that they can have."""
    return LEAST_DISCRETE_SCALE * (family.bounds[1] - family.bounds[0])


def as_modelled(start: FactorEstimate, families: Iterable[Family]) -> FactorEstimate:
    """The start with the noise that discrete views are given.

    A discrete unit answers a field with its whole variance, not with its noise alone. Many of them with little noise
    would reinforce each other until they lock, so the more there are, the nearer their noise is to 1.
    """
    pairs = zip(start.noise, families, strict=True)
    return dataclasses.replace(
        start, noise=[x if f.quadratic else x ** np.prod(f.unit_shape) ** -0.5 for x, f in pairs]
    )


def start_loadings(
    view: Loadings, rows: int, offset: np.ndarray, scale: np.ndarray, a: np.ndarray, b: np.ndarray, noise: np.ndarray
) -> None:
    """Set one view's parameters from its loadings `a` and `b` and its noise, all in standard units.

    The bias of a yes/no or class view is left for `set_discrete_units`.
    """
    family = view.family
    if not view.learns_noise:
        a, b, scale = a * scale[:, None], b * scale[:, None], np.ones_like(scale)
    if not family.quadratic and family._midpoint is None:
        smoothed = as_parameter((rows * offset + 0.25) / (rows + 0.5)).reshape(family.shape)
        view.bias[...] = family.match(smoothed, as_parameter(scale**2).reshape(family.shape)).field.ravel()
    view.offset[...], view.scale[...] = as_parameter(offset), as_parameter(scale)
    view.log_noise[...] = as_parameter(np.log(np.maximum(noise - LEAST_NOISE, LEAST_NOISE)))
    # A trace of the random start stays, so that a factor with zero loadings can still learn.
    view.shared[...] = as_parameter(a + 0.01 * np.asarray(view.shared[...]))
    view.private[...] = as_parameter(b + 0.01 * np.asarray(view.private[...]))


def as_parameter(x: np.ndarray) -> jnp.ndarray:
    """On the device, in JAX's float type."""
    return jnp.asarray(np.asarray(x, jnp.result_type(float)))
