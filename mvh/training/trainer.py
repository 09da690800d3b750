"""The interface between a trainer, which defines a loss, and the training loop, which minimises it."""

from typing import Any

from jax import Array
from sklearn.base import BaseEstimator

from mvh._pickling import restore_with_defaults
from mvh.energies.base import Energy
from mvh.training.batches import Batch

Carry = Any
"""A pytree of arrays that a trainer keeps from one step to the next, such as persistent chains. It may be None."""


class Trainer(BaseEstimator):
    """A training objective. Both methods run inside `jit`, and the constructor only stores its arguments.

    Subclassing is optional: any object with these two methods is a trainer.
    """

    def init(self, key: Array, energy: Energy, batch: Batch) -> Carry:
        """The carry before the first step.

        Args:
            key: A JAX random key.
            energy: The model at its initial parameters.
            batch: The first batch.

        Returns:
            The arrays to carry from step to step, such as persistent chains. By default None.
        """
        return None

    def loss(self, key: Array, energy: Energy, carry: Carry, batch: Batch) -> tuple[Array, Carry]:
        """The loss of one step, without the energy's `penalty`, which the loop adds.

        Args:
            key: A JAX random key for this step.
            energy: The model. The loss is differentiated with respect to its parameters.
            carry: From `init`, or from the previous step.
            batch: This step's rows.

        Returns:
            A scalar whose gradient is descended; and the next carry, with the structure and shapes of `carry`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, key, energy, carry, batch).")

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_with_defaults(self, state)


def check_trainer(trainer: object) -> None:
    """Raise ValueError unless this is an instance with `init` and `loss`."""
    if isinstance(trainer, type) or not (hasattr(trainer, "init") and hasattr(trainer, "loss")):
        raise ValueError(f"trainer must be an object with init and loss, such as mvh.PCD(); got {trainer!r}.")


def adds_penalty(trainer: Any) -> bool:
    """Whether a trainer's `loss`, or that of one that it holds, calls `penalty` itself. The loop then doesn't."""
    codes = (getattr(vars(cls).get("loss"), "__code__", None) for cls in type(trainer).__mro__)
    if any(code is not None and "penalty" in code.co_names for code in codes):
        return True
    held = (x for x in getattr(trainer, "__dict__", {}).values() if hasattr(x, "init") and hasattr(x, "loss"))
    return any(map(adds_penalty, held))
