"""The multi-view harmonium of Kang and Choi (2011)."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh import Categorical, Coupling, Energy, Family, Gaussian, Unary
from mvh.extend import Blocks, LinearFactors, State, has_size, initialize_terms
from mvh.zoo._harmoniums import FACTOR_FAMILIES, SIZE, HarmoniumModel, Sizes, hidden_units, needs_linear_factors
from mvh.zoo.factor_mixture.energy import PROTOTYPE, FactorMixture


class MultiViewEnergy(Energy):
    """`U(c) + sum over views of [U(v) + U(h) - v'Wc - v'Ph]`, with shared units c and each view's private units h.

    With hidden units of a Gaussian kind, W and P are computed by the `FactorMixture` term, which keeps the energy
    normalisable. It can add a mixture indicator k, the block "prototype", with energy `U(k) - k'Nc`. A view that is
    named as the `label` is coupled to k alone.

    Negative-binomial counts can't be coupled to Gaussian units in that way, so with them the whole energy is a
    `LinearFactors` term. It adds the block "size" of the rows' size factors, and conditions on any `covariates`.
    """

    _shared = "shared"

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        n_shared: int = 16,
        n_private: int | Mapping[str, int] = 4,
        hidden_family: str = "gaussian",
        n_prototypes: int = 0,
        label: str | None = None,
        covariates: Mapping[str, Family] | None = None,
    ) -> None:
        sizes = n_private if isinstance(n_private, Mapping) else {name: n_private for name in views if name != label}
        shared = hidden_units(hidden_family, n_shared)
        private = {name: hidden_units(hidden_family, sizes[name]) for name in views if sizes.get(name)}
        prototype = {PROTOTYPE: Categorical(1, classes=n_prototypes)} if n_prototypes else {}
        self.visible = views
        self.hidden = {self._shared: shared, **{f"private_{name}": f for name, f in private.items()}, **prototype}
        own_blocks = {name: f"private_{name}" for name in private}
        if hidden_family == "gaussian" and needs_linear_factors(views) and not (n_prototypes or label):
            self._normalisable = True
            self.hidden = {**self.hidden, SIZE: Gaussian(sum(map(has_size, views.values())))}
            self.inputs: Mapping[str, Family] = Blocks(covariates or {})
            roles: dict[str, Any] = {"shared": self._shared, "private": own_blocks, "size": SIZE}
            self.factors: Any = LinearFactors(views, self.hidden, **roles, covariates=covariates, rngs=rngs)
        elif hidden_family in FACTOR_FAMILIES:
            self._normalisable = True
            self.factors = FactorMixture(
                views,
                self.hidden,
                shared=self._shared,
                indicator=PROTOTYPE if n_prototypes else None,
                private=own_blocks,
                label=label or None,
                prune=False,
                rngs=rngs,
            )
        elif n_prototypes or label:
            raise ValueError(f"Prototypes need hidden units of a Gaussian kind; got {hidden_family!r}.")
        else:
            self.own = nnx.Dict({name: Unary(family) for name, family in self.blocks.items()})
            self.to_shared = nnx.Dict({name: Coupling(f, shared, rngs=rngs) for name, f in views.items()})
            self.to_private = nnx.Dict({name: Coupling(views[name], f, rngs=rngs) for name, f in private.items()})

    def energy(self, s: State) -> Array:
        if hasattr(self, "factors"):
            return self.factors(s)
        own = sum(self.own[name](s[name]) for name in self.blocks)
        shared = sum(term(s[name], s[self._shared]) for name, term in self.to_shared.items())
        private = sum(term(s[name], s[f"private_{name}"]) for name, term in self.to_private.items())
        return jnp.asarray(own + shared + private)

    initialize = initialize_terms


class MultiViewHarmonium(HarmoniumModel):
    """Hidden units that all views share, and private ones for each view.

    Args:
        n_shared: the number of shared units. By default it is chosen from the data.
        n_private: the number of private units for every view, or view -> number.
        hidden_family: "gaussian", "truncated_gaussian", "double_relu", "bernoulli", "spin", "multinomial",
            "noisy_relu", or your own subclass of `mvh.Family`. By default the units are Gaussian, with a mixture as
            their prior wherever cross-validation finds that it helps.

    The other arguments are those of `mvh.EnergyModel`.

    Examples:
        >>> import mvh
        >>> views, _ = mvh.datasets.load_digit_halves()
        >>> left, right = views
        >>> model = mvh.zoo.MultiViewHarmonium(8, 2, random_state=0).fit({k: x[:200] for k, x in views.items()})
        >>> model.predict({left: views[left][:5]}, right).shape == views[right][:5].shape
        True
    """

    Energy = MultiViewEnergy

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Any, int] | None = None,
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
        self.n_shared = n_shared
        self.n_private = n_private
        self.hidden_family = hidden_family
        self._store(locals())

    def _sizes(self) -> Sizes:
        return Sizes("n_shared", self.n_shared, self.n_private, self.hidden_family)
