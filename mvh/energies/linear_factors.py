"""A term in which Gaussian factors give every column a linear predictor, as in a generalised linear latent model.

With standard normal factors u and covariates c, column d of a view has the predictor

    bias_d + effects_d . c + loadings_d . u + log size,

which is the mean of a Gaussian column, the log of the mean of a count, and the field of any other unit. Only views of
counts have a size. It is linear in the shared factors and in factors of its own, so the sizes of a row's views may be
correlated with each other and with the shared factors.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, State
from mvh.energies.terms import Unary, announce
from mvh.families import Family, Gaussian, NegativeBinomial

_MOST_PRODUCTS = 2**28
"""Inference holds the product of each pair of a column's loadings. This is the most of those, over all columns."""


class LinearParameters(NamedTuple):
    """The parameters of a `LinearFactors` term as matrices, with all views side by side and all factors too."""

    loadings: Array
    """(columns, factors), without the part that a view's size adds to each of its columns."""
    sizes: Array
    """(sized views, factors), the loadings of each view's log size."""
    effects: Array
    """(columns, 1 + covariates), the bias first."""
    spreads: Array
    """(columns,): a Gaussian column's noise variance, another's learned option such as a concentration, or 1."""


class Layout(NamedTuple):
    """Which columns and factors of `LinearParameters` belong to which blocks. It is hashable."""

    views: Blocks
    factors: Blocks
    sized: tuple[str, ...]
    """The views that have a size."""

    @property
    def columns(self) -> dict[str, slice]:
        """View -> its columns."""
        return _spans(self.views)

    @property
    def spans(self) -> dict[str, slice]:
        """Hidden block -> its factors."""
        return _spans(self.factors)

    def total_loadings(self, parameters: LinearParameters) -> Array:
        """(columns, factors): the slope of each predictor in each factor, through the sizes too."""
        parts = {name: parameters.loadings[span] for name, span in self.columns.items()}
        return jnp.vstack(
            list((parts | {n: parts[n] + parameters.sizes[i] for i, n in enumerate(self.sized)}).values())
        )


def suits_linear_factors(family: Family) -> bool:
    """Whether every real number is a predictor of these units, and they are independent given their predictors."""
    if isinstance(family, Gaussian | NegativeBinomial):
        return True
    return family.has_energy and not (family.quadratic or family.has_fixed_total or family._has_field_bounds)


def has_size(family: Family) -> bool:
    """Whether a view holds unbounded counts, which scale with each row's size."""
    return family.discrete and family.n_values is None


