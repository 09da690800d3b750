"""A table of awkward energies, and brute-force answers for them by enumeration and quadrature."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import special

from mvh.energies.base import Energy
from mvh.families import Bernoulli, Binomial, Categorical, Gaussian, Poisson, TruncatedGaussian


class Formula(Energy):
    """An energy from a function of (parameters, *blocks). `w` is (2, 2), `a` and `b` are (2,), `t` is (2, 2, 2)."""

    def __init__(self, function, visible, hidden=None, scale=0.5):
        self.function, self.visible, self.hidden = function, visible, hidden or {}
        rng = np.random.default_rng(0)
        for name, shape in {"w": (2, 2), "a": (2,), "b": (2,), "t": (2, 2, 2)}.items():
            setattr(self, name, nnx.Param(jnp.asarray((scale * rng.uniform(-2, 2, shape)).astype("float32"))))

    def energy(self, s):
        parameters = Parameters(self.w[...], self.a[...], self.b[...], self.t[...])
        return self.function(parameters, *(s[name] for name in self.blocks))


class Parameters(NamedTuple):
    w: jax.Array
    a: jax.Array
    b: jax.Array
    t: jax.Array


class Case(NamedTuple):
    """An energy of a view `x` and a hidden block `h`, with the kinds of their conditionals (i, g or - for generic)."""

    x: object
    h: object
    kinds: str
    function: Callable

    def build(self, scale=0.5):
        return Formula(self.function, {"x": self.x}, {"h": self.h}, scale)

    def kind(self, name):
        return {"i": "independent", "g": "gaussian", "-": "generic"}[self.kinds["xh".index(name)]]


@jax.custom_jvp
def lying_jvp(x):
    """The identity, with a wrong derivative."""
    return x


lying_jvp.defjvp(lambda primals, tangents: (primals[0], -3 * tangents[0]))


@jax.custom_vjp
def lying_vjp(x):
    """The identity, with a wrong derivative and no forward mode."""
    return x


lying_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (-3 * cotangent,))


def half(x):
    return 0.5 * jnp.sum(x**2)


def cubed_by_loop(x):
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, jnp.ones_like(x)))[1]


B, G, T, P = Bernoulli(2), Gaussian(2), TruncatedGaussian(2), Poisson(2)
N, C = Binomial(2, trials=3), Categorical(2, classes=2)
stop, index = jax.lax.stop_gradient, np.array([1, 0, 1])

CASES = {
    # Every family, in an everyday energy
    "bernoulli": Case(B, B, "ii", lambda p, x, h: x @ p.w @ h + p.a @ x + p.b @ h),
    "gaussian": Case(G, B, "i-", lambda p, x, h: jnp.sum((x - p.w @ h) ** 2 / (2 * jnp.exp(p.a)))),
    "truncated": Case(T, B, "ii", lambda p, x, h: jnp.square(x).sum() + jnp.einsum("i,ij,j", x, p.w, h)),
    "poisson": Case(P, N, "ii", lambda p, x, h: 0.3 * x @ p.w @ h + p.a @ x),
    "categorical": Case(C, B, "ii", lambda p, x, h: jnp.einsum("ik,ikj,j", x, p.t, h) + jnp.sum(p.w * x)),
    "gaussian hidden": Case(B, G, "ii", lambda p, x, h: h @ h + x @ p.w @ h),
    "truncated hidden": Case(N, T, "ii", lambda p, x, h: jnp.sum(h * h) + x @ p.w @ h),
    "poisson hidden": Case(B, P, "ii", lambda p, x, h: x @ p.w @ h),
    "categorical hidden": Case(G, C, "ii", lambda p, x, h: half(x) + jnp.einsum("j,ikj,ik", x, p.t, h)),
    # Squares
    "binary squares": Case(C, B, "ii", lambda p, x, h: jnp.sum(p.w * (x - h) ** 2) + p.b @ h**2.0),
    "poisson square": Case(P, B, "-i", lambda p, x, h: 0.05 * x @ x - x.sum() + 0.5 * x @ p.w @ h),
    "binomial square": Case(N, B, "-i", lambda p, x, h: p.a @ x**2 / 3 + x @ p.w @ h),
    "gated precision": Case(G, B, "i-", lambda p, x, h: jnp.exp(p.w @ h) @ (x - p.a) ** 2),
    "cube": Case(T, B, "-i", lambda p, x, h: jnp.sum(x**3) + x @ p.w @ h),
    "square of a square": Case(G, B, "-i", lambda p, x, h: jnp.sum((x * x) ** 2) / 4 + x @ p.w @ h),
    # Lateral couplings
    "lateral binary": Case(B, B, "-i", lambda p, x, h: 2 * x @ p.w @ x + x @ p.w @ h),
    "lateral gaussian": Case(G, B, "gi", lambda p, x, h: half(x) + half(p.w @ x) + x @ p.w @ h),
    "lateral truncated": Case(T, B, "-i", lambda p, x, h: half(x) + x.sum() ** 2 + x @ p.w @ h),
    "lateral categorical": Case(C, B, "-i", lambda p, x, h: 2 * x[0] @ p.w @ x[1] + x[0] @ h),
    "factor analysis": Case(B, G, "ig", lambda p, x, h: half(h) + half(x - 2 * p.w @ h)),
    "gated covariance": Case(B, G, "-g", lambda p, x, h: half(h) + half(x @ p.t @ h) + p.a @ h),
    "three-way": Case(B, B, "-i", lambda p, x, h: jnp.einsum("i,j,k,ijk", x, x, h, 2 * p.t)),
    # Kinks and networks
    "abs": Case(G, B, "-i", lambda p, x, h: 2 * jnp.abs(x).sum() + half(x) + x @ p.w @ h),
    "max": Case(B, B, "--", lambda p, x, h: 2 * jnp.max(p.w @ x + p.b * h)),
    "where on the block": Case(G, B, "-i", lambda p, x, h: jnp.where(x > 0, x**2, 0.5 * x**2).sum() + x @ p.w @ h),
    "where on the other": Case(G, B, "i-", lambda p, x, h: jnp.where(h > 0, (x - p.a) ** 2, x**2 / 2).sum()),
    "relu": Case(G, B, "-i", lambda p, x, h: half(x) + 2 * jax.nn.relu(p.w @ x) @ h),
    "network": Case(G, B, "-i", lambda p, x, h: half(x) + 2 * jnp.tanh(p.w @ jnp.tanh(p.w @ x + p.a)) @ h),
    "overflow": Case(G, B, "-i", lambda p, x, h: half(x) - jnp.log(1 + jnp.exp(p.w @ x)) @ h),
    "rounding": Case(N, B, "-i", lambda p, x, h: (x / 2).astype(int) @ p.w @ h),
    "quotient": Case(G, B, "i-", lambda p, x, h: jnp.sum((x - p.a) ** 2 / (1 + h))),
    # Rearrangements
    "reshape": Case(G, B, "ii", lambda p, x, h: (x.reshape(2, 1).T @ x[:, None])[0, 0] + x @ p.w @ h),
    "slices": Case(G, B, "ii", lambda p, x, h: x[0] * x[0] + jnp.sum(x[1:] * x[::-1][:1]) + x @ p.w @ h),
    "reversal": Case(G, B, "gi", lambda p, x, h: x @ x + 0.5 * x @ x[::-1] + x @ p.w @ h),
    "roll": Case(B, B, "-i", lambda p, x, h: x @ jnp.roll(x, 1) + x @ p.w @ h),
    "concatenate": Case(G, B, "ii", lambda p, x, h: half(jnp.concatenate([x - h, p.a * x, p.b * h]))),
    "gather": Case(G, B, "ii", lambda p, x, h: half(x[index] - h[index])),
    "gathered pairs": Case(G, B, "gi", lambda p, x, h: x @ x + x[index] @ x[1 - index] / 3 + x @ p.w @ h),
    "scatter": Case(G, B, "gi", lambda p, x, h: half(x.at[0].add(x[1] / 2)) + x @ p.w @ h),
    "cumsum": Case(G, B, "gi", lambda p, x, h: half(x) + half(jnp.cumsum(x)) + x @ p.w @ h),
    "convolution": Case(G, B, "gi", lambda p, x, h: half(x) + half(jnp.convolve(x, p.a)) + jnp.convolve(x, h)[1]),
    # Control flow and derivatives
    "nested jit": Case(G, B, "ii", lambda p, x, h: jax.jit(lambda x: jax.checkpoint(half)(x) + x @ p.w @ h)(x)),
    "scan": Case(B, G, "-i", lambda p, x, h: half(h) + jax.lax.scan(lambda c, v: (c * v + p.a, None), p.b, x)[0] @ h),
    "cond": Case(B, B, "--", lambda p, x, h: jax.lax.cond(x[0] > 0, lambda: p.a @ h, lambda: x @ p.w @ h)),
    "while": Case(T, B, "-i", lambda p, x, h: cubed_by_loop(x).sum() + x @ p.w @ h),
    "stop_gradient": Case(G, B, "-i", lambda p, x, h: 0.5 * x @ stop(x) + stop(x) @ stop(p.w) @ h),
    "custom_jvp": Case(G, B, "i-", lambda p, x, h: half(x - lying_jvp(p.w) @ lying_jvp(h))),
    "custom_vjp": Case(B, G, "-g", lambda p, x, h: half(h) + half(lying_vjp(x) - lying_vjp(p.w) @ h)),
    "custom_vjp on a real block": Case(G, B, "-i", lambda p, x, h: half(lying_vjp(x)) + x @ p.w @ h),
}


def grid(family):
    """All of a block's states (quadrature nodes if continuous), and the log of each one's weight and base measure."""
    if isinstance(family, Categorical):
        values, weights = np.eye(family.classes), np.zeros(family.classes)
    elif isinstance(family, Poisson):
        values = np.arange(40.0)
        weights = -special.gammaln(values + 1)
    elif family.discrete:
        values = np.arange(float(family.n_values))
        weights = np.log(special.comb(values[-1], values))
    else:
        nodes, widths = np.polynomial.legendre.leggauss(40)  # On (0, 10), and mirrored, so a kink at zero is harmless.
        values, weights = 5 * (nodes + 1), np.log(5 * widths)
        if isinstance(family, Gaussian):
            values, weights = np.r_[-values, values], np.r_[weights, weights]
    digits = np.array(list(itertools.product(range(len(values)), repeat=int(np.prod(family.unit_shape)))))
    return values[digits].reshape(-1, *family.shape).astype("float32"), weights[digits].sum(1)


class Joint:
    """A small model's whole distribution, from calls to `energy.energy` alone. Each block has one axis."""

    def __init__(self, energy):
        self.names = list(energy.blocks)
        grids = [grid(family) for family in energy.blocks.values()]
        self.values = {name: values for name, (values, _) in zip(self.names, grids, strict=True)}
        self.log_weights = {name: weights for name, (_, weights) in zip(self.names, grids, strict=True)}
        function = energy.energy
        for name in reversed(self.names):
            function = jax.vmap(function, ({other: 0 if other == name else None for other in self.names},))
        self.energies = np.asarray(jax.jit(function)(self.values), float)
        self.log_mass = functools.reduce(np.add.outer, self.log_weights.values()) - self.energies
        self.log_z = special.logsumexp(self.log_mass)
        self.probabilities = np.exp(self.log_mass - self.log_z)

    def marginal(self, name):
        """The probability of each of a block's states."""
        return self.probabilities.sum(tuple(i for i, other in enumerate(self.names) if other != name))

    def draw(self, n, seed=0):
        """Exact samples of the states' numbers, name -> (n,)."""
        flat = np.random.default_rng(seed).choice(self.probabilities.size, n, p=self.probabilities.ravel())
        return dict(zip(self.names, np.unravel_index(flat, self.probabilities.shape), strict=True))

    def state(self, numbers):
        return {name: self.values[name][rows] for name, rows in numbers.items()}

    def assert_sampled_by(self, state, where=None):
        """Compare the first and second moments of independent chains with the truth, given `where(states)` if any.

        A correct sampler fails a moment with probability 6e-7.
        """
        numbers = np.unravel_index(np.arange(self.probabilities.size), self.probabilities.shape)
        every = self.state(dict(zip(self.names, numbers, strict=True)))
        weights = self.probabilities.ravel() * (1 if where is None else where(every))
        weights /= weights.sum()
        exact, found = self._statistics(every), self._statistics(state)
        mean = weights @ exact
        error = np.sqrt(weights @ (exact - mean) ** 2 / len(found))
        np.testing.assert_array_less(np.abs(found.mean(0) - mean), 5 * error + 1e-3)

    def _statistics(self, state):
        flat = np.hstack([np.asarray(state[name], float).reshape(len(state[name]), -1) for name in self.names])
        i, j = np.triu_indices(flat.shape[1])
        return np.hstack([flat, flat[:, i] * flat[:, j]])


@functools.cache
def solved(case):
    """The energy of a case in the table, and its distribution."""
    energy = CASES[case].build()
    return energy, Joint(energy)
