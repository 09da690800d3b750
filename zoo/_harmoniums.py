"""What the zoo's harmoniums share: hidden families by name, and numbers of units chosen from the data."""

import copy
import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import mvh
from mvh import EnergyModel, Family
from mvh.extend import Encoded, ModelSpec, Schema, positive_integer, suits_linear_factors
from mvh.zoo.factor_mixture.energy import PROTOTYPE, is_counts, n_classes, suits_factors
from mvh.zoo.factor_mixture.initializer import FactorInitializer, estimate_suffices, is_fully_estimated
from mvh.zoo.factor_mixture.model_selection import MAX_PROTOTYPES, select

FACTOR_FAMILIES = ("gaussian", "truncated_gaussian", "double_relu")
"""Hidden units that need the `FactorMixture` term to be normalisable."""
_HIDDEN_FAMILIES: dict[str, Callable[[int], Family]] = {
    "gaussian": mvh.Gaussian,
    "truncated_gaussian": mvh.TruncatedGaussian,
    "double_relu": mvh.DoubleReLU,
    "bernoulli": mvh.Bernoulli,
    "spin": mvh.Spin,
    "multinomial": mvh.Multinomial,
    "noisy_relu": mvh.NoisyReLU,
}
MOST_FACTORS = 8192
_USUAL_LINEAR_FACTORS = 32
_FEW_LABELS = 400
SIZE = "size"
"""The zoo's name for the hidden block of the rows' size factors."""


class Sizes(NamedTuple):
    """The constructor's arguments that shape a harmonium's energy; None where one is left to the data."""

    argument: str
    """The name of the argument that sizes the shared block."""
    n_shared: Any
    n_private: Any
    family: str | None


