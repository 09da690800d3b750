"""The term that makes a Gaussian unit a double ReLU without endangering the normaliser.

A harmonium with Gaussian hidden units, parametrised so that it is normalisable whatever its parameters.

The parameters are those of a mixture of factor analysers with one covariance,

    k ~ softmax(logits),  c ~ N(centres[k], I),  h_m ~ N(0, I),  x_m ~ N(A_m c + B_m h_m, diag(noise_m)),

and the weights of the harmonium with the same law of x are computed from them. With D = diag(1 / noise),

    P = D B chol(I + B'DB)^-T,   W = (D - PP') A L^-T,   L = chol(I + sum over views of A'(D - PP')A).

A view with a bounded family gets the same weights and a bias of its own. A Poisson view would make any Gaussian unit
improper, so it is coupled to the prototype k alone, by one vector of log rates for each. So is a multinomial view,
whose rates are scaled to each row's total.

Factors whose prototypes also carry a class label.
"""

import functools
import itertools
from collections.abc import Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.terms import announce, whiten
from mvh.families import Bernoulli, Categorical, Family, Gaussian, Multinomial, Poisson


class Sides(nnx.Module):
    """A kink at zero and more curvature on each side, never less. Both start at 0."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.kink = nnx.Param(jnp.zeros(family.size))
        if getattr(family, "learn_variance", False):
            self.curvatures = nnx.Param(jnp.zeros((2, family.size)))

    def __call__(self, x: Array, scale: Array | float = 1.0) -> Array:
        sides = self.family._sides(x.ravel()) * (1 / scale)
        total = self.kink[...] @ (sides[0] - sides[1])
        return total + 0.5 * jnp.sum(jnp.abs(self.curvatures[...]) * sides**2) if hasattr(self, "curvatures") else total


PROTOTYPE = "prototype"
LEAST_NOISE = 1e-3


def is_counts(family: Family) -> bool:
    """Whether a view is coupled to the prototype alone."""
    return isinstance(family, Poisson | Multinomial)


def suits_factors(family: Family) -> bool:
    """Whether a view can be coupled to Gaussian units."""
    return family.quadratic or (family._bounded and not family._has_fixed_total)


class Loadings(nnx.Module):
    """One view's parameters. They act on its values after a fixed shift and scale, so that one step size suits all."""

    def __init__(self, family: Family, shared: Array, private: Array) -> None:
        self.family = family
        self.offset, self.scale = nnx.Variable(jnp.zeros(family.size)), nnx.Variable(jnp.ones(family.size))
        self.bias, self.log_noise = nnx.Param(jnp.zeros(family.size)), nnx.Param(jnp.zeros(family.size))
        self.shared, self.private = nnx.Param(shared), nnx.Param(private)

    @property
    def learns_noise(self) -> bool:
        """False for a family whose variance is fixed at 1."""
        return getattr(self.family, "learn_variance", True)

    def noise(self) -> Array:
        """Each column's own variance."""
        return jnp.exp(self.log_noise[...]) + LEAST_NOISE if self.learns_noise else jnp.ones(self.family.size)

    def weights(self) -> tuple[Array, Array]:
        """P, and W before it is whitened by L."""
        noise, a, b = self.noise()[:, None], self.shared[...], self.private[...]
        p = whiten(b / noise, jnp.linalg.cholesky(jnp.eye(b.shape[1]) + b.T @ (b / noise)))
        return p, a / noise - p @ (p.T @ a)

    def standardise(self, values: Array) -> tuple[Array, Array]:
        """The vector that the weights multiply, and the view's own energy."""
        x = (values.ravel() - self.offset[...]) * (1 / self.scale[...])
        if not self.family.quadratic:
            return x, -self.bias[...] @ values.ravel()
        x -= self.bias[...]
        return x, 0.5 * jnp.sum(x**2 * (1 / self.noise()))


class Rates(nnx.Module):
    """A count view's log rates: its usual ones, and each prototype's departure from them."""

    family: Family = Poisson(1)  # Older pickles lack it.

    def __init__(self, family: Family, n_prototypes: int) -> None:
        self.family = family
        self.usual = nnx.Param(jnp.zeros(family.size))
        self.departures = nnx.Param(jnp.zeros((n_prototypes, family.size)))

    def __call__(self, counts: Array, prototype: Array) -> Array:
        log_rates = self.usual[...] + self.departures[...]
        if self.family._has_fixed_total:
            return -prototype @ (jax.nn.log_softmax(log_rates) @ counts.ravel())
        return prototype @ (jnp.exp(log_rates).sum(axis=1) - log_rates @ counts.ravel())