class LinearFactors(nnx.Module):
    """Views of any mix of families, whose columns are generalised linear models of shared and private factors.

    It is the whole energy of the blocks that it names, so they need no `Unary` terms, and it is normalisable whatever
    its parameters. Its initialiser is a variational estimate. An energy that returns this term and nothing else takes
    no gradient steps, and its posterior is a Gaussian one for each row, which is exact if the views are Gaussian.

    Args:
        views: name -> family, for the visible blocks that it models: Gaussian units, counts, or units of finitely
            many values.
        hidden: name -> family, for the energy's hidden blocks. It uses those that the next three arguments name.
        shared: the vector of Gaussian units that all the views share.
        private: view -> a block like `shared` that acts on that view alone, for any of the views.
        size: a block of one Gaussian unit for each view of counts. It gives each row a size factor in each of those
            views, such as its sequencing depth.
        covariates: name -> family, for inputs of the energy that have a linear effect on every predictor.
        rngs: the source of the small random initial loadings.

    Raises:
        ValueError: if a block is absent or unsuited to its role.

    Examples:
        >>> import mvh
        >>> class Counts(mvh.Energy):
        ...     def __init__(self, views, *, rngs):
        ...         self.visible, self.hidden = views, {"z": mvh.Gaussian(2), "depth": mvh.Gaussian(1)}
        ...         self.term = LinearFactors(views, self.hidden, shared="z", size="depth", rngs=rngs)
        ...
        ...     def energy(self, s):
        ...         return self.term(s)
        >>> Counts({"x": mvh.NegativeBinomial(5)}, rngs=nnx.Rngs(0)).term.parameters().loadings.shape
        (5, 3)
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        hidden: Mapping[str, Family],
        *,
        shared: str,
        private: Mapping[str, str] | None = None,
        size: str | None = None,
        covariates: Mapping[str, Family] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        private = {} if private is None else private
        _check_roles(views, hidden, shared, private, size)
        self.views = Blocks(views)
        self.hidden = Blocks({name: hidden[name] for name in (shared, *private.values(), size) if name is not None})
        self.covariates = Blocks(covariates or {})
        self.shared = shared
        self.private = tuple(private.items())
        self.size = size
        self.own = nnx.Dict({name: Unary(family) for name, family in views.items()})

        # A NumPy generator draws the matrices, since each of JAX's draws is slow to compile.
        key = rngs.params()
        seed = 0 if isinstance(key, jax.core.Tracer) else np.asarray(jax.random.key_data(key)).tolist()
        rng = np.random.default_rng(seed)

        def small(name: str, block: str) -> nnx.Param:
            return nnx.Param(_as_array(rng.normal(0, 0.01, (views[name].size, hidden[block].size))))

        self.to_shared = nnx.Dict({name: small(name, shared) for name in views})
        self.to_private = nnx.Dict({name: small(name, block) for name, block in private.items()})
        self.scales = nnx.Dict({name: nnx.Variable(_as_array(np.ones(f.size))) for name, f in self.hidden.items()})
        """Hidden block -> its units' standard deviations. A factor is its unit divided by that."""
        width = sum(family.size for family in self.covariates.values())
        self.effects = nnx.Dict({n: nnx.Param(_as_array(np.zeros((f.size, width)))) for n, f in views.items() if width})
        if size is not None:
            n = hidden[size].size
            self.to_size = nnx.Param(_as_array(np.c_[np.zeros((n, hidden[shared].size)), 0.3 * np.eye(n)]))

    @property
    def layout(self) -> Layout:
        """The order of the columns and of the factors in `parameters`."""
        sized = tuple(name for name, family in self.views.items() if self.size is not None and has_size(family))
        return Layout(self.views, self.hidden, sized)

    def shared_loadings(self, name: str) -> Array:
        """A view's loadings on the shared factors, (columns, shared factors). A subclass may constrain them."""
        return self.to_shared[name][...]

    def __call__(self, s: State) -> Array:
        """The energy of one example, given block name -> values for all the blocks that the term names."""
        announce(self, *(s[name] for name in self.views | self.hidden | self.covariates))
        s = s | {name: s[name] * (1 / self.scales[name][...]) for name in self.hidden}
        total = sum((0.5 * jnp.sum(s[name] ** 2) for name in self.hidden), jnp.zeros(()))
        private, sized = dict(self.private), self.layout.sized
        for name in self.views:
            own = self.own[name]
            announce(own, s[name])  # So that it lends its block any learned option.
            predictor = _bias(own)[...].ravel() + self.shared_loadings(name) @ s[self.shared]
            if name in private:
                predictor += self.to_private[name][...] @ s[private[name]]
            if name in sized:
                predictor += self.to_size[sized.index(name)] @ jnp.concatenate([s[self.shared], s[str(self.size)]])
            if self.covariates:
                predictor += self.effects[name][...] @ jnp.concatenate([s[block].ravel() for block in self.covariates])
            family = own._learned_family()
            predictor = predictor.reshape(family.shape)
            if family.quadratic:
                total += 0.5 * jnp.sum((s[name] - predictor) ** 2 * (1 / own._variance()))
            else:
                natural = family._from_predictor(predictor)
                total += family.log_partition(natural).sum() - jnp.sum(s[name] * natural.field)
        return total

    def parameters(self) -> LinearParameters:
        """The parameters as matrices. They are differentiable."""
        private = dict(self.private)

        def padded(parts: Mapping[str | None, Array]) -> Array:
            rows = len(parts[self.shared])
            return jnp.hstack([parts.get(block, jnp.zeros((rows, f.size))) for block, f in self.hidden.items()])

        loadings, effects, spreads = [], [], []
        for name in self.views:
            own = self.own[name]
            own_part: dict[str | None, Array] = {private[name]: self.to_private[name][...]} if name in private else {}
            loadings.append(padded({self.shared: self.shared_loadings(name), **own_part}))
            bias = _bias(own)[...].reshape(-1, 1)
            effects.append(jnp.hstack([bias, self.effects[name][...]]) if self.covariates else bias)
            spread = own._variance() if own.learned is None else own.learned
            spreads.append(jnp.broadcast_to(spread, own.family.shape).ravel())
        n_shared = self.hidden[self.shared].size
        sizes = jnp.zeros((0, loadings[0].shape[1]))
        if self.size is not None:
            sizes = padded({self.shared: self.to_size[:, :n_shared], self.size: self.to_size[:, n_shared:]})
        return LinearParameters(jnp.vstack(loadings), sizes, jnp.vstack(effects), jnp.concatenate(spreads))

    def assign(self, parameters: LinearParameters) -> None:
        """Set the parameters from matrices, in place. Entries that the term has no place for are ignored."""
        loadings, sizes, effects, spreads = map(np.asarray, parameters)
        spans, private = self.layout.spans, dict(self.private)
        for name, columns in self.layout.columns.items():
            own, shape = self.own[name], self.views[name].shape
            self.to_shared[name][...] = _as_array(loadings[columns, spans[self.shared]])
            if name in private:
                self.to_private[name][...] = _as_array(loadings[columns, spans[private[name]]])
            _bias(own)[...] = _as_array(effects[columns, 0].reshape(shape))
            if self.covariates:
                self.effects[name][...] = _as_array(effects[columns, 1:])
            spread = spreads[columns].reshape(shape)
            if hasattr(own, "log_option"):
                own.log_option[...] = _as_array(np.log(spread))
            elif hasattr(own, "log_variance"):  # Gradient steps may halve the noise, and no more.
                own.least_variance[...] = _as_array(spread / 2)
                own.log_variance[...] = _as_array(np.log(spread / 2))
        if self.size is not None:
            self.to_size[...] = _as_array(np.hstack([sizes[:, spans[self.shared]], sizes[:, spans[self.size]]]))


