"""The energy of a harmonium with Gaussian hidden units, parametrised so that it is always normalisable.

The parameters are those of a mixture of factor analysers with a tied covariance. With a mixture indicator k, shared
factors c and private factors h_m, view m is generated as

    k ~ softmax(logits),  c ~ N(centres[k], I),  h_m ~ N(0, I),  x_m ~ N(A_m c + B_m h_m, diag(noise_m)).

The weights of the harmonium that has the same distribution of x are computed from them. With D = diag(1 / noise), a
view's weights P on its private units and W on the shared units are

    P = D B chol(I + B'DB)^-T,   W = (D - PP') A L^-T,   L = chol(I + sum over views of A'(D - PP')A).

A view with a bounded family gets the same weights and a bias of its own. A Poisson view would make any Gaussian unit
improper, so it is coupled only to k, by one vector of log rates for each mixture component. So is a multinomial view,
whose rates are scaled to each row's total. Public names call a mixture component a "prototype".
"""

import functools
import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.scipy.linalg import solve_triangular

from mvh import Bernoulli, Categorical, Family, Gaussian, Multinomial, Poisson
from mvh.extend import Blocks, State, announce, quick_jit

PROTOTYPE = "prototype"
"""The zoo's name for the hidden block that holds the one-hot mixture indicator."""
MIN_NOISE = 1e-3
"""The lower bound on a column's noise variance, in standardised units."""


@jax.tree_util.register_static
class Coordinates(Gaussian):
    """Gaussian values whose scale says how much each one matters, so that an initialiser must not standardise them."""


def is_counts(family: Family) -> bool:
    """Whether a view holds unbounded counts, and so is coupled only to the mixture indicator."""
    return isinstance(family, Poisson | Multinomial)


def suits_factors(family: Family) -> bool:
    """Whether a view can be coupled to Gaussian hidden units."""
    return family.quadratic or (family._is_bounded and not family.has_fixed_total)


def n_classes(family: Family) -> int:
    """The number of classes of a block that is a single Bernoulli or categorical unit, and 0 for any other block."""
    if isinstance(family, Categorical):
        return family.classes if family.size == family.classes > 1 else 0
    return 2 if isinstance(family, Bernoulli) and family.size == 1 else 0


class Loadings(nnx.Module):
    """The parameters of one view that is coupled to the Gaussian factors.

    They act on the view's values after a fixed shift and scale, so that one learning rate suits every column.

    Args:
        family: the view's family.
        shared: (columns, shared factors), the initial loadings A.
        private: (columns, private factors), the initial loadings B.
    """

    def __init__(self, family: Family, shared: Array, private: Array) -> None:
        self.family = family
        self.offset = nnx.Variable(jnp.zeros(family.size))
        self.scale = nnx.Variable(jnp.ones(family.size))
        self.bias = nnx.Param(jnp.zeros(family.size))
        self.log_noise = nnx.Param(jnp.zeros(family.size))
        self.shared = nnx.Param(shared)
        self.private = nnx.Param(private)

    @property
    def learns_noise(self) -> bool:
        """False for a family whose variance is fixed at 1."""
        return getattr(self.family, "learn_variance", True)

    def noise(self) -> Array:
        """(columns,): each column's noise variance."""
        return jnp.exp(self.log_noise[...]) + MIN_NOISE if self.learns_noise else jnp.ones(self.family.size)

    def weights(self) -> tuple[Array, Array]:
        """The private weights P, (columns, private factors), and W L', (columns, shared factors).

        L depends on all the views, so the caller divides it out.
        """
        noise = self.noise()[:, None]
        a, b = self.shared[...], self.private[...]
        p = _whiten(b / noise, jnp.linalg.cholesky(jnp.eye(b.shape[1]) + b.T @ (b / noise)))
        return p, a / noise - p @ (p.T @ a)

    def standardise(self, values: Array) -> tuple[Array, Array]:
        """The vector that the weights multiply, (columns,), and the view's unary energy, for one example."""
        x = (values.ravel() - self.offset[...]) * (1 / self.scale[...])
        if not self.family.quadratic:
            return x, -self.bias[...] @ values.ravel()
        x -= self.bias[...]
        return x, 0.5 * jnp.sum(x**2 * (1 / self.noise()))