class FactorMixture(nnx.Module):
    """The whole energy of some views, one shared block, their `private_<view>` blocks and an optional prototype."""

    sides: Mapping[str, Sides] = MappingProxyType({})  # Older pickles lack it.

    def __init__(self, views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, *, rngs: nnx.Rngs):
        self.views, self.shared, self.n_shared = Blocks(views), shared, hidden[shared].size
        self.n_prototypes = hidden[PROTOTYPE].size if PROTOTYPE in hidden else 0
        counts = [name for name, family in views.items() if is_counts(family)]
        self.n_private = tuple(hidden[key].size if (key := f"private_{name}") in hidden else 0 for name in views)
        for name, family in views.items():
            on_prototypes = name in counts and self.n_prototypes and f"private_{name}" not in hidden
            if not (on_prototypes or suits_factors(family)):
                why = (
                    "they would grow with its total"
                    if family._has_fixed_total
                    else "no such model has a finite normaliser"
                )
                raise ValueError(
                    f"The {type(family).__name__} view {name!r} can't be coupled to unbounded hidden units: {why}."
                    " Leave hidden_family at its default, or use 'bernoulli'."
                )
        private = {name: n for name, n in zip(views, self.n_private, strict=True) if name not in counts}
        shapes = [(views[name].size, width) for name, n in private.items() for width in (self.n_shared, n)]
        random = iter(_small_draws(rngs.params(), (*shapes, (self.n_prototypes, self.n_shared))))
        self.loadings = nnx.Dict({name: Loadings(views[name], next(random), next(random)) for name in private})
        self.rates = nnx.Dict({name: Rates(views[name], self.n_prototypes) for name in counts})
        self.units = tuple(name for name in hidden if name != PROTOTYPE)
        # A Gaussian unit's bias would only repeat the views' own.
        self.biases = nnx.Dict(
            {n: nnx.Param(jnp.zeros(hidden[n].shape)) for n in self.units if not isinstance(hidden[n], Gaussian)}
        )
        self.sides = nnx.Dict(
            {name: Sides(family) for name, family in {**views, **hidden}.items() if family._is_piecewise_quadratic}
        )
        if self.n_prototypes:
            self.centres = nnx.Param(next(random))
            self.logits = nnx.Param(jnp.zeros(self.n_prototypes))

    def __call__(self, s: State) -> Array:
        announce(self, *(s[name] for name in self.views))
        weights = {name: view.weights() for name, view in self.loadings.items()}
        information = sum(self.loadings[name].shared[...].T @ w for name, (_, w) in weights.items())
        root = jnp.linalg.cholesky(jnp.eye(self.n_shared) + information)

        total = sum((0.5 * jnp.sum(s[name] ** 2) for name in self.units), jnp.zeros(()))
        total -= sum(bias[...] @ s[name] for name, bias in self.biases.items())
        for name, sides in self.sides.items():
            total += sides(s[name], self.loadings[name].scale[...] if name in self.loadings else 1.0)
        for name, (p, w) in weights.items():
            x, own = self.loadings[name].standardise(s[name])
            total += own - x @ whiten(w, root) @ s[self.shared]
            if p.size:
                total -= x @ p @ s[f"private_{name}"]
        if self.n_prototypes:
            k, centres = s[PROTOTYPE].ravel(), self.centres[...]
            total += k @ (0.5 * jnp.sum(centres**2, axis=1) - self.logits[...] - whiten(centres, root) @ s[self.shared])
            total += sum(rates(s[name], k) for name, rates in self.rates.items())
        return total


@functools.partial(jax.jit, static_argnums=1)
def _small_draws(key: Array, shapes: tuple[tuple[int, int], ...]) -> list[Array]:
    """Cut from one draw, since each call of the random-number generator takes long to compile."""
    ends = list(itertools.accumulate(rows * columns for rows, columns in shapes))
    parts = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-0.02, maxval=0.02), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def n_classes(family: Family) -> int:
    """The number of classes of a block that is a single yes/no or categorical unit, and 0 for any other block."""
    if isinstance(family, Categorical):
        return family.classes if family.size == family.classes > 1 else 0
    return 2 if isinstance(family, Bernoulli) and family.size == 1 else 0


class LabelledFactorMixture(FactorMixture):
    """`FactorMixture` of the other views, less `log p(label | k)`: each prototype k has its own chances of the classes.

    The label touches nothing but k, whose states are listed, so it is inferred exactly wherever k is. Summing over a
    missing label leaves the energy of the other views as it was.
    """

    def __init__(
        self, views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, label: str, *, rngs: nnx.Rngs
    ) -> None:
        if label not in views or not n_classes(views[label]) or len(views) < 2:
            raise ValueError(f"label must name a view that is one column of classes, beside others; got {label!r}.")
        if PROTOTYPE not in hidden or f"private_{label}" in hidden:
            raise ValueError(f"The label {label!r} hangs on prototypes alone: give n_prototypes, and it no n_private.")
        super().__init__({name: f for name, f in views.items() if name != label}, hidden, shared, rngs=rngs)
        self.label = label
        self.odds = nnx.Param(jnp.zeros((self.n_prototypes, n_classes(views[label]))))

    def __call__(self, s: State) -> Array:
        y = s[self.label].ravel()
        y = y if len(y) == self.odds.shape[1] else jnp.concatenate([1 - y, y])
        return super().__call__(s) - s[PROTOTYPE].ravel() @ jax.nn.log_softmax(self.odds[...]) @ y


@jax.tree_util.register_static
class Coordinates(Gaussian):
    """Gaussian values whose scale says how much each matters, so that a start must not standardise them."""
