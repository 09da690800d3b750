"""The conditional restricted deep belief network that Kang and Choi (2011) leave as future work."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flax import nnx
from jax import Array

from mvh.energies.base import State
from mvh.energies.conditioning import Conditioning, Network
from mvh.estimators.conditional_model import ConditionalModel
from mvh.estimators.starting import InfersGaps
from mvh.families import Family
from mvh.training.starts.conditional import start_conditioning
from mvh.zoo.multi_view_harmonium import MultiViewEnergy


class ConditionalEnergy(MultiViewEnergy):
    """The multi-view harmonium of the outputs, with binary hidden units, less `sum over blocks b of b'V f(x)`.

    The features f(x) are a network's, of the `inputs` x: by default the first view. A Gaussian view has its mean moved
    instead, which gives the same family of distributions.
    """

    _never_private = ("shared",)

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

    @InfersGaps
    def initialize(self: Any, data: State) -> None:
        start_conditioning(self.conditioning, self.own, data)


class ConditionalRDBN(ConditionalModel):
    """An RDBN of the output views, with every layer conditioned on the input views, which are never modelled.

    Args:
        n_shared, n_private: the numbers of binary units, as a tuple with an entry for each hidden layer or one for all.
        inputs: a view or a list of them. By default, every view but the target; without a target, the first view.
        network: a Flax class, or a tuple with one for each layer. It is built as `network(inputs, rngs=rngs)`, with
            inputs name -> family, and called on one example, name -> array, to give features. By default a perceptron.
        n_landmarks: the training rows kept by a radial layer, whose kernel ridge regression the network corrects. By
            default all, up to 5,120; and none if `network` is given.

    The other arguments are `RDBN`'s.
    """

    Energy = ConditionalEnergy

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
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())