class Rates(nnx.Module):
    """The log rates of a count view: a base rate for each column, and each mixture component's deviation from it."""

    family: Family = Poisson(1)  # Older pickles lack this attribute.

    def __init__(self, family: Family, n_prototypes: int) -> None:
        self.family = family
        self.usual = nnx.Param(jnp.zeros(family.size))
        self.departures = nnx.Param(jnp.zeros((n_prototypes, family.size)))

    def __call__(self, counts: Array, indicator: Array) -> Array:
        """`-log p(counts | k)` for a one-hot mixture indicator, less the family's carrier measure."""
        log_rates = self.usual[...] + self.departures[...]
        if self.family.has_fixed_total:
            return -indicator @ (jax.nn.log_softmax(log_rates) @ counts.ravel())
        return indicator @ (jnp.exp(log_rates).sum(axis=1) - log_rates @ counts.ravel())


class Sides(nnx.Module):
    """The term that turns a block of Gaussian units into double ReLU units.

    It adds a kink at zero, and curvature on each side of zero. The added curvature is never negative, so the model
    stays normalisable. Both are initially 0.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self.kink = nnx.Param(jnp.zeros(family.size))
        if getattr(family, "learn_variance", False):
            self.curvatures = nnx.Param(jnp.zeros((2, family.size)))

    def __call__(self, x: Array, scale: Array | float = 1.0) -> Array:
        """The energy of one example of the block, whose values are first divided by `scale`."""
        sides = self.family._split_at_zero(x.ravel()) * (1 / scale)
        total = self.kink[...] @ (sides[0] - sides[1])
        if hasattr(self, "curvatures"):
            total += 0.5 * jnp.sum(jnp.abs(self.curvatures[...]) * sides**2)
        return total


class FactorMixture(nnx.Module):
    """Views coupled to Gaussian hidden units whose prior is a mixture: a mixture of factor analysers, as a harmonium.

    It is the whole energy of the blocks that it names, so they need no `Unary` terms, and it is normalisable whatever
    its parameters. Its initialiser is a cross-validated estimate. An energy that returns this term and nothing else
    usually takes no gradient steps; in any other the estimate is a warm start.

    Args:
        views: name -> family, for the visible blocks that it models.
        hidden: name -> family, for the energy's hidden blocks. It uses those that the next three arguments name.
        shared: the vector of Gaussian, truncated Gaussian or double ReLU units that all the views share.
        indicator: the single categorical unit that picks the mixture component, or None for no mixture.
        private: view -> a block like `shared` that is coupled to that view alone, for any of the views.
        label: a view that is one column of classes, to be coupled to the indicator alone. Each component then has its
            own class probabilities, and the estimate is tuned for classification.
        prune: whether the sizes of the hidden blocks are upper limits. The initialiser then uses as many factors and
            components as cross-validation favours. Other factors get no weight, and other components repeat those.
        rngs: the source of the small random initial loadings.

    Raises:
        ValueError: if a block is absent or unsuited to its role. Views of counts are coupled to the indicator alone,
            so they need one, and can have no private block.

    Example:
        >>> import mvh
        >>> from flax import nnx
        >>> class Clusters(mvh.Energy):
        ...     def __init__(self, views, *, rngs):
        ...         self.visible, self.hidden = views, {"z": mvh.Gaussian(8), "k": mvh.Categorical(1, classes=50)}
        ...         self.term = mvh.zoo.terms.FactorMixture(views, self.hidden, shared="z", indicator="k", rngs=rngs)
        ...
        ...     def energy(self, s):
        ...         return self.term(s)
        >>> Clusters({"x": mvh.Gaussian(5)}, rngs=nnx.Rngs(0)).term.centres.shape
        (50, 8)
    """

    # Older pickles lack these attributes, and name their blocks as the zoo does.
    sides: Mapping[str, Sides] = MappingProxyType({})
    indicator: str | None = PROTOTYPE
    label: str | None = None
    prune: bool = False
    _private: tuple[tuple[str, str], ...] | None = None

    def __init__(
        self,
        views: Mapping[str, Family],
        hidden: Mapping[str, Family],
        *,
        shared: str,
        indicator: str | None,
        private: Mapping[str, str] | None = None,
        label: str | None = None,
        prune: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        private = {} if private is None else private
        _check_hidden_blocks(views, hidden, shared, private, indicator)
        classes = 0 if label is None else _checked_classes(views, label, label in private, hidden.get(indicator or ""))
        views = {name: family for name, family in views.items() if name != label}
        for name, family in views.items():
            _check_can_be_coupled(name, family, indicator is not None, name in private)
        self.views = Blocks(views)
        self.shared = shared
        self.indicator = indicator
        self.label = label
        self.prune = bool(prune)
        self._private = tuple(private.items())
        self.units = tuple(name for name in hidden if name == shared or name in private.values())
        self.n_shared = hidden[shared].size
        self.n_private = tuple(hidden[private[name]].size if name in private else 0 for name in views)
        self.n_prototypes = 0 if indicator is None else hidden[indicator].size

        counts = [name for name, family in views.items() if is_counts(family)]
        n_private = {name: n for name, n in zip(views, self.n_private, strict=True) if name not in counts}
        shapes = [(views[name].size, width) for name, n in n_private.items() for width in (self.n_shared, n)]
        draws = iter(_small_draws(rngs.params(), (*shapes, (self.n_prototypes, self.n_shared))))
        self.loadings = nnx.Dict({name: Loadings(views[name], next(draws), next(draws)) for name in n_private})
        self.rates = nnx.Dict({name: Rates(views[name], self.n_prototypes) for name in counts})
        # A bias on a Gaussian hidden unit would be redundant with the views' own biases.
        biased = [name for name in self.units if not isinstance(hidden[name], Gaussian)]
        self.biases = nnx.Dict({name: nnx.Param(jnp.zeros(hidden[name].shape)) for name in biased})
        blocks = views | {name: hidden[name] for name in self.units}
        self.sides = nnx.Dict({name: Sides(family) for name, family in blocks.items() if family.is_piecewise_quadratic})
        if self.n_prototypes:
            self.centres = nnx.Param(next(draws))
            self.logits = nnx.Param(jnp.zeros(self.n_prototypes))
        if classes:
            self.odds = nnx.Param(jnp.zeros((self.n_prototypes, classes)))  # The logits of p(label | k).

    @property
    def private(self) -> dict[str, str]:
        """View -> its block of private factors, for the views that have one."""
        if self._private is None:
            return {name: f"private_{name}" for name, n in zip(self.views, self.n_private, strict=True) if n}
        return dict(self._private)

    @property
    def visible_names(self) -> tuple[str, ...]:
        """The views, and the label if there is one."""
        return (*self.views,) if self.label is None else (*self.views, self.label)

    @property
    def hidden_names(self) -> tuple[str, ...]:
        """The blocks of factors, and the indicator if there is one."""
        return (*self.units, str(self.indicator)) if self.n_prototypes else self.units

    def __call__(self, s: State) -> Array:
        """The energy of one example, given block name -> values for all the blocks that the term names."""
        announce(self, *(s[name] for name in (*self.visible_names, *self.hidden_names)))
        weights = {name: view.weights() for name, view in self.loadings.items()}
        information = sum(self.loadings[name].shared[...].T @ w for name, (_, w) in weights.items())
        lower = jnp.linalg.cholesky(jnp.eye(self.n_shared) + information)

        total = sum((0.5 * jnp.sum(s[name] ** 2) for name in self.units), jnp.zeros(()))
        total -= sum(bias[...] @ s[name] for name, bias in self.biases.items())
        for name, sides in self.sides.items():
            total += sides(s[name], self.loadings[name].scale[...] if name in self.loadings else 1.0)
        for name, (p, w) in weights.items():
            x, unary = self.loadings[name].standardise(s[name])
            total += unary - x @ _whiten(w, lower) @ s[self.shared]
            if p.size:
                total -= x @ p @ s[self.private[name]]
        if not self.n_prototypes:
            return total

        k = s[str(self.indicator)].ravel()
        centres = self.centres[...]
        unary = 0.5 * jnp.sum(centres**2, axis=1) - self.logits[...]
        total += k @ (unary - _whiten(centres, lower) @ s[self.shared])
        total += sum(rates(s[name], k) for name, rates in self.rates.items())
        if self.label is not None:  # Summing over a missing label leaves the energy of the other views unchanged.
            one_hot = s[self.label].ravel()
            if len(one_hot) != self.odds.shape[1]:  # The label is a Bernoulli unit.
                one_hot = jnp.concatenate([1 - one_hot, one_hot])
            total -= k @ jax.nn.log_softmax(self.odds[...]) @ one_hot
        return total


def _check_hidden_blocks(
    views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, private: Mapping[str, str], indicator: Any
) -> None:
    """Refuse a hidden block that is absent, has two roles, or is of the wrong family for its role."""
    if not isinstance(private, Mapping) or not private.keys() <= views.keys():
        raise ValueError(f"private must map some of the views {list(views)} to hidden blocks' names; got {private!r}.")
    roles = {"shared": shared} | {f"private[{view!r}]": name for view, name in private.items()}
    roles |= {} if indicator is None else {"indicator": indicator}
    for role, name in roles.items():
        if not isinstance(name, str) or name not in hidden:
            raise ValueError(f"{role} must be the name of one of the hidden blocks {list(hidden)}; got {name!r}.")
        family = hidden[name]
        if role == "indicator":
            if not isinstance(family, Categorical) or family.size != family.classes:
                raise ValueError(f"The indicator {name!r} is {family!r}. Make it mvh.Categorical(1, classes=n).")
        elif not (family.quadratic and family.has_energy and len(family.shape) == 1):
            raise ValueError(
                f"The block {name!r} is {family!r}, but {role} needs a vector of Gaussian, TruncatedGaussian or"
                " DoubleReLU units. Couple other units with mvh.Coupling."
            )
        elif [shared, *private.values()].count(name) > 1:
            raise ValueError(f"The block {name!r} is named twice in shared and private. Give each role its own block.")


def _checked_classes(views: Mapping[str, Family], label: str, has_private: bool, indicator: Family | None) -> int:
    """The number of the label's classes, once it is known that the label can be coupled to the indicator alone."""
    classes = n_classes(views[label]) if label in views else 0
    if not classes or len(views) < 2:
        raise ValueError(f"label must name a view that is one column of classes, beside others; got {label!r}.")
    if has_private or indicator is None or indicator.size < classes:
        raise ValueError(
            f"The label {label!r} is coupled only to the prototypes, which are the classes of the mixture indicator."
            f" Give at least {classes} of them, and give the label no private units."
        )
    return classes


