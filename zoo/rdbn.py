"""The restricted deep belief network of Kang and Choi (2011)."""

from collections.abc import Sequence
from typing import Any

from mvh._encoded import Data
from mvh.estimators.stack_training import LayerTemplates
from mvh.zoo._defaults import DeepModel
from mvh.zoo.multi_view_harmonium import MultiViewEnergy, MultiViewHarmonium


class RDBN(DeepModel):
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
        families: Any = None,
        scale: bool = True,
        target: Any = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self._store(locals())

    def _tuning_epochs(self, data: Data) -> float | None:
        # A start that cross-validation fitted to the target is better than what a few held-out labels could choose.
        bottom = self._plan(len(next(iter(data.values()))))[0]
        return 0 if isinstance(bottom, MultiViewHarmonium) and bottom._start_settles(self.schema_, data) else None

    def _plan(self, rows: int) -> LayerTemplates:
        return [MultiViewHarmonium(**layer) for layer in self._settings(rows, "n_shared", "n_private")]
