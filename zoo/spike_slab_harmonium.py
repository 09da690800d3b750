"""The spike-and-slab restricted Boltzmann machine of Courville, Bergstra and Bengio (2011), for several views."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh import Bernoulli, Coupling, Energy, EnergyModel, Family, Gaussian, Unary
from mvh.extend import Encoded, Filters, ModelSpec, State, TrainConfig
from mvh.zoo._defaults import by_prediction, sizes_of, usual_width
from mvh.zoo.factor_mixture.energy import suits_factors

SPIKE, SLAB = "hidden_spike", "hidden_slab"


class SpikeSlabEnergy(Energy):
    """`U(h) + U(s) + sum over views of [U(v) - v'W(h * s)]`, with binary spikes h and slabs s of unit variance.

    The bound on `Filters` keeps the energy normalisable even with every spike on. Counts see only the spikes.
    """

    _normalisable = True

    def __init__(self, views: Mapping[str, Family], *, rngs: nnx.Rngs, n_hidden: int = 16) -> None:
        spikes = Bernoulli(n_hidden)
        counts = [name for name, family in views.items() if not suits_factors(family)]
        self.visible = views
        self.hidden = {SPIKE: spikes, SLAB: Gaussian(n_hidden, learn_variance=False)}
        self.own = nnx.Dict({name: Unary(family) for name, family in self.blocks.items()})
        self.filters = Filters({name: f for name, f in views.items() if name not in counts}, n_hidden, rngs=rngs)
        self.wing = nnx.Dict({name: Coupling(views[name], spikes, rngs=rngs) for name in counts})

    def energy(self, s: State) -> Array:
        total: Array | int = sum(self.own[name](s[name]) for name in self.blocks)
        total += sum(term(s[name], s[SPIKE]) for name, term in self.wing.items())
        return jnp.asarray(total - self.filters(s, self.own) @ (s[SPIKE] * s[SLAB]))


class SpikeSlabHarmonium(EnergyModel):
    """Hidden units that are each a binary spike times a real slab: whether a factor is present, and how much of it.

    Args:
        n_hidden: the number of pairs. The features are the spikes' probabilities, then the slabs' means.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy = SpikeSlabEnergy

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
        self._store(locals())

    def _specify(self, data: Encoded) -> ModelSpec:
        return ModelSpec(sizes_of(self, n_hidden=usual_width(data.n_rows)))

    def _train_config(self, default: TrainConfig, energy: Any) -> TrainConfig:
        return by_prediction(self, default)