def _check_can_be_coupled(name: str, family: Family, has_indicator: bool, has_private: bool) -> None:
    """Refuse a view that would have to be coupled to Gaussian units, and can't be."""
    if suits_factors(family) or (is_counts(family) and has_indicator and not has_private):
        return
    why = "they would grow with its total" if family.has_fixed_total else "no such model has a finite normaliser"
    counts = " Counts need a mixture indicator, and no private units." if is_counts(family) else ""
    raise ValueError(
        f"The {type(family).__name__} view {name!r} can't be coupled to unbounded hidden units: {why}.{counts}"
        " In a zoo model, leave hidden_family at its default or use 'bernoulli'; in an energy, use Bernoulli units."
    )


def _whiten(matrix: Array, lower: Array) -> Array:
    """`matrix @ inv(lower).T`, for a lower-triangular factor."""
    return matrix @ solve_triangular(lower, jnp.eye(len(lower)), lower=True).T if matrix.size else matrix


@functools.partial(quick_jit, static_argnums=1)
def _small_draws(key: Array, shapes: tuple[tuple[int, int], ...]) -> list[Array]:
    """Small uniform matrices of these shapes. They are cut from one draw, since every draw is slow to compile."""
    ends = list(itertools.accumulate(rows * columns for rows, columns in shapes))
    parts = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-0.02, maxval=0.02), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
