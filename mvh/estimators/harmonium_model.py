"""What the zoo's harmoniums share: hidden families by name, and sizes and starts chosen from the data."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvh.data.messages import suggest
from mvh.energies.base import Energy
from mvh.energies.factors import PROTOTYPE
from mvh.estimators import diagnostics
from mvh.estimators.base import Data
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.energy_model import Design, EnergyModel
from mvh.estimators.progress import bar
from mvh.estimators.recipes import Recipe, default_recipe
from mvh.estimators.starting import InfersGaps, Starter
from mvh.families import Bernoulli, Categorical, Gaussian, NoisyReLU, Poisson, TruncatedGaussian
from mvh.families.base import Family, positive_integer
from mvh.training.starts.factor_terms import FactorPlan, calibrate_factors, plan_factors, start_factors
from mvh.training.starts.marginals import MAX_ROWS

FACTOR_FAMILIES = ("gaussian", "truncated_gaussian")
"""Hidden units that need the `Factors` term to be normalisable."""
_HIDDEN_FAMILIES = {
    "gaussian": Gaussian,
    "truncated_gaussian": TruncatedGaussian,
    "bernoulli": Bernoulli,
    "noisy_relu": NoisyReLU,
}
MOST_FACTORS = 8192
_FEW_ROWS = 400


class Sizes(NamedTuple):
    """What the caller asked for; None where it is left to the data."""

    argument: str
    """The name of the argument that sizes the shared block."""
    n_shared: Any
    n_private: Any
    family: str | None


def hidden_units(family: str, n: int) -> Family:
    """`n` hidden units of the named family."""
    if not isinstance(family, str) or family not in _HIDDEN_FAMILIES:
        raise ValueError(
            f"Unknown hidden_family {family!r}.{suggest(family, _HIDDEN_FAMILIES)} Use one of"
            f" {', '.join(_HIDDEN_FAMILIES)}, or leave it out."
        )
    return _HIDDEN_FAMILIES[family](n)


class HarmoniumModel(EnergyModel):
    """A model whose energy has a `factors` term when its hidden units are of a Gaussian kind."""

    def _sizes(self) -> Sizes:
        """The constructor's arguments that shape the energy."""
        raise NotImplementedError

    def _plan(self, data: Data) -> tuple[Design, FactorPlan | None]:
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
            plan = plan_factors(views, data, n_shared, prototypes=self._sizes().family is None)
            sizes = {argument: plan.n_shared, "n_private": plan.n_private | private, "n_prototypes": plan.n_prototypes}
        else:
            rows = len(next(iter(data.values())))
            plan, usual = None, 32 if rows < 300 else 128 if rows < 3000 else 256
            private = {name: private.get(name, min(usual // 4, f.size)) for name, f in views.items()}
            sizes = {argument: n_shared or usual, "n_private": private}
        accepted = inspect.signature(self.Energy.__init__).parameters
        options = {name: value for name, value in (sizes | {"hidden_family": family}).items() if name in accepted}
        return Design(options, InfersGaps(functools.partial(_start, plan=plan)) if plan else None), plan

    def _design(self, data: Data) -> Design:
        return self._plan(data)[0]

    def _family(self) -> str:
        family, private = self._sizes().family, self._private_sizes(self._sizes().n_private)
        if family is None:  # A Poisson view's private units must be bounded.
            counts = any(isinstance(self.schema_.blocks[name], Poisson) and n for name, n in private.items())
            family = "bernoulli" if counts else "gaussian"
        hidden_units(family, 1)
        return family

    def _train(self, data: Data, checkpoint: Checkpoint) -> None:
        self._corrections: Data = {}
        if not self._start_suffices(data):
            super()._train(data, checkpoint)
            return
        checkpoint.put("start", [], now=True)
        with bar(3, "Fitting", self.progress) as shown:
            (self.options_, initialize), plan = self._plan(data)
            assert plan is not None
            shown.update()
            self.energy_, self._log_z = Starter(self._build(), data, initialize, self.seed_)(None), None
            shown.update()
            if self._sizes().family is None:
                self._corrections = calibrate_factors(self.energy_.factors, data, plan.smoothing)
            shown.update()
        self.history_ = {
            "step": np.zeros(1, int),
            "loss": np.full(1, np.nan),
            "validation_score": np.full(1, plan.score),
        }
        diagnostics.check_skill(plan.score)

    def _start_suffices(self, data: Data) -> bool:
        """Whether to take no gradient steps, unless the caller has asked for some.

        For Gaussian and Poisson views the start is a regularised fit, chosen by cross-validation, and steps from it
        only overfit. For yes/no and class views it is approximate, but it takes enough rows to tell what is better.
        With gaps in a Gaussian view, every row of every step would need a factorisation of its own.
        """
        asked = any(getattr(self, name) is not None for name in ("trainer", "epochs", "learning_rate", "optimizer"))
        blocks, rows = self.schema_.blocks, len(next(iter(data.values())))
        if asked or not self._starts_well():
            return False
        gaps = any(np.isnan(data[name].min()) for name, f in blocks.items() if isinstance(f, Gaussian))
        return gaps or rows <= (_FEW_ROWS if any(f.n_values for f in blocks.values()) else MAX_ROWS)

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

    def _recipe(self, energy: Energy, data: Data) -> Recipe:
        recipe = default_recipe(energy, len(self.schema_.groups), started=hasattr(energy, "factors"))
        # Longer steps throw away much of such a start before they gain anything.
        return dataclasses.replace(recipe, rate=2e-4, least_steps=50) if self._starts_well() else recipe

    def _starts_well(self) -> bool:
        """Whether the start was made for all of this model's families."""
        return self._family() == "gaussian" and all(
            f == Gaussian(f.shape) or isinstance(f, Poisson | Bernoulli | Categorical)
            for f in self.schema_.blocks.values()
        )

    def _feature_sizes(self) -> dict[str, int]:
        # The prototype's probabilities would be up to thousands of columns, and the other units' means reflect them.
        return {name: size for name, size in super()._feature_sizes().items() if name != PROTOTYPE}


def _start(energy: Any, data: Data, plan: FactorPlan) -> None:
    start_factors(energy.factors, data, plan.smoothing)
