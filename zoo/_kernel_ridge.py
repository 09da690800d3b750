"""Solve a `KernelRidgeLayer` layer: kernel ridge regression, with its kernel and penalty chosen on rows that are left out."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from sklearn.metrics.pairwise import euclidean_distances

from mvh._folds import left_out_residuals, members_by_size
from mvh.zoo.factor_mixture.components import inverse, principal_components
from mvh.zoo.factor_mixture.scaling import as_parameter
from mvh.zoo.factor_mixture.validation import walk

_ROWS_TO_CHOOSE = 800
_PENALTIES = 10 ** np.arange(-3.5, 3.1, 0.25)
_GRIDS = {
    "whitening": (0.0, 0.25, 0.5, 0.75, 1.0),
    "dimensions": (4, 8, 16, 32, 64, 128, 256),
    "reach": (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0),
    "smooth": (0.0, 1.0),
}


class Kernel(NamedTuple):
    """`(1 + smooth r) exp(-r)`, of the distance r among the inputs' leading components."""

    whitening: float = 0.25
    """Each component is divided by this power of its deviation."""
    dimensions: int = 128
    reach: float = 2.0
    """The usual distance between two rows."""
    smooth: float = 1.0

    def scales(self, deviations: np.ndarray) -> np.ndarray:
        """What multiplies each component."""
        scales = (deviations + 0.01 * deviations[0] + 1e-9) ** -self.whitening
        scales[self.dimensions :] = 0
        return scales * self.reach / (np.sqrt(2) * np.linalg.norm(scales * deviations) + 1e-9)

    def gram(self, places: np.ndarray) -> np.ndarray:
        """Between all pairs of rows."""
        r = euclidean_distances(places)
        return (1 + self.smooth * r) * np.exp(-r)


def left_out_errors(vectors: np.ndarray, inverses: np.ndarray, projected: np.ndarray) -> np.ndarray:
    """The errors of kernel ridge regression on some units of rows of one size, each when it is left out of the fit.

    This is `left_out_residuals` from an eigendecomposition, so no penalty needs the whole inverse of the Gram matrix.

    Args:
        vectors: (units, size, components), the units' rows of the Gram matrix's eigenvectors.
        inverses: (components,), one over each eigenvalue plus the penalty.
        projected: (components, targets), the targets in the basis of the eigenvectors.

    Returns:
        (units, size, targets).
    """
    n_units, size, n_components = vectors.shape
    scaled = vectors * inverses
    weights = (scaled.reshape(-1, n_components) @ projected).reshape(n_units, size, -1)
    blocks = scaled @ vectors.mT
    return weights / blocks if size == 1 else np.linalg.solve(blocks, weights)


def start_radial(layer: Any, x: np.ndarray, y: np.ndarray, units: np.ndarray | None = None) -> np.ndarray:
    """Fit complete tables, with `y` centred and no more rows than landmarks.

    Returns each row's error when it is left out with the rest of its unit. By default each row is a unit of its own.
    """
    units = np.arange(len(x)) if units is None else units
    inputs, outputs = principal_components([x - x.mean(axis=0)]), principal_components([y])
    deviations, size = np.sqrt(np.diag(inputs.covariance)), np.sqrt(outputs.covariance[0, 0]) + 1e-9
    few = np.random.default_rng(0).permutation(len(x))[:_ROWS_TO_CHOOSE]
    kernel, penalty = _choose(inputs.scores[few], deviations, outputs.scores[few], units[few])
    projection, scores = inputs.axes[0] * kernel.scales(deviations), outputs.scores / size
    precision = inverse(kernel.gram(x @ projection) + penalty * np.eye(len(x)))
    weights = precision @ scores
    errors = left_out_residuals(precision, weights, units)
    found = {
        "projection": projection,
        "landmarks": x @ projection,
        "in_use": np.ones(len(x)),
        "smooth": np.array(kernel.smooth),
        "weights": weights,
        "leave_out": penalty * weights - errors,
        "axes": size * outputs.axes[0].T,
    }
    for name, value in found.items():
        variable, padded = getattr(layer, name), np.zeros(getattr(layer, name).shape)
        padded[tuple(map(slice, value.shape))] = value
        variable[...] = as_parameter(padded)
    return y - (scores - errors) @ found["axes"]


def _choose(scores: np.ndarray, deviations: np.ndarray, y: np.ndarray, units: np.ndarray) -> tuple[Kernel, float]:
    """One setting at a time, each for as long as the error falls. One decomposition serves for every penalty."""
    y = y[:, :64].astype(np.float32)
    members = members_by_size(units)

    @functools.cache
    def error(kernel: Kernel) -> tuple[float, float]:
        values, vectors = linalg.eigh(kernel.gram(scores * kernel.scales(deviations)), driver="evd")
        values, vectors = np.maximum(values, 0).astype(np.float32), vectors.astype(np.float32)
        turned, parts = vectors.T @ y, [vectors[rows] for rows in members]
        inverses = (1 / (values + np.float32(penalty)) for penalty in _PENALTIES)
        errors = [sum(np.sum(left_out_errors(part, w, turned) ** 2) for part in parts) for w in inverses]
        return float(min(errors)), float(_PENALTIES[np.argmin(errors)])

    best = Kernel()
    for name in [*_GRIDS] * 2:
        # Dimensions beyond the last component would all be the same kernel.
        grid = [v for v in _GRIDS[name] if name != "dimensions" or v < len(deviations) or v >= Kernel().dimensions]
        options = [best._replace(**{name: value}) for value in grid]  # type: ignore[arg-type]
        best = walk(lambda kernel: error(kernel)[0], options, options.index(best), 1e-3)
    return best, error(best)[1]
