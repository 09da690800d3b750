"""The restricted deep belief network of Kang and Choi (2011)."""

from collections.abc import Sequence
from typing import Any

from mvh import Stack
from mvh.extend import Encoded
from mvh.zoo._defaults import harmonium_layers
from mvh.zoo.multi_view_harmonium import MultiViewEnergy, MultiViewHarmonium


class RDBN(Stack):
    """A stack of multi-view harmoniums, in which only each layer's private units feed the next.

    The sizes, `hidden_family` and the settings of greedy training (`trainer` to `optimizer`) are those of
    `MultiViewHarmonium`. Each is a tuple with an entry for each hidden layer, or one value for all. With no tuple there
    are two hidden layers, which the paper counts as three. The other arguments are those of `mvh.Stack`.

    The paper's recipe is `trainer=mvh.CD(1), optimizer="sgd", fine_tune=False, inference="gibbs"`.
    """

    Energy = MultiViewEnergy

    def __init__(
        self,
        n_shared: int | Sequence[int | None] | None = None,
        n_private: Any = None,
        *,
        hidden_family: str | Sequence[str | None] | None = None,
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

    def _layer_templates(self, data: Encoded) -> list[MultiViewHarmonium]:
        return [MultiViewHarmonium(**layer) for layer in harmonium_layers(self, data.n_rows, "n_shared", "n_private")]

    def _fine_tuning_epochs(self, data: Encoded) -> float | None:
        # Cross-validation has then tuned the bottom layer on all the labels. Early stopping would judge by a few.
        return 0 if self._layer_templates(data)[0]._is_tuned_for_target(self.schema_, data) else None
