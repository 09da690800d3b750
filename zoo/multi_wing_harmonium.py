"""The multi-wing harmonium of Xing, Yan and Hauptmann (2005)."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from mvh import Family
from mvh.zoo._harmoniums import HarmoniumModel, Sizes
from mvh.zoo.multi_view_harmonium import MultiViewEnergy


class MultiWingEnergy(MultiViewEnergy):
    """`U(c) + sum over views of [U(v) - v'Wc]`: the multi-view harmonium with no private units."""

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
    ) -> None:
        top: dict[str, Any] = {"n_prototypes": n_prototypes, "label": label, "covariates": covariates}
        super().__init__(views, rngs=rngs, n_shared=n_hidden, n_private=0, hidden_family=hidden_family, **top)


class MultiWingHarmonium(HarmoniumModel):
    """One block of `n_hidden` units that all views share. The other arguments are `MultiViewHarmonium`'s."""

    Energy = MultiWingEnergy

    def __init__(
        self,
        n_hidden: int | None = None,
        *,
        hidden_family: str | None = None,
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
        self.hidden_family = hidden_family
        self._store(locals())

    def _sizes(self) -> Sizes:
        return Sizes("n_hidden", self.n_hidden, 0, self.hidden_family)
