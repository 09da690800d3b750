"""The restricted Boltzmann machine (Smolensky 1986)."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from mvh import Family
from mvh.zoo._harmoniums import HarmoniumModel, Sizes
from mvh.zoo.harmonium import HarmoniumEnergy


class RBMEnergy(HarmoniumEnergy):
    """`-a'v - b'h - v'Wh`, with binary h."""

    def __init__(self, views: Mapping[str, Family], *, rngs: nnx.Rngs, n_hidden: int = 16) -> None:
        super().__init__(views, rngs=rngs, n_hidden=n_hidden, hidden_family="bernoulli")


class RBM(HarmoniumModel):
    """A harmonium with `n_hidden` binary units. Columns that aren't binary keep their own family."""

    Energy = RBMEnergy

    def __init__(
        self,
        n_hidden: int | None = None,
        *,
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
        self.n_hidden = n_hidden
        self._store(locals())

    def _sizes(self) -> Sizes:
        return Sizes("n_hidden", self.n_hidden, 0, "bernoulli")
