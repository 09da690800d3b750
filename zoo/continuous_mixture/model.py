"""The continuous mixture as a model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flax import nnx
from jax import Array

from mvh import Categorical, Energy, EnergyModel, Family, Gaussian
from mvh.extend import Column, Encoded, ModelSpec, State, positive_integer
from mvh.zoo.continuous_mixture.term import FEW_COLUMNS, NetworkMixture
from mvh.zoo.factor_mixture.energy import PROTOTYPE

MOST_POINTS = 2**14
"""The most classes of a categorical unit that inference sums over."""
_MOST_BINNED_COLUMNS = 100


class ContinuousMixtureEnergy(Energy):
    """`-log p(k) - log N(h; z_k, I) - sum over views of log p(v | network(z_k))`, for fixed latent points z_k."""

    _normalisable = True

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        n_hidden: int = 8,
        n_points: int = 4096,
        layers: Sequence[int] | None = None,
    ) -> None:
        self.visible = views
        self.hidden = {"hidden": Gaussian(n_hidden), PROTOTYPE: Categorical(1, classes=n_points)}
        self.term = NetworkMixture(views, self.hidden, shared="hidden", indicator=PROTOTYPE, layers=layers, rngs=rngs)

    def energy(self, s: State) -> Array:
        return self.term(s)


class ContinuousMixture(EnergyModel):
    """A mixture with thousands of components, whose parameters are a smooth function of a latent point.

    It is the continuous mixture of Correia et al. (2023), for any mix of families. Likelihoods, predictions and draws
    are exact, whatever is missing. The features are the posterior mean of the point. In tables of up to 100 columns,
    numeric columns are ordinal by default, so that they may have any shape.

    Args:
        n_hidden: the dimension of the latent point. By default 10, or the number of columns if that is less.
        n_points: the number of components, up to 16,384. By default it is chosen from the size of the data.
        layers: the widths of the network's hidden layers. By default one of 64, or two of 128 beyond 32 columns.

    The other arguments are those of `mvh.EnergyModel`.

    Examples:
        >>> import mvh, numpy as np
        >>> x = np.random.default_rng(0).random((100, 6)) < 0.3
        >>> model = mvh.zoo.ContinuousMixture(2, n_points=64, epochs=0, random_state=0).fit({"x": x})
        >>> model.transform({"x": x}).shape
        (100, 2)
    """

    Energy = ContinuousMixtureEnergy
    _takes_inputs = False
    _takes_levels = True

    def __init__(
        self,
        n_hidden: int | None = None,
        *,
        n_points: int | None = None,
        layers: Sequence[int] | None = None,
        trainer: Any = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        optimizer: Any = None,
        inference: str | None = None,
        sampler: Mapping[str, Any] | None = None,
        sweeps: int = 20,
        warm_start: bool = False,
        callback: Callable[..., Any] | None = None,
        devices: Any = None,
        checkpoint: Any = None,
        covariates: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _default_family(self, column: Column) -> str | None:
        return as_levels(column) if column.n_columns <= _MOST_BINNED_COLUMNS else None

    def _specify(self, data: Encoded) -> ModelSpec:
        views = self.schema_.blocks
        n_hidden = usual_dimension(views) if self.n_hidden is None else positive_integer(self.n_hidden, "n_hidden")
        n_points = usual_points(views, data.n_rows) if self.covariates is None else 256
        if self.n_points is not None:
            n_points = positive_integer(self.n_points, "n_points")
        if not 2 <= n_points <= MOST_POINTS:
            raise ValueError(f"n_points must be from 2 to {MOST_POINTS:,}, since all are summed over; got {n_points}.")
        return ModelSpec({"n_hidden": n_hidden, "n_points": n_points, "layers": self.layers})

    def _feature_sizes(self) -> dict[str, int]:
        return {"hidden": self.options_["n_hidden"]}


def as_levels(column: Column) -> str | None:
    """The default family of a column under a continuous mixture: ordinal for numbers and for ordered classes."""
    return "ordinal" if column.family == "gaussian" or column.is_ordered else None


def n_columns(views: Mapping[str, Family]) -> int:
    """The number of units in some blocks."""
    return sum(math.prod(family.unit_shape) for family in views.values())


def usual_dimension(views: Mapping[str, Family]) -> int:
    """The default dimension of the latent point."""
    return min(n_columns(views), 10)


def usual_points(views: Mapping[str, Family], n_rows: int) -> int:
    """The default number of points: a power of two, several for each row, while their parameters fit in 64 MiB."""
    affordable = 2**24 / sum(family.size for family in views.values())
    per_row = 16 if n_columns(views) > FEW_COLUMNS else 4
    return 2 ** int(math.log2(min(max(min(per_row * n_rows, affordable), 256), MOST_POINTS)))
