"""Gaussian-process regression from latent points to one view, exact or through inducing points.

Throughout, `latent` is (rows, dimensions), and `y` is (rows, columns), centred and with no missing values.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from scipy.spatial.distance import cdist

_JITTER = 2e-4
"""This fraction of the signal variance is added to diagonals. It is enough for a Cholesky factorisation in float32."""


class Kernel(NamedTuple):
    """The trainable parameters of one view's radial basis function kernel.

    Attributes:
        log_length: the log of the length scale.
        log_signal: the log of the signal variance.
        log_noise: the log of the noise variance, before jitter.
        inducing: (points, dimensions), or None for an exact process.
    """

    log_length: Array
    log_signal: Array
    log_noise: Array
    inducing: Array | None

    @property
    def noise(self) -> Array:
        """The noise variance, with jitter."""
        return jnp.exp(self.log_noise) + _JITTER * (1 + jnp.exp(self.log_signal))

    def __call__(self, a: Array, b: Array) -> Array:
        """Return the noise-free covariance between two sets of points, (len(a), len(b))."""
        return jnp.exp(self.log_signal) * _correlation(a / jnp.exp(self.log_length), b / jnp.exp(self.log_length))


def _correlation(a: Array, b: Array) -> Array:
    """Return `exp(-|a_i - b_j|^2 / 2)`, as (..., rows of b), for `a` (..., dimensions) and `b` (rows, dimensions)."""
    return jnp.exp(a @ b.T - 0.5 * (a**2).sum(axis=-1, keepdims=True) - 0.5 * (b**2).sum(axis=-1))


def loss(kernel: Kernel, latent: Array, y: Array) -> Array:
    """Return the negative log marginal likelihood, `D/2 log|K| + 1/2 tr(K^-1 Y Y')`, without its constant.

    With inducing points it is the collapsed variational upper bound on that.
    """
    n_rows, n_columns = y.shape
    if kernel.inducing is None:
        return _exact_loss(kernel(latent, latent) + kernel.noise * jnp.eye(n_rows), y)
    identity = jnp.eye(len(kernel.inducing))
    signal = jnp.exp(kernel.log_signal)
    root = jnp.linalg.cholesky(kernel(kernel.inducing, kernel.inducing) + _JITTER * signal * identity)
    features = solve_triangular(root, identity, lower=True) @ kernel(kernel.inducing, latent) / jnp.sqrt(kernel.noise)
    inner = jnp.linalg.cholesky(identity + features @ features.T)
    explained = solve_triangular(inner, identity, lower=True) @ (features @ y)
    log_determinant = 2 * jnp.log(jnp.diag(inner)).sum() + n_rows * jnp.log(kernel.noise)
    trace_term = n_rows * signal / kernel.noise - (features**2).sum()
    return 0.5 * (n_columns * (log_determinant + trace_term) + ((y**2).sum() - (explained**2).sum()) / kernel.noise)


def _exact_loss_and_gradient(covariance: Array, y: Array) -> tuple[Array, Array]:
    """Return the exact loss, and its gradient with respect to the covariance."""
    root = jnp.linalg.cholesky(covariance)
    precision = cho_solve((root, True), jnp.eye(len(y)))
    weights = precision @ y
    value = y.shape[1] * jnp.log(jnp.diag(root)).sum() + 0.5 * (weights * y).sum()
    return value, 0.5 * (y.shape[1] * precision - weights @ weights.T)


@jax.custom_vjp
def _exact_loss(covariance: Array, y: Array) -> Array:
    """Return the exact loss, with `y` treated as a constant.

    Its gradient in closed form is several times cheaper than differentiating through the factorisation.
    """
    return _exact_loss_and_gradient(covariance, y)[0]


_exact_loss.defvjp(_exact_loss_and_gradient, lambda gradient, cotangent: (cotangent * gradient, None))


class Decoder(NamedTuple):
    """The predictive distribution of a view at any latent point.

    With r the correlations of that point with `points`, the mean is `r @ weights`, and the variance of every column is
    `top - |r @ root|^2`.

    Attributes:
        length: the length scale.
        points: (points, dimensions), the training or inducing points, divided by the length scale.
        weights: (points, columns).
        root: (points, points).
        top: the prior variance, signal plus noise.
        noise: the noise variance, which bounds the predictive variance from below.
    """

    length: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    root: np.ndarray
    top: np.ndarray
    noise: np.ndarray

    def __call__(self, latent: Array) -> tuple[Array, Array]:
        """Return the mean, (..., columns), and the variance, (..., 1), at points (..., dimensions)."""
        r = _correlation(latent / self.length, jnp.asarray(self.points))
        return r @ self.weights, jnp.maximum(self.top - ((r @ self.root) ** 2).sum(axis=-1, keepdims=True), self.noise)


def decoder(kernel: Kernel, latent: np.ndarray, y: np.ndarray) -> Decoder:
    """Condition the process on the training rows. The work is done in float64, and the result stored in float32."""
    length = np.exp(float(kernel.log_length))
    signal = np.exp(float(kernel.log_signal))
    noise = float(kernel.noise)
    points = np.asarray(latent if kernel.inducing is None else kernel.inducing, np.float64) / length
    identity = np.eye(len(points))
    prior = signal * np.exp(-0.5 * cdist(points, points, "sqeuclidean"))
    diagonal = noise if kernel.inducing is None else _JITTER * signal
    root = scipy.linalg.solve_triangular(np.linalg.cholesky(prior + diagonal * identity), identity, lower=True).T
    if kernel.inducing is None:
        weights = root @ (root.T @ y)
    else:
        features = signal * np.exp(-0.5 * cdist(latent / length, points, "sqeuclidean")) @ root
        values, vectors = np.linalg.eigh(features.T @ features)
        values = np.maximum(values, 0)
        weights = root @ (vectors / (values + noise)) @ (vectors.T @ (features.T @ y))
        root = root @ (vectors * np.sqrt(values / (values + noise)))
    fields = (length, points, signal * weights, signal * root, signal + noise, noise)
    return Decoder(*(np.asarray(field, np.float32) for field in fields))
