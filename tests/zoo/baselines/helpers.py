"""Data for the baselines' tests."""

import numpy as np


def linear_views(n, widths=(6, 5), *, n_shared=2, noise=0.3, seed=0):
    """Views a, b, ... with shared factors and one private factor each, and the factors."""
    rng = np.random.default_rng(seed)
    z = rng.standard_normal((n, n_shared + len(widths)))
    views = {}
    for i, width in enumerate(widths):
        own = z[:, [*range(n_shared), n_shared + i]]
        values = own @ rng.standard_normal((n_shared + 1, width)) + noise * rng.standard_normal((n, width))
        views["abcd"[i]] = values.astype(np.float32).astype(np.float64)
    return views, z


def curved_views(n, seed=0):
    """Two views of a position on a line. The second is no linear function of the first."""
    rng = np.random.default_rng(seed)
    t = rng.uniform(-1, 1, (n, 1))
    a = t * np.array([1.0, -2.0, 0.5, 1.5]) + 0.03 * rng.standard_normal((n, 4))
    return {"a": a, "b": np.cos(t * np.array([3.0, 4.0, 5.0])) + 0.03 * rng.standard_normal((n, 3))}


def rows(views, which):
    return {name: values[which] for name, values in views.items()}


def with_missing(views, fraction, seed=0):
    rng = np.random.default_rng(seed)
    return {name: np.where(rng.random(values.shape) < fraction, np.nan, values) for name, values in views.items()}


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))
