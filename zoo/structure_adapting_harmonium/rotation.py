"""The change of basis under which factors' loadings are most probable.

The likelihood is the same in every basis, so EM creeps along these directions. One optimisation over all bases, as in
Virtanen et al. (2012), replaces thousands of its steps.
"""

import numpy as np
import scipy.optimize

from mvh.zoo._linalg import matrix_power

_DEGREES_OF_FREEDOM = 3.0
_MOST_STEPS = 300
_COLUMNS_PER_ROW = 0.1
"""The most independent columns that a view counts as. With more, the prior would outweigh the factors' independence."""


def best_basis(
    loadings: np.ndarray,
    doubts: np.ndarray,
    widths: np.ndarray,
    weights: np.ndarray,
    moments: np.ndarray,
    n_rows: float,
    *,
    sparse: bool,
) -> np.ndarray:
    """Find the matrix T for which the factors `z @ T` have unit variance and the most probable loadings.

    Each factor's loadings in each view have a scale of their own, which favours factors that leave whole views alone.

    Args:
        loadings: (columns, factors), with the views one after another.
        doubts: (views,), the posterior variance of a loading, below which a scale can't be told from zero.
        widths: (views,), the number of columns in each.
        weights: (views,), how many independent columns each column counts as.
        moments: (factors, factors), the mean of zz' over the rows.
        n_rows: the number of rows. The prior of their factors penalises correlations.
        sparse: whether loadings have a Student's t distribution, which favours few large ones, or a Gaussian one.
    """
    k = len(moments)
    root = matrix_power(moments, 0.5)
    white = loadings @ root
    starts = np.cumsum(widths) - widths
    grams = np.stack([part.T @ part for part in np.split(white, starts[1:])]) / widths[:, None, None]
    weights = np.minimum(weights, _COLUMNS_PER_ROW * n_rows / widths)
    ceilings = (1.0 if sparse else 1e9) * np.einsum("mkk->m", grams)[:, None] / k + 1e-12
    counts = (weights * widths)[:, None]
    nu = _DEGREES_OF_FREEDOM
    column_weights = (nu + 1) * np.repeat(weights, widths)[:, None]
    volume = counts.sum() - n_rows

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        lengths = np.linalg.norm(flat.reshape(k, k), axis=0)
        basis = flat.reshape(k, k) / lengths
        dual = np.linalg.inv(basis).T
        products = grams @ dual
        own = np.sum(dual * products, axis=1)  # (views, factors)
        damping = ceilings / (own + ceilings)
        scales = own * damping + doubts[:, None]
        value = np.sum(counts * np.log(scales)) / 2
        by_scale = counts / scales
        by_dual = np.zeros((k, k))
        if sparse:
            rotated = white @ dual
            spreads = rotated**2 + np.repeat(scales, widths, axis=0)
            value = np.sum(column_weights * np.log(spreads)) / 2 - nu * value
            pulls = column_weights / spreads
            by_scale = np.add.reduceat(pulls, starts) - nu * by_scale
            by_dual = white.T @ (pulls * rotated)
        by_dual += np.sum((by_scale * damping**2)[:, None] * products, axis=0)
        by_basis = volume * dual - dual @ by_dual.T @ dual
        slope = (by_basis - basis * np.sum(basis * by_basis, axis=0)) / lengths
        return value + volume * np.linalg.slogdet(basis)[1], slope.ravel()

    start = root / np.linalg.norm(root, axis=0)
    options = {"maxiter": _MOST_STEPS, "ftol": 1e-10, "gtol": 1e-3}
    basis = scipy.optimize.minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=options).x.reshape(k, k)
    return np.linalg.solve(root, basis / np.linalg.norm(basis, axis=0))
