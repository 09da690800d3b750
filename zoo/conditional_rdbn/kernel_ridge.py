"""Fit a `KernelRidgeLayer` in closed form, with its kernel and penalty chosen by leave-one-out error."""

import dataclasses
import functools

import numpy as np
from flax import nnx
from sklearn.metrics.pairwise import euclidean_distances

from mvh.zoo._leave_one_out import GramSpectrum, left_out_residuals, members_by_size
from mvh.zoo._linalg import inverse
from mvh.zoo._search import tune
from mvh.zoo.factor_mixture.components import principal_components
from mvh.zoo.factor_mixture.scaling import as_parameter

_TUNING_ROWS = 800
_TUNING_TARGETS = 64
_PENALTIES = 10 ** np.arange(-3.5, 3.1, 0.25)
_GRIDS = {
    "whitening": (0.0, 0.25, 0.5, 0.75, 1.0),
    "dimensions": (4, 8, 16, 32, 64, 128, 256),
    "typical_distance": (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0),
    "smooth": (0.0, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The Matérn kernel `(1 + smooth * r) * exp(-r)`, where r is the distance between scaled principal components.

    Attributes:
        whitening: each component is divided by this power of its standard deviation.
        dimensions: the number of leading components that are used.
        typical_distance: the root mean square of r over pairs of rows, which acts as an inverse length scale.
        smooth: 0 for the Matérn kernel of order 1/2, and 1 for that of order 3/2.
    """

    whitening: float = 0.25
    dimensions: int = 128
    typical_distance: float = 2.0
    smooth: float = 1.0

    def scales(self, deviations: np.ndarray) -> np.ndarray:
        """Return the multiplier of each component, given their standard deviations in decreasing order."""
        scales = (deviations + 0.01 * deviations[0] + 1e-9) ** -self.whitening
        scales[self.dimensions :] = 0
        return scales * self.typical_distance / (np.sqrt(2) * np.linalg.norm(scales * deviations) + 1e-9)

    def gram(self, points: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of some rows of scaled components."""
        r = euclidean_distances(points)
        return (1 + self.smooth * r) * np.exp(-r)


def fit_kernel_ridge_layer(
    layer: nnx.Module, x: np.ndarray, y: np.ndarray, units: np.ndarray | None = None
) -> np.ndarray:
    """Fit a layer in place by kernel ridge regression. Each row becomes one of its landmarks.

    Args:
        layer: a `KernelRidgeLayer` with at least as many landmarks as there are rows.
        x: (rows, inputs), with no missing values.
        y: (rows, outputs), centred, with no missing values.
        units: (rows,), an integer shared by rows that are left out together. By default each is left out alone.

    Returns:
        (rows, outputs): each row's error when its unit is left out of the fit.
    """
    units = np.arange(len(x)) if units is None else units
    inputs = principal_components([x - x.mean(axis=0)])
    outputs = principal_components([y])
    deviations = np.sqrt(np.diag(inputs.covariance))
    tuning = np.random.default_rng(0).permutation(len(x))[:_TUNING_ROWS]
    kernel, penalty = _choose(inputs.scores[tuning], deviations, outputs.scores[tuning], units[tuning])

    projection = inputs.axes[0] * kernel.scales(deviations)
    landmarks = x @ projection
    output_scale = np.sqrt(outputs.covariance[0, 0]) + 1e-9
    targets = outputs.scores / output_scale
    precision = inverse(kernel.gram(landmarks) + penalty * np.eye(len(x)))
    weights = precision @ targets
    errors = left_out_residuals(precision, weights, units)
    fitted = {
        "projection": projection,
        "landmarks": landmarks,
        "in_use": np.ones(len(x)),
        "smooth": np.array(kernel.smooth),
        "weights": weights,
        "leave_out": penalty * weights - errors,  # The leave-one-out prediction less the in-sample one.
        "axes": output_scale * outputs.axes[0].T,
    }
    for name, value in fitted.items():
        variable = getattr(layer, name)
        full_size = np.zeros(variable.shape)
        full_size[tuple(map(slice, value.shape))] = value
        variable[...] = as_parameter(full_size)
    return y - (targets - errors) @ fitted["axes"]


def _choose(scores: np.ndarray, deviations: np.ndarray, y: np.ndarray, units: np.ndarray) -> tuple[Kernel, float]:
    """Choose the kernel by two rounds of coordinate descent. Each kernel is scored at its best penalty."""
    members = members_by_size(units)

    @functools.cache
    def errors_by_penalty(kernel: Kernel) -> list[float]:
        spectrum = GramSpectrum(kernel.gram(scores * kernel.scales(deviations)), np.float32)
        residuals = spectrum.left_out_residuals(y[:, :_TUNING_TARGETS], _PENALTIES, members)
        return [float(np.sum(residual**2)) for residual in residuals]

    best = Kernel()
    for name in [*_GRIDS] * 2:
        grid = _GRIDS[name]
        if name == "dimensions":  # Sizes from the number of components up to the default all give the same kernel.
            grid = tuple(size for size in grid if size < len(deviations) or size >= Kernel.dimensions)
        best = tune(lambda kernel: min(errors_by_penalty(kernel)), best, name, grid, tolerance=1e-3)
    return best, float(_PENALTIES[np.argmin(errors_by_penalty(best))])
