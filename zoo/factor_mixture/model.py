"""What the zoo's harmoniums share: hidden families by name, and sizes and starts chosen from the data."""

import copy
import dataclasses
import inspect
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.messages import suggest
from mvh.energies.base import Energy
from mvh.estimators import checks as diagnostics
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.checks import bar
from mvh.estimators.energy_model import EnergyModel, ModelSpec
from mvh.estimators.fitting import TrainConfig, default_config
from mvh.families import Bernoulli, Categorical, Gaussian, Spin
from mvh.families.base import Family, positive_integer
from mvh.families.names import FAMILIES
from mvh.schema.schema import Schema
from mvh.training.initializers import InfersGaps, Starter
from mvh.zoo.factor_mixture.energy import PROTOTYPE, Coordinates, is_counts, n_classes, suits_factors
from mvh.zoo.factor_mixture.initializer import FactorRecipe, recipe_for
from mvh.zoo.factor_mixture.missing import labelled_count
from mvh.zoo.factor_mixture.model_selection import MAX_PROTOTYPES

FACTOR_FAMILIES = ("gaussian", "truncated_gaussian", "double_relu")
"""Hidden units that need the `Factors` term to be normalisable."""
_HIDDEN_FAMILIES = (*FACTOR_FAMILIES, "bernoulli", "spin", "multinomial", "noisy_relu")
MOST_FACTORS = 8192
_FEW_ROWS = 400


class Sizes(NamedTuple):
    """What the caller asked for; None where it is left to the data."""

    argument: str
    """The name of the argument that sizes the shared block."""
    n_shared: Any
    n_private: Any
    family: str | None


def hidden_units(family: str | type[Family], n: int) -> Family:
    """`n` hidden units of the named family, or of a user's own class."""
    if isinstance(family, type) and issubclass(family, Family) and family not in FAMILIES.values():
        return family(n)
    if not isinstance(family, str) or family not in _HIDDEN_FAMILIES:
        raise ValueError(
            f"Unknown hidden_family {family!r}.{suggest(family, _HIDDEN_FAMILIES)} Use one of"
            f" {', '.join(_HIDDEN_FAMILIES)}, or leave it out."
        )
    return FAMILIES[family](n)


