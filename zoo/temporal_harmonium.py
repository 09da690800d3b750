"""A multi-view harmonium for time series, after the conditional RBM of Taylor, Hinton and Roweis (2007)."""

from collections.abc import Mapping
from typing import Any

from flax import nnx
from jax import Array

from mvh.energies.base import State
from mvh.energies.windows import Windows
from mvh.estimators.energy_model import SWEEPS
from mvh.estimators.harmonium_model import Sizes
from mvh.estimators.sequence_model import SequenceModel
from mvh.families import Family
from mvh.training.starts.autoregression import start_temporal
from mvh.zoo.multi_view_harmonium import MultiViewEnergy, MultiViewHarmonium


class TemporalEnergy(MultiViewEnergy):
    """`U(c) + sum over views of [U(v - Au) + U(h) - v'Wc - v'Ph - u'Bc - u'Ch]`, given each view's earlier frames u.

    A is each column's own autoregression. This is the multi-view energy of a whole window of frames, with the earlier
    ones clamped, so it is normalisable whatever its parameters. The inputs are `<view>.past`, latest frame first.
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        lags: int = 2,
        n_shared: int = 16,
        n_private: int | Mapping[str, int] = 4,
        n_prototypes: int = 0,
    ) -> None:
        self.windows = Windows(views, lags)
        super().__init__(
            self.windows.tables, rngs=rngs, n_shared=n_shared, n_private=n_private, n_prototypes=n_prototypes
        )
        self.visible, self.inputs = views, self.windows.past

    def energy(self, s: State) -> Array:
        return self.factors(self.windows(s))

    def initialize(self, data: State) -> None:
        start_temporal(self.windows, self.factors, data)


class TemporalHarmonium(SequenceModel):
    """Shared and private units conditioned on earlier frames. Rows are frames, in time order.

    A row's result depends on it and on the earlier rows of its sequence, and never on later ones.

    Args:
        n_shared: the number of shared units. By default it is chosen from the data.
        n_private: the number of private units for every view, or view -> number.
        lags: how many earlier frames each frame depends on. By default 2 to 8, chosen from the data.
        sequences: the name of a view with one column that says which sequence each row is in. It is not modelled.
            Without it, the rows are one sequence.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy, Static = TemporalEnergy, MultiViewHarmonium

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Any, int] | None = None,
        *,
        lags: int | None = None,
        sequences: Any = None,
        trainer: Any = None,
        epochs: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        optimizer: Any = None,
        sweeps: int = SWEEPS,
        devices: Any = None,
        checkpoint: Any = None,
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_shared, self.n_private = n_shared, n_private
        self._store(locals())

    def _sizes(self) -> Sizes:
        return Sizes("n_shared", self.n_shared, self.n_private, None)
