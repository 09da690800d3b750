"""What the zoo's harmoniums share: hidden families by name, and sizes and starts chosen from the data."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

from mvh.data.messages import suggest
from mvh.energies.base import Energy
from mvh.energies.factors import PROTOTYPE
from mvh.estimators.base import Data
from mvh.estimators.energy_model import Design, EnergyModel
from mvh.estimators.recipes import Recipe, default_recipe
from mvh.families import Bernoulli, Gaussian, NoisyReLU, Poisson, TruncatedGaussian
from mvh.families.base import Family, positive_integer
from mvh.training.starts.factor_terms import plan_factors, start_factors

FACTOR_FAMILIES = ("gaussian", "truncated_gaussian")
"""Hidden units that need the `Factors` term to be normalisable."""
_HIDDEN_FAMILIES = {
    "gaussian": Gaussian,
    "truncated_gaussian": TruncatedGaussian,
    "bernoulli": Bernoulli,
    "noisy_relu": NoisyReLU,
}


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

    def _harmonium(self, data: Data, shared: tuple[str, Any], n_private: Any, family: str | None) -> Design:
        """Fill in what the caller left out. `shared` is the name and value of the argument that sizes that block."""
        views, (argument, n_shared) = self.schema_.blocks, shared
        n_shared = None if n_shared is None else positive_integer(n_shared, argument)
        private = self._private_sizes(n_private)
        prototypes = family is None
        if family is None:  # A Poisson view's private units must be bounded.
            family = (
                "bernoulli"
                if any(isinstance(views[name], Poisson) and n for name, n in private.items())
                else "gaussian"
            )
        hidden_units(family, 1)
        rows = len(next(iter(data.values())))
        if family not in FACTOR_FAMILIES:
            usual = 32 if rows < 300 else 128 if rows < 3000 else 256
            sizes = {name: private.get(name, min(usual // 4, f.size)) for name, f in views.items()}
            return Design({argument: n_shared or usual, "n_private": sizes, "hidden_family": family}, None)
        plan = plan_factors(views, data, n_shared, prototypes)
        options = {argument: plan.n_shared, "n_private": plan.n_private | private, "hidden_family": family}
        start = functools.partial(_start, smoothing=plan.smoothing)
        return Design(options | {"n_prototypes": plan.n_prototypes}, start)

    def _private_sizes(self, n_private: Any) -> dict[str, int]:
        """Block -> its number of private units, for those that the caller sized. A view's are shared among its blocks."""
        schema, sizes = self.schema_, {}
        by_view = n_private if isinstance(n_private, Mapping) else dict.fromkeys(schema.groups, n_private)
        for view, n in by_view.items():
            blocks = sorted(schema.groups[schema.view_name(view)], key=lambda name: -schema.blocks[name].size)
            if n is not None and (isinstance(n, bool) or not isinstance(n, numbers.Integral) or n < 0):
                raise ValueError(f"n_private must be a whole number, 0 or more, or view -> such a number; got {n!r}.")
            if n is not None:
                sizes |= {name: len(range(i, n, len(blocks))) for i, name in enumerate(blocks)}
        return sizes

    def _recipe(self, energy: Energy, data: Data) -> Recipe:
        return default_recipe(energy, len(self.schema_.groups), started=hasattr(energy, "factors"))

    def _feature_sizes(self) -> dict[str, int]:
        # The prototype's probabilities would be up to thousands of columns, and the other units' means reflect them.
        return {name: size for name, size in super()._feature_sizes().items() if name != PROTOTYPE}


def _start(energy: Any, data: Data, smoothing: Any) -> None:
    start_factors(energy.factors, data, smoothing)