class HarmoniumModel(EnergyModel):
    """A model whose energy has a `factors` term when its hidden units are of a Gaussian kind."""

    _takes_inputs = False

    def _sizes(self) -> Sizes:
        """The constructor's arguments that shape the energy."""
        raise NotImplementedError

    def _plan(self, data: Data) -> tuple[ModelSpec, FactorRecipe | None]:
        """Fill in what the caller left out."""
        views, (argument, n_shared, n_private, _) = self.schema_.blocks, self._sizes()
        n_shared = None if n_shared is None else positive_integer(n_shared, argument)
        private, family = self._private_sizes(n_private), self._family()
        if family in FACTOR_FAMILIES:
            if (asked := (n_shared or 0) + sum(private.values())) > MOST_FACTORS:
                raise ValueError(
                    f"{argument} and n_private come to {asked:,} {family} units, and the limit is {MOST_FACTORS:,},"
                    " since their cost grows as the cube of their number. Use fewer, or hidden_family='bernoulli'."
                )
            label, prototypes = self._label(), self._sizes().family is None
            start = recipe_for(views, data, n_shared, private, prototypes, self._target_blocks(), label)
            plan = start.plan
            private = plan.n_private | {name: n for name, n in private.items() if name != label}
            sizes = {argument: plan.n_shared, "n_private": private, "n_prototypes": plan.n_prototypes}
            sizes |= {"label": label} if label else {}
        else:
            rows = len(next(iter(data.values())))
            start, usual = None, 32 if rows < 300 else 128 if rows < 3000 else 256
            private = {name: private.get(name, min(usual // 4, f.size)) for name, f in views.items()}
            sizes = {argument: n_shared or usual, "n_private": private}
        accepted = inspect.signature(self.Energy.__init__).parameters
        options = {name: value for name, value in (sizes | {"hidden_family": family}).items() if name in accepted}
        self.options_ = options
        start = start and start.calibrated(self._build())
        return ModelSpec(options, InfersGaps(start.from_rows) if start else None), start

    def _target_blocks(self) -> tuple[str, ...]:
        """None, unless the target has been seen and there are other views to predict it from."""
        schema = self.schema_
        known = schema.target is not None and len(schema.groups) > 1 and schema.views[schema.target].modelled.any()
        return schema.groups[schema.target] if known else ()  # type: ignore[index]

    def _label(self) -> str | None:
        """The target's block, if it is a class label that prototypes can carry."""
        blocks, sizes = self._target_blocks(), self._sizes()
        if len(blocks) != 1 or sizes.family or "label" not in inspect.signature(self.Energy.__init__).parameters:
            return None
        own_units = self._private_sizes(sizes.n_private).get(blocks[0])
        return blocks[0] if 0 < n_classes(self.schema_.blocks[blocks[0]]) <= MAX_PROTOTYPES and not own_units else None

    def _design(self, data: Data) -> ModelSpec:
        design, start = self._plan(data)
        if start and start.target and self.epochs == 0:  # No held-out rows will have a say later.
            diagnostics.check_skill(start.plan.score)
        return design

    def _family(self) -> str:
        family, private = self._sizes().family, self._private_sizes(self._sizes().n_private)
        if family is None:  # Counts may hang on prototypes, but their private units must be bounded.
            views = self.schema_.blocks.items()
            suits = all(suits_factors(f) or (is_counts(f) and not private.get(name)) for name, f in views)
            family = "gaussian" if suits else "bernoulli"
        hidden_units(family, 1)
        return family

    def _train(self, data: Data, checkpoint: Checkpoint) -> None:
        self._corrections: Data = {}
        self._input_variances = {}
        if not self._start_suffices(data):
            super()._train(data, checkpoint)
            return
        checkpoint.put("start", [], now=True)
        with bar(2, "Fitting", self.progress) as shown:
            (self.options_, initialize), start = self._plan(data)
            assert start is not None
            shown.update()
            # The plan's sample has the target filled in already.
            initialize = InfersGaps(lambda energy, _: start.from_sample(energy)) if start.target else initialize
            self.energy_, self._log_z = Starter(self._build(), data, initialize, self.seed_)(None), None
            if self._sizes().family is None:
                self._corrections = start.corrections(self.energy_)
            shown.update()
        self.history_ = {
            "step": np.zeros(1, int),
            "loss": np.full(1, np.nan),
            "validation_score": np.full(1, start.plan.score),
        }
        diagnostics.check_skill(start.plan.score)
        if start.plan.score > diagnostics.NO_SKILL:
            self._report_weak_views(start.plan.scores)

    def _report_weak_views(self, scores: Mapping[str, float]) -> None:
        """Given the cross-validated scores of some blocks. The start has already uncoupled those that it could."""
        for view, blocks in self.schema_.groups.items():
            found = [scores.get(block, np.inf) for block in blocks]
            if min(found) < -diagnostics.RUINED:
                diagnostics.warn_of_view(view)
            elif max(found) <= diagnostics.NO_SKILL:
                self.notes_.append(
                    f"On held-out rows, view {view!r} is predicted no better than by its mean or its class shares, so"
                    " its predictions stay near those. Check that its rows are paired with the right samples."
                )

    def _start_suffices(self, data: Data) -> bool:
        """Whether to take no gradient steps, unless the caller has asked for some.

        The start is a regularised fit, chosen and calibrated by cross-validation, and steps from it only overfit,
        unless there are more rows than it reads. With a target, only the rows that have it count.
        With gaps in a Gaussian view, every row of every step would need a factorisation of its own.
        """
        asked = any(getattr(self, name) is not None for name in ("trainer", "epochs", "learning_rate", "optimizer"))
        blocks, rows = self.schema_.blocks, len(next(iter(data.values())))
        if asked or not self._starts_well():
            return False
        gaps = any(summary(data[name]).gaps for name, f in blocks.items() if isinstance(f, Gaussian))
        rows = labelled_count(data, target) if (target := self._target_blocks()) else rows
        return gaps or rows <= Encoded(data).sample_size()

    def _start_settles(self, schema: Schema, data: Data) -> bool:
        """Whether this unfitted model would take no steps, for a class label or for a target that few rows have."""
        trial = copy.copy(self).set_params(epochs=self.epochs or None)
        trial.schema_ = schema
        if not (target := trial._target_blocks()) or not trial._start_suffices(data):
            return False
        return bool(trial._label()) or labelled_count(data, target) <= _FEW_ROWS

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        found = super()._infer(data, blocks, variance)
        for name in self._corrections.keys() & set(blocks if variance else ()):
            whole = np.isnan(data[name]).reshape(len(data[name]), -1).all(axis=1)
            found[name] = found[name][0], np.maximum(found[name][1] + self._corrections[name][whole.astype(int)], 0)
        return found

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta, arrays = super()._state()
        return meta | {"variance_corrections": self._corrections}, arrays

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        super()._restore(meta, arrays)
        self._corrections = meta["variance_corrections"]

    def _private_sizes(self, n_private: Any) -> dict[str, int]:
        """Block -> its number of private units, where the caller gave one. A view's are shared among its blocks."""
        schema = self.schema_
        sizes: dict[str, int] = {}
        by_view = n_private if isinstance(n_private, Mapping) else dict.fromkeys(schema.groups, n_private)
        for view, n in by_view.items():
            blocks = sorted(schema.groups[schema.view_name(view)], key=lambda name: -schema.blocks[name].size)
            if n is not None and (isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 0):
                raise ValueError(f"n_private must be a whole number, 0 or more, or view -> such a number; got {n!r}.")
            if n is not None:
                sizes |= {name: len(range(i, n, len(blocks))) for i, name in enumerate(blocks)}
        return sizes

    def _recipe(self, energy: Energy, data: Data) -> TrainConfig:
        recipe = default_config(energy, len(self.schema_.groups), started=hasattr(energy, "factors"))
        # Longer steps throw away much of such a start before they gain anything.
        return dataclasses.replace(recipe, rate=2e-4, least_steps=50) if self._starts_well() else recipe

    def _starts_well(self) -> bool:
        """Whether the start was made for all of this model's families."""
        return self._family() == "gaussian" and all(
            f == Gaussian(f.shape) or is_counts(f) or isinstance(f, Bernoulli | Spin | Categorical | Coordinates)
            for f in self.schema_.blocks.values()
        )

    def _feature_sizes(self) -> dict[str, int]:
        # The prototype's probabilities would be up to thousands of columns, and the other units' means reflect them.
        return {name: size for name, size in super()._feature_sizes().items() if name != PROTOTYPE}
