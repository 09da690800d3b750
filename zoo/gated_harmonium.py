"""A harmonium with the factored three-way interactions of Memisevic and Hinton (2010)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh import Bernoulli, Coupling, Energy, EnergyModel, Family, Gaussian, Unary
from mvh.extend import Encoded, Filters, ModelSpec, State, TrainConfig
from mvh.zoo._defaults import by_prediction, sizes_of, usual_width
from mvh.zoo.factor_mixture.energy import suits_factors

PARTNER = "hidden_partner"


class GatedEnergy(Energy):
    """`U(h) + sum over views of [U(v) - v'Wh] - sum over factors f of g_f(h) (A'x)_f (B'y)_f`, with binary gates h.

    Every pair of views x, y has the last term, with one set of filters for each view. The gains g are linear in h, and
    scaled to be less than 1 / (the number of Gaussian views - 1) in size. With the bound on `Filters`, that keeps the
    energy normalisable. Counts are coupled only to the gates, and a lone view is paired with Gaussian hidden units.
    """

    _normalisable = True

    def __init__(self, views: Mapping[str, Family], *, rngs: nnx.Rngs, n_hidden: int = 16, n_factors: int = 16) -> None:
        gates = Bernoulli(n_hidden)
        paired = {name: family for name, family in views.items() if suits_factors(family)}
        partner = {PARTNER: Gaussian(n_factors, learn_variance=False)} if len(paired) == 1 else {}
        self.visible = views
        self.hidden = {"hidden": gates, **partner}
        self.own = nnx.Dict({name: Unary(family) for name, family in self.blocks.items()})
        self.wing = nnx.Dict({name: Coupling(family, gates, rngs=rngs) for name, family in views.items()})
        self.filters = nnx.Dict(
            {
                name: Filters({name: f}, n_factors, rngs=rngs, scale=(f.size + n_factors) ** -0.5)
                for name, f in paired.items()
            }
        )
        # Each Gaussian view is paired with this many others, among which its curvature must be shared.
        self.rivals = max(sum(family.quadratic for family in paired.values()) - 1, 1)
        # A factor starts with one gate. Weights spread over many would leave it weak unless they all agreed.
        self.gating = nnx.Param(jnp.eye(n_hidden)[jnp.arange(n_factors) % n_hidden])
        # The part of each gain that depends on no gate.
        self.steady = nnx.Param(jnp.ones(n_factors))

    def energy(self, s: State) -> Array:
        total: Array | int = sum(self.own[name](s[name]) for name in self.blocks)
        total += sum(self.wing[name](s[name], s["hidden"]) for name in self.visible)
        gating, steady = self.gating[...], self.steady[...]
        reach = jnp.abs(gating).sum(axis=1) + jnp.abs(steady)
        gains = (gating @ (2 * s["hidden"] - 1) + steady) * (1 / (self.rivals * jnp.sqrt(1 + reach**2)))
        earlier = s.get(PARTNER, 0.0)
        for filters in self.filters.values():
            responses = filters(s, self.own)
            total -= gains @ (responses * earlier)
            earlier += responses
        return jnp.asarray(total)


class GatedHarmonium(EnergyModel):
    """Binary gates that choose how the views are related, beside what they hold.

    Args:
        n_hidden: the number of gates, whose probabilities are the features.
        n_factors: the number of filters for each view.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy = GatedEnergy

    def __init__(
        self,
        n_hidden: int | None = None,
        n_factors: int | None = None,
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
        widest = max(family.size for family in self.schema_.blocks.values())
        width = usual_width(data.n_rows)
        return ModelSpec(sizes_of(self, n_hidden=width, n_factors=min(width, 2 * widest)))

    def _train_config(self, default: TrainConfig, energy: Any) -> TrainConfig:
        return by_prediction(self, default)

    def _feature_sizes(self) -> dict[str, int]:
        return {"hidden": self.energy_.hidden["hidden"].size}
