"""The conditional restricted deep belief network that Kang and Choi (2011) leave as future work."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flax import nnx
from jax import Array
from sklearn.base import clone

from mvh import EnergyModel, Family, Stack
from mvh.extend import Encoded, State, TrainConfig, UnsuitableDataError, naming_layer, positive_integer
from mvh.zoo._defaults import TRAINING, brief_pretraining, per_layer
from mvh.zoo.conditional_rdbn.terms import Conditioning, Network
from mvh.zoo.multi_view_harmonium import MultiViewEnergy

MOST_LANDMARKS = 8192
_USUAL_LANDMARKS = 5120
_RATE = 1e-3


class ConditionalEnergy(MultiViewEnergy):
    """The multi-view harmonium of the outputs, with binary hidden units, less `sum over blocks b of b'V f(x)`.

    The features f(x) are a network's, of the `inputs` x: by default the first view. A Gaussian view has its mean moved
    instead, which gives the same family of distributions.
    """

    _shared_blocks = ("shared",)
    _initialize_takes_missing_values = True

    def __init__(
        self,
        views: Mapping[str, Family],
        *,
        rngs: nnx.Rngs,
        inputs: Collection[str] | None = None,
        network: Network | None = None,
        n_landmarks: int = 0,
        n_shared: int = 16,
        n_private: int = 4,
    ) -> None:
        self.inputs = {name: views[name] for name in inputs or list(views)[:1]}
        outputs = {name: family for name, family in views.items() if name not in self.inputs}
        super().__init__(outputs, rngs=rngs, n_shared=n_shared, n_private=n_private, hidden_family="bernoulli")
        self.conditioning = Conditioning(self, network, n_landmarks, rngs=rngs)

    def energy(self, s: State) -> Array:
        moved, driven = self.conditioning(s)
        return super().energy(moved) + driven


class ConditionalRDBN(Stack):
    """An RDBN of the output views, with every layer conditioned on the input views, which are never modelled.

    Args:
        n_shared, n_private: the numbers of binary units, as a tuple with an entry for each hidden layer or one for all.
        inputs: a view or a list of them. By default, every view but the target; without a target, the first view.
        network: a Flax class, or a tuple with one for each layer. It is built as `network(inputs, rngs=rngs)`, with
            inputs name -> family, and called on one example, name -> array, to give features. By default a perceptron.
        n_landmarks: the training rows kept for a kernel ridge regression, which the network then corrects. By
            default all, up to 5,120; and none if `network` is given.

    The other arguments are `RDBN`'s.
    """

    Energy = ConditionalEnergy
    inputs: Any
    n_landmarks: int | None

    def __init__(
        self,
        n_shared: int | Sequence[int | None] | None = None,
        n_private: int | Sequence[int | None] | None = None,
        *,
        inputs: Any = None,
        network: Network | Sequence[Network | None] | None = None,
        n_landmarks: int | None = None,
        trainer: Any = None,
        epochs: float | Sequence[float | None] | None = None,
        batch_size: int | Sequence[int | None] | None = None,
        learning_rate: float | Sequence[float | None] | None = None,
        optimizer: Any = None,
        inference: str | None = None,
        sweeps: int | None = None,
        fine_tune: bool | float = True,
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

    def _layer_templates(self, data: Encoded) -> list[Any]:
        inputs = self._input_blocks()
        layers = []
        for i, settings in enumerate(per_layer(self, "n_shared", "n_private", "network", *TRAINING)):
            network = settings.pop("network")
            options = {"inputs": inputs, "network": network, "n_landmarks": 0 if i else self._landmarks(data.n_rows)}
            with naming_layer(i):
                for name, usual in (("n_shared", 64), ("n_private", 32)):
                    size = settings.pop(name)
                    default = usual // 2 if data.n_rows < 500 else usual
                    options[name] = default if size is None else positive_integer(size, name)
            if self.fine_tune and all(value is None for value in settings.values()):
                settings |= brief_pretraining(data.n_rows)
            if settings["optimizer"] is None and settings["learning_rate"] is None:
                settings["learning_rate"] = _RATE / 3
            layers.append(EnergyModel(self.Energy, options=options, **settings))
        return layers

    def _train_config(self, default: TrainConfig) -> TrainConfig:
        if self._landmarks(1) == 0:
            return dataclasses.replace(default, rate=3 * _RATE)
        # Kernel ridge leaves only small corrections to learn. It is evaluated leave-one-out on the rows that it keeps,
        # and noise in the inputs would stop it from recognising them.
        trainer = clone(default.trainer).set_params(entries=0.25, noise=0.0)
        return dataclasses.replace(default, trainer=trainer, rate=_RATE, least_steps=150)

    def _input_blocks(self) -> list[str]:
        schema, asked = self.schema_, self.inputs
        if len(schema.groups) < 2:
            raise UnsuitableDataError(
                f"{type(self).__name__} needs an input view and an output view. For one, use RDBN."
            )
        if asked is None:
            asked = [view for view in schema.groups if view != schema.target][: 1 if schema.target is None else None]
        views = {schema.view_name(view) for view in (asked if isinstance(asked, list | tuple | set) else [asked])}
        if schema.target in views:
            raise ValueError(
                f"The target {schema.target!r} is among the inputs, which are never predicted. Take it out."
            )
        if not 0 < len(views) < len(schema.groups):
            raise ValueError(f"inputs must name some of the views {list(schema.groups)}, but not all; got {asked!r}.")
        return [block for view, blocks in schema.groups.items() if view in views for block in blocks]

    def _landmarks(self, rows: int) -> int:
        """By default a round number, so that data of about one size share compiled code."""
        n = self.n_landmarks
        if n is None:
            own = any(layer["network"] is not None for layer in per_layer(self, "network"))
            return 0 if own else min(-(-rows // 256) * 256, _USUAL_LANDMARKS)
        if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 0 <= n <= MOST_LANDMARKS:
            raise ValueError(f"n_landmarks must be a whole number from 0 to {MOST_LANDMARKS:,}, or None; got {n!r}.")
        return int(n)
