"""The energy of a continuous mixture: a latent Gaussian point, integrated over a fixed quasi-random set.

Component k has the point z_k, and the views are independent given it:

    k ~ uniform,   shared, private ~ N(z_k, I),   x_m ~ family(own_m + network(z_k's shared part) + B_m z_k's private).

The points are a Sobol sequence, mapped to a standard normal. A training step takes the first few of them, shifted at
random, so that the network learns the whole latent space and not those points.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.special import ndtri
from scipy.stats import qmc

from mvh import Family, Gaussian, Ordinal
from mvh.extend import Mixture, positive_integer, quick_jit

FEW_COLUMNS = 32
"""A table with more columns than this gets a larger network and more points."""
_EDGE = 1e-4
"""How near a point's quantile may come to 0 or 1."""
_PADDING = -30.0
_MINOR = 0.4
"""Scales the outputs that change a column's shape and not its location, so that weight decay shrinks them more."""
_SHAPES = 4
"""The number of ways in which a component changes an ordinal column. See `_level_shapes`."""


class NetworkMixture(Mixture):
    """A continuous mixture: each class of one categorical unit has a latent point, and a network gives its parameters.

    It is the whole energy of the blocks that it names, so they need no `Unary` terms, and it is normalised whatever its
    parameters. An energy that returns this term and nothing else is trained on `n_sampled` points at a time. Any other
    is trained on them all, so give that one a few hundred.

    Args:
        views: name -> family, for the visible blocks that it models.
        hidden: name -> family, for the energy's hidden blocks. It uses those that the next three arguments name.
        shared: a vector of Gaussian units, centred on the component's point. Its size is the point's dimension, and
            its posterior mean is that of the point.
        indicator: the single categorical unit, which has a class for each point.
        private: view -> a block like `shared`, for further coordinates of the point that act linearly on that view
            alone. Several views may name one block.
        layers: the widths of the network's hidden layers. By default one of 64, or two of 128 beyond 32 columns.
        n_sampled: the number of points in a training step. By default 512, or 1,024 beyond 32 columns.
        rngs: the source of the initial weights.

    Raises:
        ValueError: if a block is absent or unsuited to its role.

    Example:
        >>> import mvh
        >>> from flax import nnx
        >>> class Curved(mvh.Energy):
        ...     def __init__(self, views, *, rngs):
        ...         self.visible, self.hidden = views, {"z": mvh.Gaussian(2), "k": mvh.Categorical(1, classes=64)}
        ...         self.term = mvh.zoo.terms.NetworkMixture(views, self.hidden, shared="z", indicator="k", rngs=rngs)
        ...
        ...     def energy(self, s):
        ...         return self.term(s)
        >>> Curved({"x": mvh.Bernoulli(5)}, rngs=nnx.Rngs(0)).term.points().shape
        (64, 2)
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        hidden: Mapping[str, Family],
        *,
        shared: str,
        indicator: str,
        private: Mapping[str, str] | None = None,
        layers: Sequence[int] | None = None,
        n_sampled: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        private = {} if private is None else private
        _check_roles(views, hidden, shared, private)
        latent = {name: hidden[name] for name in (shared, *private.values())}
        super().__init__(
            views, latent | dict({indicator: hidden[indicator]} if indicator in hidden else hidden), indicator
        )
        is_wide = sum(math.prod(family.unit_shape) for family in views.values()) > FEW_COLUMNS
        if layers is None:
            layers = (128, 128) if is_wide else (64,)
        if n_sampled is None:
            n_sampled = 1024 if is_wide else 512
        if not isinstance(layers, Sequence):
            raise ValueError(f"layers must list the width of each hidden layer, such as (64, 64); got {layers!r}.")
        widths = [hidden[shared].size, *(positive_integer(width, "A width in layers") for width in layers)]
        self.shared = shared
        self.private = tuple(private.items())
        self.n_sampled = positive_integer(n_sampled, "n_sampled")

        n_points = hidden[indicator].size
        sobol = qmc.Sobol(sum(family.size for family in latent.values()), seed=0)
        self.quantiles = nnx.Variable(jnp.asarray(sobol.random_base2(math.ceil(math.log2(n_points)))[:n_points], float))

        shapes = [(n_in + 1, n_out) for n_in, n_out in itertools.pairwise(widths)]
        n_private = {name: hidden[block].size for name, block in private.items()}
        heads = [(widths[-1] + n_private.get(name, 0), _n_outputs(family)) for name, family in views.items()]
        draws = iter(_normal_draws(rngs.params(), (*shapes, *heads)))
        self.weights: nnx.List[nnx.Param] = nnx.List()
        self.biases: nnx.List[nnx.Param] = nnx.List()
        for draw in itertools.islice(draws, len(shapes)):
            self.weights.append(nnx.Param(draw[1:] / math.sqrt(len(draw) - 1)))
            self.biases.append(nnx.Param(0.3 * draw[0]))
        self.heads = nnx.Dict({name: nnx.Param(0.03 * next(draws)) for name in views})

    def points(self, key: Array | None = None) -> Array:
        """The latent point of each component, (points, dimensions); or, with a key, those of a training step."""
        quantiles = self.quantiles[...]
        if key is not None:
            quantiles = (quantiles[: self.n_sampled] + jax.random.uniform(key, quantiles.shape[1:])) % 1
        return ndtri(jnp.clip(quantiles, _EDGE, 1 - _EDGE))

    def components(self, key: Array | None) -> tuple[Array, dict[str, Array], dict[str, Array]]:
        points = self.points(key)
        latent = {name: family.size for name, family in self.hidden.items() if name != self.indicator}
        shifts = dict(zip(latent, jnp.split(points, np.cumsum(list(latent.values()))[:-1], axis=1), strict=True))
        features = shifts[self.shared]
        for weight, bias in zip(self.weights, self.biases, strict=True):
            features = jax.nn.silu(features @ weight[...] + bias[...])

        private = dict(self.private)
        log_variances = {}
        for name, family in self.views.items():
            inputs = jnp.hstack([features, shifts[private[name]]]) if name in private else features
            outputs = inputs @ self.heads[name][...]
            if isinstance(family, Ordinal):
                shapes = _level_shapes(family, self.own[name].bias[...])
                amounts = outputs.reshape(len(points), *family.unit_shape, _SHAPES)
                shifts[name] = jnp.where(family.is_level, jnp.einsum("k...s,...sc->k...c", amounts, shapes), _PADDING)
            elif _learns_variance(family):
                shifts[name], spread = (x.reshape(-1, *family.shape) for x in jnp.split(outputs, 2, axis=1))
                log_variances[name] = _MINOR * spread
            else:
                shifts[name] = outputs.reshape(-1, *family.shape)
        return jnp.zeros(len(points)), shifts, log_variances


def _n_outputs(family: Family) -> int:
    """How many numbers the network gives a view."""
    if isinstance(family, Ordinal):
        return _SHAPES * math.prod(family.unit_shape)
    return family.size * (2 if _learns_variance(family) else 1)


def _learns_variance(family: Family) -> bool:
    return getattr(family, "learn_variance", False)


def _level_shapes(family: Ordinal, bias: Array) -> Array:
    """The changes that a component can make to the logits of each column's levels, (*unit_shape, shapes, levels).

    They move its location, its spread, the share of its lowest level, such as exact zeros, and the share of its common
    levels, such as round numbers. A free logit for each level would fit noise.
    """
    scores = family.level_scores
    lowest = np.broadcast_to(np.arange(family.classes) == 0, family.shape)
    log_shares = jnp.maximum(jax.nn.log_softmax(jnp.where(family.is_level, bias, _PADDING)), -7)
    commonness = log_shares - jnp.sum(jnp.exp(log_shares) * log_shares, axis=-1, keepdims=True)
    minor = 0.35 * (scores**2 - 1), lowest, 0.7 * commonness
    return jnp.stack([scores, *(_MINOR * shape for shape in minor)], axis=-2)


@functools.partial(quick_jit, static_argnums=1)
def _normal_draws(key: Array, shapes: tuple[tuple[int, int], ...]) -> list[Array]:
    """Matrices of standard normals. They are cut from one draw, since every draw is slow to compile."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _check_roles(views: Mapping[str, Family], hidden: Mapping[str, Family], shared: str, private: object) -> None:
    """Refuse a block of the latent point that is absent, has two roles, or is not a vector of Gaussian units."""
    if not isinstance(private, Mapping) or not private.keys() <= views.keys():
        raise ValueError(f"private must map some of the views {list(views)} to hidden blocks' names; got {private!r}.")
    if shared in private.values():
        raise ValueError(f"The block {shared!r} is named in both shared and private. Give each role its own block.")
    for name in (shared, *private.values()):
        if not isinstance(name, str) or name not in hidden:
            raise ValueError(f"shared and private must name some of the hidden blocks {list(hidden)}; got {name!r}.")
        if not isinstance(hidden[name], Gaussian) or len(hidden[name].shape) != 1:
            raise ValueError(f"The block {name!r} is {hidden[name]!r}, but a latent point needs mvh.Gaussian(n).")
