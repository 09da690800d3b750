"""What the training loop asks of a trainer."""

from typing import Any

from jax import Array
from sklearn.base import BaseEstimator

from mvh.energies.base import Energy
from mvh.training.batches import Batch


class Trainer(BaseEstimator):
    """A recipe for gradients. Both methods run inside `jit`; the constructor only stores its arguments."""

    def init(self, key: Array, energy: Energy, batch: Batch) -> Any:
        """The arrays to carry from step to step, such as persistent chains."""
        return None

    def loss(self, key: Array, energy: Energy, carry: Any, batch: Batch) -> tuple[Array, Any]:
        """A scalar whose gradient with respect to the energy's parameters is descended, and the next carry."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, key, energy, carry, batch).")


def check_trainer(trainer: Any) -> None:
    """Refuse something that is no trainer. Any object with the two methods is one."""
    if isinstance(trainer, type) or not (hasattr(trainer, "init") and hasattr(trainer, "loss")):
        raise ValueError(f"trainer must be an object with init and loss, such as mvh.PCD(); got {trainer!r}.")
