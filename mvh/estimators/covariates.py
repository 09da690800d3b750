"""Conditioning a model on covariates: their effect is taken out of the rows on the way in, and put back on the way out.

A block of real values has its fitted effect subtracted here, so that the energy never meets the covariates. If there
are other blocks, the rows also get the covariates' design as an input, and `field_shifts.py` does the rest.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from mvh._encoded import Data, Encoded
from mvh._streams import Stream, summary
from mvh.energies.shifted import DESIGN
from mvh.estimators.design import MOST_ROWS, Design, learn_design, linear, regress
from mvh.families import Family, Gaussian
from mvh.inference.posterior import Moments, Posterior
from mvh.inference.rows import Rows
from mvh.schema import limits
from mvh.schema.covariates import without_covariates
from mvh.schema.schema import Schema, in_memory

_LEAST_RESIDUAL = 1e-4
"""A column counts as a function of the covariates if they leave less than this share of its standard deviation."""


def is_subtracted(family: Family) -> bool:
    """Whether a block's values can be moved by any amount, so that an effect can be subtracted from them."""
    return not family.discrete and family.bounds == (-math.inf, math.inf)


class Effect(NamedTuple):
    """The effect on one block of real values: `x = mean + effect(z) + spread * (adjusted - mean)`.

    Attributes:
        weights: of the effect, for `linear`.
        mean: in the block's shape.
        spread: in the block's shape. It gives the adjusted column the variance that the column had. It is 0 for a
            column that the covariates determine, which the energy then sees as missing.
    """

    weights: np.ndarray
    mean: np.ndarray
    spread: np.ndarray

    def remove(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Adjust some rows, (rows, *shape)."""
        residual = x - self.mean - linear(design, self.weights).reshape(x.shape)
        return (self.mean + residual / np.where(self.spread > 0, self.spread, np.nan)).astype(np.float32)

    def restore(self, adjusted: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Undo `remove`, for values of shape (..., rows, *shape)."""
        effect = linear(design, self.weights).reshape(len(design), *self.mean.shape)
        return self.mean + effect + self.spread * (adjusted - self.mean)


@dataclasses.dataclass(frozen=True, eq=False)
class Adjustment:
    """What a model has learned of its covariates, outside its energy.

    Attributes:
        design: how they become a design matrix.
        effects: the effect on each block from which it is subtracted.
        variances: each covariate block's training variances.
        has_input: whether the energy takes the design as an input.
    """

    design: Design
    effects: dict[str, Effect]
    variances: Data
    has_input: bool

    def adjusted(self, data: Data) -> Data:
        """The rows as the energy sees them: with the effects removed, and without the covariates' own blocks."""
        design = self.design(data)
        rows = {name: x for name, x in data.items() if name not in self.design.levels}
        rows |= {name: effect.remove(data[name], design) for name, effect in self.effects.items()}
        return rows | ({DESIGN: design} if self.has_input else {})

    def restored(self, values: Rows, data: Data) -> Rows:
        """Put the effects back into means or draws, (..., rows, *shape), that were made for the rows `data`."""
        design = self.design(data)
        return {n: self.effects[n].restore(x, design) if n in self.effects else x for n, x in values.items()}

    def rescaled(self, name: str, variance: np.ndarray) -> np.ndarray:
        """Convert the variance of a block's adjusted values to that of its own."""
        return variance * self.effects[name].spread ** 2 if name in self.effects else variance

    def log_jacobian(self, data: Data) -> np.ndarray | float:
        """The term, (rows,), that converts a log density of the adjusted rows to one of these."""
        total: np.ndarray | float = 0.0
        for name, effect in self.effects.items():
            observed = ~np.isnan(data[name]).reshape(len(data[name]), -1)
            total = total - observed @ np.log(np.where(effect.spread > 0, effect.spread, 1)).ravel()
        return total

    def training_rows(self, data: Encoded) -> Encoded:
        """`adjusted` for the training rows, which stay streams if they are large."""
        (n_columns,) = self.design.centre.shape
        own = {name: data[name] for name in self.design.levels}
        design = Stream(lambda rows: self.design({n: x[rows] for n, x in own.items()}), (data.n_rows, n_columns))

        def read(name: str, rows: Any) -> np.ndarray:
            return self.effects[name].remove(data[name][rows], design[rows])

        streams = {name: Stream(functools.partial(read, name), data[name].shape) for name in self.effects}
        blocks = {name: x for name, x in data.items() if name not in own}
        blocks |= kept_if_small(streams | ({DESIGN: design} if self.has_input else {}))
        return Encoded(blocks, data.grouping, data._positions)

    def state(self) -> dict[str, Any]:
        """The values that a model's file holds."""
        effects = {name: list(effect) for name, effect in self.effects.items()}
        return vars(self) | {"design": list(self.design), "effects": effects}

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> "Adjustment | None":
        """Undo `state`. A model without covariates has none."""
        if state is None:
            return None
        effects = {name: Effect(*effect) for name, effect in state["effects"].items()}
        fields: dict[str, Any] = state | {"design": Design(*state["design"]), "effects": effects}
        return cls(**fields)


def kept_if_small(streams: Data) -> Data:
    """Read some streams into memory, unless they are large."""
    return in_memory(streams) if sum(math.prod(x.shape) for x in streams.values()) <= limits.KEPT_CELLS else streams


def learn_adjustment(
    schema: Schema, data: Encoded, left: Collection[str], *, scale: bool
) -> tuple[Adjustment, list[str]]:
    """Estimate the effects of a schema's covariates from the training rows.

    Args:
        schema: the schema of all the views.
        data: the training rows.
        left: the blocks that the energy conditions by itself, and so are left as they are.
        scale: whether the model standardises Gaussian columns.

    Returns:
        The adjustment, and notes for the user.
    """
    design, notes = learn_design(schema, data)
    covariates = Encoded({name: data[name] for name in design.levels})
    modelled = without_covariates(schema).blocks
    effects = {}
    for name, family in modelled.items():
        if is_subtracted(family) and name not in left:
            sample = (covariates | {name: data[name]}).sample(MOST_ROWS)
            effects[name] = _effect(design(sample), sample[name], scale and type(family) is Gaussian)
    design.check(schema, covariates.sample(MOST_ROWS))
    return Adjustment(design, effects, covariates.marginals().variances, len(effects) < len(modelled)), notes


def _effect(design: np.ndarray, x: np.ndarray, rescales: bool) -> Effect:
    flat = x.reshape(len(x), -1)
    weights = regress(design, flat)
    before, after = summary(flat), summary(flat - linear(design, weights))
    share = np.divide(after.std, before.std, out=np.ones(flat.shape[1]), where=before.std > 0)
    spread = np.where(share < _LEAST_RESIDUAL, 0.0, share if rescales else 1.0)
    return Effect(weights, before.mean.reshape(x.shape[1:]), spread.reshape(x.shape[1:]))


@contextlib.contextmanager
def conditioning(
    model: Any, data: Encoded, left: Callable[[], Collection[str]] = tuple, earlier: Adjustment | None = None
) -> Iterator[Encoded]:
    """Enclose the fit of a model that may have covariates, and yield the rows to fit it to.

    Inside, the model's schema and validation rows are those of the energy, which has no covariate views. Afterwards
    the model has its whole schema again, and its `_adjustment`.

    Args:
        model: an energy model or a stack.
        data: the training rows of all its views.
        left: gives the blocks that its energy conditions by itself.
        earlier: the adjustment of a fit that this one continues.
    """
    schema = model.schema_
    model._adjustment = None
    if not schema.covariates:
        yield data
        return
    model.schema_ = without_covariates(schema)
    adjustment, notes = (earlier, []) if earlier else learn_adjustment(schema, data, left(), scale=model.scale)
    model.notes_ += notes
    if model._validation:
        for view in schema.covariates:
            if not Encoded(model._validation).n_observed(schema.groups[view]):
                raise ValueError(f"validation lacks the covariate {view!r}. Add it.")
        model._validation = adjustment.adjusted(model._validation)
    means = {DESIGN: np.zeros(adjustment.design.centre.shape, np.float32)} if adjustment.has_input else {}
    model.schema_ = dataclasses.replace(model.schema_, means=model.schema_.means | means)
    yield adjustment.training_rows(data)
    model.schema_ = schema if earlier else dataclasses.replace(schema, means=schema.means | means)
    model._adjustment = adjustment


def design_of(schema: Schema) -> dict[str, Family]:
    """The input block of the covariates' design, if the energy of this schema takes one. Its means record that."""
    return {DESIGN: Gaussian(len(schema.means[DESIGN]))} if DESIGN in schema.means else {}


def adjusted(model: Any, data: Data) -> Data:
    """Some rows as a fitted model's energy sees them. It warns of covariates that are missing or new."""
    if model._adjustment is None:
        return data
    model._adjustment.design.check(model.schema_, data)
    return model._adjustment.adjusted(data)


def conditioned(model: Any, posterior: Posterior) -> Posterior:
    """The posterior of a fitted model's own rows, given that of its energy."""
    if model._adjustment is None:
        return posterior
    return _Conditioned(posterior, model._adjustment, model._adjusted, model.schema_)


@dataclasses.dataclass(frozen=True, eq=False)
class _Conditioned:
    """A `Posterior` of rows that have covariates, from that of the adjusted rows."""

    posterior: Posterior
    adjustment: Adjustment
    adjusted: Callable[[Data], Data]
    schema: Schema

    @property
    def sweeps(self) -> int:
        return self.posterior.sweeps

    def moments(self, data: Rows, names: tuple[str, ...], *, variance: bool = False) -> Moments:
        found = self.posterior.moments(self.adjusted(data), names, variance=variance)
        variances = {name: self.adjustment.rescaled(name, x) for name, x in found.variances.items()}
        return found._replace(means=self.adjustment.restored(found.means, data), variances=variances)

    def sample(self, seed: int, data: Rows, n: int, *, min_chains: int = 0) -> tuple[Rows, Rows | None]:
        final, halfway = self.posterior.sample(seed, self.adjusted(data), n, min_chains=min_chains)
        copies = len(next(iter(final.values())))
        final = self.adjustment.restored(final, data)
        for name in self.adjustment.design.levels:
            known = np.where(np.isnan(data[name]), self.schema.means[name], data[name])
            final[name] = np.broadcast_to(known, (copies, *known.shape))
        return final, halfway and self.adjustment.restored(halfway, data)

    def sampled_rows(self, data: Rows, *, variance: bool) -> np.ndarray:
        return self.posterior.sampled_rows(self.adjusted(data), variance=variance)
