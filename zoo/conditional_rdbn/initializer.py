"""The initialiser of a `Conditioning` term: standardised inputs, and a kernel ridge regression for each view."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from mvh import Energy, Gaussian
from mvh.extend import Encoded, TermInitializer, initializer_for, one_blas_thread
from mvh.zoo.conditional_rdbn.kernel_ridge import fit_kernel_ridge_layer
from mvh.zoo.conditional_rdbn.terms import Conditioning, Standardised, is_heavy_tailed
from mvh.zoo.factor_mixture.scaling import MIN_DISCRETE_SCALE, as_parameter


class ConditioningInitializer(TermInitializer):
    """For an energy that keeps its blocks' `Unary` terms in `own`."""

    def __call__(self, energy: Any, data: Encoded) -> None:
        initialize_conditioning(self.term_in(energy), energy.own, data)


@initializer_for.register
def _(term: Conditioning, energy: Energy, data: Encoded, target: tuple[str, ...]) -> ConditioningInitializer:
    return ConditioningInitializer(energy, term)


@one_blas_thread()
def initialize_conditioning(term: Conditioning, own: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """Set the term from rows with NaN for missing values, and the `own` terms of Gaussian views from its errors."""
    grouping = Encoded(data).grouping
    data = {name: np.asarray(x) for name, x in data.items()}
    means, variances = Encoded(data).marginals()
    inputs = {name: np.where(np.isnan(data[name]), means[name], data[name]) for name in term.given}
    x = _standardise(term.flat, inputs)
    for _, node in nnx.iter_graph(term.network):
        if isinstance(node, Standardised):
            _standardise(node, inputs)
    if hasattr(term.network, "initialize"):
        term.network.initialize(inputs)
    for name in (name for name in data if name in term.drives):
        drive = term.drives[name]
        y = (data[name] - means[name]).reshape(len(x), -1)
        variance = variances[name]
        known = np.flatnonzero(~np.isnan(y).all(axis=1))
        if name in term.radial and len(known) > 1:
            layer = term.radial[name]
            rows = known[np.linspace(0, len(known) - 1, min(len(known), layer.in_use.size)).astype(int)]
            units = grouping.take(rows).units_to_leave_out()
            errors = fit_kernel_ridge_layer(layer, x[rows], np.nan_to_num(y[rows]).astype(float), units)
            seen = ~np.isnan(y[rows])
            left = (np.sum(errors**2 * seen, axis=0) + variance.ravel()) / (seen.sum(axis=0) + 1)
            variance = left.reshape(variance.shape)
        drive.mean[...] = as_parameter(means[name])
        if isinstance(family := drive.family, Gaussian):
            drive.scale[...] = as_parameter(np.sqrt(variance) if family.learn_variance else np.ones(family.shape))
            own[name]._start(family.match(jnp.zeros(family.shape), jnp.ones(family.shape)))


def _standardise(layer: Standardised, data: Mapping[str, np.ndarray]) -> np.ndarray:
    """Set the layer's offset and scale from these rows, and return them standardised, as (rows, columns)."""
    blocks = layer.blocks.items()
    x = np.hstack([(np.log1p(data[n]) if is_heavy_tailed(f) else data[n]).reshape(-1, f.size) for n, f in blocks])
    floor = np.concatenate([np.full(f.size, MIN_DISCRETE_SCALE * f.discrete) for _, f in blocks])
    (offset,), (variance,) = (moment.values() for moment in Encoded({"x": x}).marginals())
    scale = np.maximum(np.sqrt(variance), floor)
    layer.offset[...], layer.scale[...] = as_parameter(offset), as_parameter(scale)
    return (x - offset) / scale
