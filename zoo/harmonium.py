"""The exponential-family harmonium of Welling, Rosen-Zvi and Hinton (2005)."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from mvh import Bernoulli, Categorical, Family, Gaussian, Ordinal, Views
from mvh.extend import Column, Encoded, ModelSpec, Schema
from mvh.zoo.continuous_mixture.model import as_levels, n_columns, usual_dimension, usual_points
from mvh.zoo.continuous_mixture.term import NetworkMixture
from mvh.zoo.factor_mixture.energy import PROTOTYPE
from mvh.zoo.multi_wing_harmonium import MultiWingEnergy, MultiWingHarmonium

_LEAST_ROWS = 500
_MOST_COLUMNS = 100
_MOST_RATINGS = 11
_MOST_NATS = 6.0
"""The most information that the numbers of a row may share. An indicator of K classes carries at most log K nats."""


class HarmoniumEnergy(MultiWingEnergy):
    """`U(v) + U(h) - v'Wh`, where v is every visible unit; or, with `n_points`, a `NetworkMixture` term."""

    _shared = "hidden"

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        n_hidden: int = 16,
        hidden_family: str = "gaussian",
        n_prototypes: int = 0,
        label: str | None = None,
        covariates: Mapping[str, Family] | None = None,
        n_points: int = 0,
    ) -> None:
        if not n_points:
            top: dict[str, Any] = {"n_prototypes": n_prototypes, "label": label, "covariates": covariates}
            super().__init__(views, rngs=rngs, n_hidden=n_hidden, hidden_family=hidden_family, **top)
            return
        self._normalisable = True
        self.visible = views
        self.hidden = {self._shared: Gaussian(n_hidden), PROTOTYPE: Categorical(1, classes=n_points)}
        self.factors = NetworkMixture(views, self.hidden, shared=self._shared, indicator=PROTOTYPE, rngs=rngs)


class Harmonium(MultiWingHarmonium):
    """One table and one block of `n_hidden` units. Several views count as one table, side by side.

    A long table of records, with classes or ratings among its columns, is far from Gaussian. If no size, hidden family
    or covariates are given, its numbers are taken as ordinal, and the hidden units are the latent point of a continuous
    mixture. That needs 500 rows, at most 100 columns, and numbers that don't nearly determine each other.
    """

    Energy = HarmoniumEnergy
    _is_one_table = True
    _has_records = False
    """Whether this is a copy that encodes a table for a continuous mixture."""

    @property
    def _takes_levels(self) -> bool:  # type: ignore[override]
        return self._has_records or super()._takes_levels

    def _default_family(self, column: Column) -> str | None:
        return as_levels(column) if self._has_records else None

    def _encode_training(self, views: Views) -> tuple[Schema, dict[str, Any], list[str]]:
        schema, data, notes = super()._encode_training(views)
        if self._has_records or not self._may_be_mixture() or not _suits_mixture(schema, Encoded(data)):
            return schema, data, notes
        encoder = copy.copy(self)
        encoder._has_records = True
        return encoder._encode_training(views)

    def _may_be_mixture(self) -> bool:
        """Whether the arguments leave the kind of model open."""
        is_open = all(x is None for x in (self.n_hidden, self.hidden_family, self.covariates))
        return is_open and bool(self._accepted({"n_points": 0}))

    def _specify(self, data: Encoded) -> ModelSpec:
        views = self.schema_.blocks
        if not (self._may_be_mixture() and any(isinstance(family, Ordinal) for family in views.values())):
            return super()._specify(data)
        return ModelSpec({"n_hidden": usual_dimension(views), "n_points": usual_points(views, data.n_rows)})


def _suits_mixture(schema: Schema, data: Encoded) -> bool:
    """Whether a table, with its numbers encoded as Gaussian, holds records that a continuous mixture can resolve."""
    blocks = schema.blocks
    numeric = [name for name, family in blocks.items() if type(family) is Gaussian]
    discrete = [name for name, family in blocks.items() if isinstance(family, Bernoulli | Categorical)]
    is_small = data.n_rows < _LEAST_ROWS or n_columns(blocks) > _MOST_COLUMNS
    if is_small or not numeric or len(numeric) + len(discrete) < len(blocks):
        return False
    sample = data.sample()
    x = np.hstack([sample[name].reshape(sample.n_rows, -1) for name in numeric])
    is_rating = [len(np.unique(column[~np.isnan(column)])) <= _MOST_RATINGS for column in x.T]
    if not discrete and np.mean(is_rating) <= 0.5:
        return False
    correlations = pd.DataFrame(x).corr(min_periods=20).fillna(0).to_numpy(copy=True)
    np.fill_diagonal(correlations, 1)
    total_correlation = -0.5 * np.log(np.linalg.eigvalsh(correlations).clip(1e-4)).sum()
    return total_correlation - x.shape[1] ** 2 / (4 * len(x)) <= _MOST_NATS  # The second term is its bias.
