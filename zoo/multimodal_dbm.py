"""The multimodal deep Boltzmann machine of Srivastava and Salakhutdinov (2012)."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh import Bernoulli, Coupling, Energy, EnergyModel, Family, Unary
from mvh.extend import Encoded, ModelSpec, State, TrainConfig, positive_integer
from mvh.zoo._defaults import by_prediction, sizes_of, usual_width


class DBMEnergy(Energy):
    """`U(c) + sum over views of [U(v) + U(h1) + ... + U(hL) - v'W1 h1 - h1'W2 h2 - ... - hL'Wc]`.

    Each view has a pathway of binary layers h1 to hL, and the pathways meet in the binary joint layer c.
    """

    def __init__(
        self, views: Mapping[str, Family], *, rngs: nnx.Rngs, n_shared: int = 16, n_private: int | Sequence[int] = 16
    ) -> None:
        widths = n_private if isinstance(n_private, Sequence) else (n_private,)
        if not widths:
            raise ValueError("n_private needs a width for at least one layer. With none, the model is an RBM.")
        layers = [Bernoulli(positive_integer(n, "Each layer of n_private")) for n in widths]
        paths = {view: {f"hidden{i}_{view}": units for i, units in enumerate(layers, 1)} for view in views}
        self.visible = views
        self.hidden = {
            **{name: f for path in paths.values() for name, f in path.items()},
            "shared": Bernoulli(n_shared),
        }
        self.edges = tuple(edge for view, path in paths.items() for edge in itertools.pairwise([view, *path, "shared"]))
        self.own = nnx.Dict({name: Unary(family) for name, family in self.blocks.items()})
        self.up: nnx.Dict = nnx.Dict()
        for lower, upper in self.edges:  # Between hidden layers, weights near 0 would pass neither signal nor gradient.
            first, second = self.blocks[lower], self.blocks[upper]
            scale = 0.01 if lower in views else 2 / (first.size + second.size) ** 0.5
            self.up[lower] = Coupling(first, second, rngs=rngs, scale=scale)

    def energy(self, s: State) -> Array:
        own = sum(self.own[name](s[name]) for name in self.blocks)
        return jnp.asarray(own + sum(self.up[lower](s[lower], s[upper]) for lower, upper in self.edges))


class MultimodalDBM(EnergyModel):
    """A pathway of hidden layers for each view, and a joint layer on top. All layers are trained together.

    Args:
        n_shared: the number of units in the joint layer, whose means are the features.
        n_private: the width of each layer of a pathway, from the bottom. A number gives one layer, as does the default.

    The other arguments are those of `mvh.EnergyModel`.
    """

    Energy = DBMEnergy

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Sequence[int] | None = None,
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
        n_private = vars(self)["n_private"]
        widths = usual_width(data.n_rows) if n_private is None else n_private
        return ModelSpec(sizes_of(self, n_shared=usual_width(data.n_rows)) | {"n_private": widths})

    def _train_config(self, default: TrainConfig, energy: Any) -> TrainConfig:
        # Longer steps between wide layers lock them to each other. And a deep model gains slowly, so it is given time.
        widest = max(family.size for family in energy.hidden.values())
        return dataclasses.replace(
            by_prediction(self, default), rate=min(default.rate, 0.64 / widest), least_steps=1000
        )

    def _feature_sizes(self) -> dict[str, int]:
        return {"shared": self.energy_.hidden["shared"].size}
