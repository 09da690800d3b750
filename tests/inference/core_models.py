"""Energies that are quadratic in their Gaussian blocks, and their distributions by enumeration and float64 algebra."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from mvh.families import Bernoulli, Binomial, Categorical, Gaussian
from tests.energies.helpers import B, C, Formula, G, N, grid, half

K = Categorical(1, classes=3)
CENTRES = np.array([[1.0, -1.0], [0.0, 0.5], [-1.0, 0.0]], "float32")


def factors(p, x, y, c, h):
    return half(x - p.w @ c - p.a * h - 1) + jnp.exp(p.b) @ (y - p.t[0] @ c) ** 2 + half(c) + half(h - p.b)


def mixture(p, x, tags, c, k):
    centre = k[0] @ CENTRES
    return half(x - p.w @ c) + half(c) - c @ centre + tags @ p.t[0] @ centre + p.a @ centre


def gated_emissions(p, x, counts, labels, h):
    return (1 + h) @ x**2 + x @ p.w @ h + 0.5 * counts @ p.t[0] @ h + jnp.einsum("ik,ikj,j", labels, p.t, h) + p.a @ h


def lateral(p, x, image, c, n):
    pixels = image.ravel()
    return half(x) + half(p.w @ x - c) + half(c) + half(pixels - 0.5 * c) + 0.3 * (x @ p.t[1] + c) @ n + p.a @ pixels


def self_interacting(p, x, tags, labels, c):
    return half(x - p.w @ c) + half(c) + 0.5 * (tags @ p.t[0] + jnp.einsum("ik,ikj", labels, p.t)) @ c + p.a @ tags


def apart(p, x, y, c, d, e):
    """The blocks that x touches are not next to each other, and y has a kink in a discrete block."""
    return half(x - p.w @ c - p.a * e) + half(c - 0.3 * d) + half(d) + half(e) + jnp.abs(p.b @ y - 0.2) * d.sum()


MODELS = {
    "factors": (factors, {"x": G, "y": G}, {"c": G, "h": G}),
    "mixture": (mixture, {"x": G, "tags": B}, {"c": G, "k": K}),
    "gated emissions": (gated_emissions, {"x": G, "counts": N, "labels": C}, {"h": B}),
    "lateral": (lateral, {"x": G, "image": Gaussian((1, 2))}, {"c": G, "n": Binomial(2, trials=2)}),
    "self-interacting": (self_interacting, {"x": G, "tags": B, "labels": C}, {"c": G}),
    "apart": (apart, {"x": G, "y": Bernoulli(2)}, {"c": G, "d": G, "e": G}),
}


@functools.cache
def reference(name):
    return Reference(Formula(*MODELS[name]))


class Reference:
    """For each joint state of the discrete blocks, the quadratic's coefficients from values of the energy alone."""

    def __init__(self, energy):
        self.energy, self.blocks = energy, energy.blocks
        self.real = [name for name, family in self.blocks.items() if isinstance(family, Gaussian)]
        grids = {name: grid(family) for name, family in self.blocks.items() if name not in self.real}
        numbers = np.array(list(itertools.product(*(range(len(values)) for values, _ in grids.values()))), int)
        self.listed = {name: values[numbers[:, i]] for i, (name, (values, _)) in enumerate(grids.items())}
        log_base = sum(weights[numbers[:, i]] for i, (_, weights) in enumerate(grids.values()))

        size = sum(self.blocks[name].size for name in self.real)
        axes = np.vstack([np.zeros(size), np.eye(size)])
        points = self.split((axes[:, None] + axes).reshape(-1, size))
        at_points = jax.vmap(lambda listed, real: energy.energy(listed | real), (None, 0))
        with jax.enable_x64():
            e = jax.jit(jax.vmap(at_points, (0, None), axis_size=len(numbers)))(self.listed, points)
        e = np.asarray(e).reshape(-1, size + 1, size + 1)
        self.precision = e[:, 1:, 1:] - e[:, 1:, :1] - e[:, :1, 1:] + e[:, :1, :1]
        self.field = e[:, 0, :1] - e[:, 0, 1:] + 0.5 * np.einsum("kii->ki", self.precision)
        self.constant = log_base - e[:, 0, 0]

    def split(self, flat):
        ends = np.cumsum([self.blocks[name].size for name in self.real])[:-1]
        parts = zip(self.real, np.split(flat, ends, axis=-1), strict=True)
        return {name: x.reshape(*x.shape[:-1], *self.blocks[name].shape) for name, x in parts}

    def given(self, state, free):
        """One example's log evidence, means and variances."""
        moves = np.concatenate([free[name].ravel() for name in self.real])
        fixed = np.where(moves, 0, np.concatenate([state[name].ravel() for name in self.real]))
        field, covariance = self.field - self.precision @ fixed, np.linalg.inv(self.precision[:, moves][:, :, moves])
        means, variances = np.tile(fixed, (len(field), 1)).astype(float), np.zeros(field.shape)
        means[:, moves] = np.einsum("kij,kj->ki", covariance, field[:, moves])
        variances[:, moves] = np.einsum("kii->ki", covariance)
        log_mass = self.constant + 0.5 * (self.field + field) @ fixed + 0.5 * (field * means)[:, moves].sum(1)
        log_mass += 0.5 * np.linalg.slogdet(2 * np.pi * covariance)[1]
        for name, values in self.listed.items():
            differs = (values != state[name]).reshape(len(values), *free[name].shape, -1).any(-1) & ~free[name]
            log_mass[differs.any(axis=tuple(range(1, differs.ndim)))] = -np.inf
        weights, values, own = special.softmax(log_mass), self.split(means) | self.listed, self.split(variances)
        mean = {name: np.tensordot(weights, x, 1) for name, x in values.items()}
        spread = {
            name: np.tensordot(weights, (x - mean[name]) ** 2 + own.get(name, 0), 1) for name, x in values.items()
        }
        return special.logsumexp(log_mass), mean, spread

    def examples(self, n, seed=0):
        """Random values and masks of free units. The first example is all free, and the second all fixed."""
        rng = np.random.default_rng(seed)
        rows = rng.integers(len(self.field), size=n)
        state = self.split(rng.normal(size=(n, self.field.shape[1])).astype("float32"))
        state |= {name: values[rows] for name, values in self.listed.items()}
        free = {name: rng.random((n, *family.unit_shape)) < 0.6 for name, family in self.blocks.items()}
        for mask in free.values():
            mask[0], mask[1] = True, False
        return state, free


def row(tree, i):
    return jax.tree.map(lambda x: np.asarray(x)[i], tree)


def assert_draws_match(draws, means, variances):
    """Five standard errors; for the variances, those of the draws' own squared deviations."""
    for name, x in draws.items():
        x, n = np.asarray(x, float), len(x)
        np.testing.assert_array_less(abs(x.mean(0) - means[name]), 5 * np.sqrt(variances[name] / n) + 1e-3)
        squares = (x - means[name]) ** 2
        np.testing.assert_array_less(abs(squares.mean(0) - variances[name]), 5 * squares.std(0) / np.sqrt(n) + 5 / n)
