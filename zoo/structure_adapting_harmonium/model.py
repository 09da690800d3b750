"""The structure-adapting harmonium as a model."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx
from jax import Array
from sklearn.utils.validation import check_is_fitted

from mvh import Energy, EnergyModel, Family, Gaussian
from mvh.extend import Blocks, Encoded, ModelSpec, State, has_size, positive_integer, warn
from mvh.zoo._harmoniums import SIZE
from mvh.zoo.structure_adapting_harmonium.term import MIN_SHARE, SwitchedFactors, SwitchInitializer, select

FACTOR = "factor"
_USUAL_LIMIT = 15


class StructureAdaptingEnergy(Energy):
    """`|z|^2 / 2 - sum over views of log p(v | (switches * loadings) z)`, for one block of factors z."""

    _normalisable = True

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        n_factors: int = _USUAL_LIMIT,
        min_share: float = MIN_SHARE,
        covariates: Mapping[str, Family] | None = None,
    ) -> None:
        n_counts = sum(map(has_size, views.values()))
        self.visible = views
        self.hidden = {FACTOR: Gaussian(n_factors)} | ({SIZE: Gaussian(n_counts)} if n_counts else {})
        self.inputs = Blocks(covariates or {})
        roles: dict[str, Any] = {"shared": FACTOR, "size": SIZE if n_counts else None, "covariates": covariates}
        self.term = SwitchedFactors(views, self.hidden, **roles, min_share=min_share, rngs=rngs)

    def energy(self, s: State) -> Array:
        return self.term(s)

    def penalty(self) -> Array:
        return self.term.penalty()


class StructureAdaptingHarmonium(EnergyModel):
    """A few readable factors, each of which learns which views it touches, and which of their columns.

    It follows Kang and Choi (2013) in having one hidden block with a switch between each unit and each view. The
    factors are named `factor_0`, `factor_1` and so on, by falling variance explained. Each one's sign makes the sum of
    its cubed loadings positive. Counts get a size factor for each row, which is not among the features.

    Args:
        n_factors: the most factors to keep. By default 15.
        min_share: a factor is kept if its shares of the views' variances add up to this.

    The other arguments are those of `mvh.EnergyModel`.

    Examples:
        >>> import mvh, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> both, own = rng.normal(size=(2, 200, 1))
        >>> signals = {"a": both * np.ones(20), "b": both * (np.arange(12) < 6) + own * (np.arange(12) >= 6)}
        >>> views = {name: x + 0.5 * rng.normal(size=x.shape) for name, x in signals.items()}
        >>> mvh.zoo.StructureAdaptingHarmonium(random_state=0).fit(views).structure_.to_numpy().tolist()
        [[True, True], [False, True]]
    """

    Energy = StructureAdaptingEnergy
    _takes_inputs = False
    _takes_levels = False

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        min_share: float = MIN_SHARE,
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

    @property
    def structure_(self) -> pd.DataFrame:
        """Whether each factor touches each view: a table of booleans with a row for each factor."""
        check_is_fitted(self)
        loadings = self._stated_loadings()
        touched = {
            view: np.any([loadings[block].any(axis=0) for block in blocks], axis=0)
            for view, blocks in self.schema_.groups.items()
            if view not in self.inputs_
        }
        return pd.DataFrame(touched, self.get_feature_names_out()).rename_axis(index="factor", columns="view")

    def _specify(self, data: Encoded) -> ModelSpec:
        most = _USUAL_LIMIT if self.n_factors is None else positive_integer(self.n_factors, "n_factors")
        self.options_ = {"n_factors": most, "min_share": self.min_share}
        largest: Any = self._build()
        selected = select(largest.term, data.sample())
        if not selected.n_factors:
            warn(
                f"No factor explains {self.min_share:.0%} of a view beyond chance, so factor_0 is 0 in every row. Check"
                " that the columns are related to each other, or lower min_share."
            )
        elif selected.n_factors == most and self.n_factors is None:
            self.notes_.append(f"The data support at least {most} factors. To allow more, raise n_factors.")
        self.options_ = self.options_ | {"n_factors": max(selected.n_factors, 1)}
        blank: Any = self._build()
        return ModelSpec(self.options_, SwitchInitializer(blank, blank.term, selected))

    def _self_conditioned(self) -> Collection[str]:
        """The term has effects of its own. It is spared the Gaussian views, whose effect is subtracted."""
        return [name for name, family in self.schema_.blocks.items() if not family.quadratic]

    def _feature_sizes(self) -> dict[str, int]:
        return {FACTOR: self.options_["n_factors"]}

    def _stated_loadings(self) -> dict[str, np.ndarray]:
        energy: Any = self.energy_
        return {name: energy.term.correlations(name) for name in energy.visible}
