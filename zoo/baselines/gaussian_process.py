"""Gaussian-process regression from latent points to one view, exact or through inducing points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from scipy.spatial.distance import cdist

_JITTER = 2e-4
"""Of the signal variance: enough for a float32 Cholesky factorisation."""


class Kernel(NamedTuple):
    """A view's radial basis function kernel, in logs, with its inducing points if it has any."""

    log_length: Array
    log_signal: Array
    log_noise: Array
    inducing: Array | None

    @property
    def noise(self) -> Array:
        return jnp.exp(self.log_noise) + _JITTER * (1 + jnp.exp(self.log_signal))

    def __call__(self, a: Array, b: Array) -> Array:
        return jnp.exp(self.log_signal) * correlation(a / jnp.exp(self.log_length), b / jnp.exp(self.log_length))


def correlation(a: Array, b: Array) -> Array:
    """exp(-|a - b|^2 / 2) between rows."""
    return jnp.exp(a @ b.T - 0.5 * (a**2).sum(axis=-1, keepdims=True) - 0.5 * (b**2).sum(axis=-1))


def loss(kernel: Kernel, latent: Array, y: Array) -> Array:
    """D/2 log|K| + 1/2 tr(K^-1 Y Y'), or with inducing points a variational upper bound on it."""
    n, width = y.shape
    if kernel.inducing is None:
        return _exact_loss(kernel(latent, latent) + kernel.noise * jnp.eye(n), y)
    identity, signal = jnp.eye(len(kernel.inducing)), jnp.exp(kernel.log_signal)
    root = jnp.linalg.cholesky(kernel(kernel.inducing, kernel.inducing) + _JITTER * signal * identity)
    features = solve_triangular(root, identity, lower=True) @ kernel(kernel.inducing, latent) / jnp.sqrt(kernel.noise)
    inner = jnp.linalg.cholesky(identity + features @ features.T)
    explained = solve_triangular(inner, identity, lower=True) @ (features @ y)
    log_determinant = 2 * jnp.log(jnp.diag(inner)).sum() + n * jnp.log(kernel.noise)
    missed = n * signal / kernel.noise - (features**2).sum()
    return 0.5 * (width * (log_determinant + missed) + ((y**2).sum() - (explained**2).sum()) / kernel.noise)


def _exact_loss_and_slope(covariance: Array, y: Array) -> tuple[Array, Array]:
    root = jnp.linalg.cholesky(covariance)
    inverse = cho_solve((root, True), jnp.eye(len(y)))
    weights = inverse @ y
    value = y.shape[1] * jnp.log(jnp.diag(root)).sum() + 0.5 * (weights * y).sum()
    return value, 0.5 * (y.shape[1] * inverse - weights @ weights.T)


@jax.custom_vjp
def _exact_loss(covariance: Array, y: Array) -> Array:
    """The gradient in closed form is several times cheaper than differentiating the factorisation. `y` is constant."""
    return _exact_loss_and_slope(covariance, y)[0]


_exact_loss.defvjp(_exact_loss_and_slope, lambda slope, cotangent: (cotangent * slope, None))


class Decoder(NamedTuple):
    """The predictive law. With r the correlations to `points`: mean r @ weights, variance top - |r @ root|^2."""

    length: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    root: np.ndarray
    top: np.ndarray
    noise: np.ndarray

    def __call__(self, latent: Array) -> tuple[Array, Array]:
        r = correlation(latent / self.length, jnp.asarray(self.points))
        return r @ self.weights, jnp.maximum(self.top - ((r @ self.root) ** 2).sum(axis=-1, keepdims=True), self.noise)


def decoder(kernel: Kernel, latent: np.ndarray, y: np.ndarray) -> Decoder:
    """Condition the process on the training rows, in float64."""
    length, signal, noise = np.exp(float(kernel.log_length)), np.exp(float(kernel.log_signal)), float(kernel.noise)
    points = np.asarray(latent if kernel.inducing is None else kernel.inducing, np.float64) / length
    identity, prior = np.eye(len(points)), signal * np.exp(-0.5 * cdist(points, points, "sqeuclidean"))
    extra = noise if kernel.inducing is None else _JITTER * signal
    root = scipy.linalg.solve_triangular(np.linalg.cholesky(prior + extra * identity), identity, lower=True).T
    if kernel.inducing is None:
        weights = root @ (root.T @ y)
    else:
        features = signal * np.exp(-0.5 * cdist(latent / length, points, "sqeuclidean")) @ root
        values, vectors = np.linalg.eigh(features.T @ features)
        values = np.maximum(values, 0)
        weights = root @ (vectors / (values + noise)) @ (vectors.T @ (features.T @ y))
        root = root @ (vectors * np.sqrt(values / (values + noise)))
    parts = length, points, signal * weights, signal * root, signal + noise, noise
    return Decoder(*(np.asarray(part, np.float32) for part in parts))
