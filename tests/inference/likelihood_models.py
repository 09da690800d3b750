"""Small pairwise models, and their normalisers by brute force in NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import special

from mvh.energies.base import Energy
from mvh.families import Binomial, Categorical, Gaussian, Poisson, TruncatedGaussian


class Pairwise(Energy):
    """Random biases, unit precisions, and a random coupling for each pair of names; a name may pair with itself."""

    def __init__(self, visible, hidden, pairs, scale=0.5, seed=0):
        self.visible, self.hidden, self.pairs = visible, hidden, tuple(pairs)
        rng, blocks = np.random.default_rng(seed), self.blocks
        self.bias = nnx.Dict({name: parameter(rng.normal(0, 0.5, f.size)) for name, f in blocks.items()})
        self.weight = nnx.List([parameter(rng.normal(0, scale, (blocks[a].size, blocks[b].size))) for a, b in pairs])

    def energy(self, s):
        return self.formula({name: x.ravel() for name, x in s.items()}, lambda p: p[...])

    def formula(self, s, read):
        """The energy of flattened values, with any batch axes, in JAX or NumPy."""
        total = 0
        for name, family in self.blocks.items():
            total = total - s[name] @ read(self.bias[name])
            if family.quadratic:
                total = total + 0.5 * (s[name] ** 2).sum(-1)
        for (a, b), weight in zip(self.pairs, self.weight, strict=True):
            total = total - ((s[a] @ read(weight)) * s[b]).sum(-1)
        return total


def parameter(value):
    return nnx.Param(jnp.asarray(np.asarray(value, np.float32)))


def with_weights(model, *weights):
    model.weight = nnx.List([parameter(weight) for weight in weights])
    return model


def log_base(family, x):
    if isinstance(family, Binomial):
        return np.log(special.comb(family.trials, x))
    return -special.gammaln(x + 1) if isinstance(family, Poisson) else np.zeros(len(x))


def grid(family):
    """One unit's values, a row each, and their log weights: the base measure, or a quadrature rule."""
    if isinstance(family, Gaussian):
        x = np.arange(-9, 9.0, 0.75)
        return x[:, None], np.full(len(x), np.log(0.75))
    if isinstance(family, TruncatedGaussian):
        x, w = special.roots_legendre(24)
        return 5 * (x[:, None] + 1), np.log(5 * w)
    if isinstance(family, Categorical):
        return np.eye(family.classes), np.zeros(family.classes)
    x = np.arange(family.n_values or 40.0)
    return x[:, None], log_base(family, x)


def joint(model, values=None, observed=None):
    """Every state that agrees with one row's observed units, and the log of its unnormalised probability."""
    units = []
    for name, family in model.blocks.items():
        for i in range(np.prod(family.unit_shape)):
            if observed and name in observed and observed[name].flat[i]:
                x = values[name].reshape(observed[name].size, -1)[i : i + 1].astype(float)
                units.append((name, x, log_base(family, x[:, 0])))
            else:
                units.append((name, *grid(family)))
    index = np.indices([len(x) for _, x, _ in units]).reshape(len(units), -1)
    columns = itertools.groupby(zip(units, index, strict=True), lambda item: item[0][0])
    state = {name: np.hstack([x[i] for (_, x, _), i in group]) for name, group in columns}
    weights = sum(w[i] for (_, _, w), i in zip(units, index, strict=True))
    return state, weights - model.formula(state, lambda p: np.asarray(p[...], float))


def brute_force(model, values=None, observed=None):
    return special.logsumexp(joint(model, values, observed)[1])