def _bias(own: Unary) -> nnx.Param:
    """The parameter that serves as the bias of a view's predictors."""
    return own.free_bias if own.family._has_field_bounds else own.bias


def _as_array(x: np.ndarray) -> Array:
    return jnp.asarray(x.astype(jnp.result_type(float)))


def _spans(blocks: Blocks) -> dict[str, slice]:
    ends = np.cumsum([family.size for family in blocks.values()]).tolist()
    return {name: slice(end - family.size, end) for (name, family), end in zip(blocks.items(), ends, strict=True)}


def _check_roles(
    views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, private: object, size: str | None
) -> None:
    """Refuse a view that has no linear predictor, and a hidden block that is absent or unsuited to its role."""
    for name, family in views.items():
        if not suits_linear_factors(family):
            raise ValueError(
                f"Linear factors can't model the {type(family).__name__} units of {name!r}. Give that view another"
                " family, such as 'gaussian' or 'negative_binomial'."
            )
    if not isinstance(private, Mapping) or not private.keys() <= views.keys():
        raise ValueError(f"private must map some of the views {list(views)} to hidden blocks' names; got {private!r}.")
    names = [shared, *private.values(), *([] if size is None else [size])]
    for name in names:
        if not isinstance(name, str) or name not in hidden or names.count(name) > 1:
            raise ValueError(
                f"shared, private and size must each name their own block of {list(hidden)}; got {name!r}."
            )
        if not isinstance(hidden[name], Gaussian) or len(hidden[name].shape) != 1:
            raise ValueError(f"The block {name!r} is {hidden[name]!r}, but factors need mvh.Gaussian(n).")
    n_counts = sum(map(has_size, views.values()))
    if size is not None and hidden[size].size != n_counts:
        raise ValueError(f"The block {size!r} needs a unit for each view of counts, of which there are {n_counts}.")
    n_factors, n_columns = sum(hidden[name].size for name in names), sum(f.size for f in views.values())
    if n_columns * math.comb(n_factors + 1, 2) > _MOST_PRODUCTS:
        raise ValueError(
            f"{n_factors:,} factors of {n_columns:,} columns would take too much memory. Use fewer factors, or keep"
            " only the columns that vary most."
        )
