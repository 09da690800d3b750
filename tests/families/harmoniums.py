"""A small harmonium of any two families, and its joint distribution by brute force."""

import itertools

import jax
import numpy as np
from flax import nnx
from scipy import special, stats

import mvh

KEY = jax.random.key(0)


class Pair(mvh.Energy):
    """A view "x" and a hidden block "h" with random parameters, and any `extra` term."""

    def __init__(self, view, hidden, extra=None):
        self.visible, self.hidden, self.extra = {"x": view}, {"h": hidden}, extra
        self.x, self.h = mvh.Unary(view), mvh.Unary(hidden)
        self.link = mvh.Coupling(view, hidden, rngs=nnx.Rngs(0))

    def energy(self, s):
        return self.x(s["x"]) + self.h(s["h"]) + self.link(s["x"], s["h"]) + (self.extra(s) if self.extra else 0)


def pair(view, hidden, extra=None, scale=0.5):
    outline, rng = jax.eval_shape(lambda: Pair(view, hidden, extra)), np.random.default_rng(0)

    def draw(path, x):
        values = rng.normal(0, scale, x.shape).astype(np.float32)
        return jax.device_put(np.abs(values) if "offset" in str(path) or "least" in str(path) else values)

    return jax.tree.map_with_path(draw, outline)


@jax.jit
def _table(energy, xs, hs):
    return jax.vmap(lambda x: jax.vmap(lambda h: -energy.energy({"x": x, "h": h}))(hs))(xs)


def log_joint(energy, xs, hs, log_base=0.0):
    """(len(xs), len(hs)), unnormalised."""
    return np.asarray(_table(energy, xs, hs), float) + np.reshape(log_base, (-1, 1))


def product(values, n):
    return np.array(list(itertools.product(values, repeat=n)), np.float32)


def bags(n, total):
    """Every way to deal the total among n columns, and the log of its multinomial coefficient."""
    x = product(range(total + 1), n)
    x = x[x.sum(1) == total]
    return x, special.gammaln(total + 1) - special.gammaln(x.astype(float) + 1).sum(1)


def assert_follows(draws, states, probabilities):
    counts = (np.asarray(draws)[:, None] == states).all(-1).sum(0)
    assert counts.sum() == len(draws)
    common = probabilities * len(draws) >= 5
    observed, expected = (np.append(a[common], a[~common].sum() + 1e-9) for a in (counts, probabilities * len(draws)))
    assert stats.chisquare(observed, expected).pvalue > 1e-4