def hidden_units(family: str | type[Family], n: int) -> Family:
    """`n` hidden units of the named family, or of a user's own class."""
    if isinstance(family, type) and issubclass(family, Family) and not family.__module__.startswith("mvh."):
        return family(n)
    if not isinstance(family, str) or family not in _HIDDEN_FAMILIES:
        close = difflib.get_close_matches(str(family).lower(), _HIDDEN_FAMILIES, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(
            f"Unknown hidden_family {family!r}.{hint} Use one of {', '.join(_HIDDEN_FAMILIES)}, or leave it out."
        )
    return _HIDDEN_FAMILIES[family](n)


def needs_linear_factors(views: Mapping[str, Family]) -> bool:
    """Whether some views are negative-binomial counts, and all suit the `LinearFactors` term."""
    families = views.values()
    return any(isinstance(f, mvh.NegativeBinomial) for f in families) and all(map(suits_linear_factors, families))


class HarmoniumModel(EnergyModel):
    """A harmonium whose sizes are chosen from the data: by cross-validation if its hidden units are of a Gaussian kind.

    Its `Energy` is passed those of the sizes that its constructor names, so that a user's subclass may set another.
    """

    _takes_inputs = False
    _is_one_table = False
    """Whether several views count as one table."""

    @property
    def _takes_levels(self) -> bool:  # type: ignore[override]
        """Gaussian factors are exact beside Gaussian scores, and not beside one-hot levels."""
        return self._sizes().family not in (None, *FACTOR_FAMILIES)

    def _sizes(self) -> Sizes:
        """What the user asked for."""
        raise NotImplementedError

    def _specify(self, data: Encoded) -> ModelSpec:
        views = self.schema_.blocks
        asked = self._sizes()
        n_shared = None if asked.n_shared is None else positive_integer(asked.n_shared, asked.argument)
        private = self._private_sizes(asked.n_private)
        family = self._hidden_family()
        if family not in FACTOR_FAMILIES:
            usual = 32 if data.n_rows < 300 else 128 if data.n_rows < 3000 else 256
            private = {name: private.get(name, min(usual // 4, f.size)) for name, f in views.items()}
            sizes = {asked.argument: n_shared or usual, "n_private": private, "hidden_family": family}
            return ModelSpec(self._accepted(sizes))

        if self._has_linear_factors():  # Factors that the data don't support fade, so the sizes are generous.
            n_columns = sum(f.size for f in views.values())
            n_shared = n_shared or max(min(_USUAL_LINEAR_FACTORS, data.n_rows // 8, n_columns // 3), 1)
            usual = min(_USUAL_LINEAR_FACTORS // max(len(views), 4), data.n_rows // 16) * (len(views) > 1)
            private = {name: private.get(name, min(usual, math.prod(f.unit_shape) // 4)) for name, f in views.items()}
            return ModelSpec(self._accepted({asked.argument: n_shared, "n_private": private, "hidden_family": family}))

        total = (n_shared or 0) + sum(private.values())
        if total > MOST_FACTORS:
            raise ValueError(
                f"{asked.argument} and n_private come to {total:,} {family} units, and the limit is {MOST_FACTORS:,},"
                " since their cost grows as the cube of their number. Use fewer, or hidden_family='bernoulli'."
            )
        label = self._label_block()
        most_components = MAX_PROTOTYPES if asked.family is None else 0
        # The shared units alone must model what the columns of one table have in common.
        absorb = n_shared is None and asked.n_private == 0 and (self._is_one_table or len(self.schema_.groups) == 1)
        selection = select(views, data, n_shared, private, most_components, self._target_blocks(), label, absorb=absorb)
        plan = selection.plan
        sizes = {asked.argument: plan.n_shared, "n_private": plan.n_private, "n_prototypes": plan.n_prototypes}
        self.options_ = self._accepted(sizes | ({"label": label} if label else {}) | {"hidden_family": family})
        blank: Any = self._build()
        return ModelSpec(self.options_, FactorInitializer(blank, blank.factors, selection))

    def _feature_sizes(self) -> dict[str, int]:
        # The mixture's responsibilities would be up to thousands of columns, and the other units' means reflect them.
        return {name: size for name, size in super()._feature_sizes().items() if name not in (PROTOTYPE, SIZE)}

    def _has_linear_factors(self) -> bool:
        """Whether the energy is to be a `LinearFactors` term."""
        return needs_linear_factors(self.schema_.blocks) and self._hidden_family() == "gaussian"

    def _self_conditioned(self) -> Collection[str]:
        """A `LinearFactors` term has effects of its own, except on Gaussian views, whose effect is subtracted."""
        if not (self._has_linear_factors() and self._accepted({"covariates": None})):
            return ()
        return [name for name, family in self.schema_.blocks.items() if not family.quadratic]

    def _accepted(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the options that the energy's constructor names."""
        names = inspect.signature(self.Energy.__init__).parameters
        return {name: value for name, value in options.items() if name in names}

    def _hidden_family(self) -> str:
        """The family that was asked for, checked; by default Gaussian wherever the views allow it."""
        asked = self._sizes()
        private = self._private_sizes(asked.n_private)
        family = asked.family
        if family is None:  # Counts may be coupled to the mixture indicator, but their private units must be bounded.
            views = self.schema_.blocks.items()
            suits = all(suits_factors(f) or (is_counts(f) and not private.get(name)) for name, f in views)
            family = "gaussian" if suits or needs_linear_factors(self.schema_.blocks) else "bernoulli"
        hidden_units(family, 1)
        return family

    def _label_block(self) -> str | None:
        """The target's block, if it is a class label that can be coupled to the mixture indicator alone."""
        blocks = self._target_blocks()
        asked = self._sizes()
        if len(blocks) != 1 or asked.family or not self._accepted({"label": blocks[0]}):
            return None
        has_private_units = self._private_sizes(asked.n_private).get(blocks[0])
        is_label = 0 < n_classes(self.schema_.blocks[blocks[0]]) <= MAX_PROTOTYPES
        return blocks[0] if is_label and not has_private_units else None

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

    def _is_tuned_for_target(self, schema: Schema, data: Encoded) -> bool:
        """Whether this unfitted model would be estimated without steps, for a class label or a rarely known target."""
        trial = copy.copy(self).set_params(epochs=self.epochs or None)
        trial.schema_ = schema
        target = trial._target_blocks()
        if not target or trial._asks_for_steps() or trial._hidden_family() != "gaussian":
            return False
        if not (is_fully_estimated(schema.blocks) and estimate_suffices(schema.blocks, data, target)):
            return False
        return bool(trial._label_block()) or data.n_observed(target) <= _FEW_LABELS
