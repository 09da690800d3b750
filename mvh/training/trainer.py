"""What the training loop asks of a trainer."""

import contextlib
import copy
import io
import pickle
import types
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


class Snapshot:
    """A copy of a trainer that compiled code can be keyed on: equal settings reuse it, changed ones don't."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = copy.deepcopy(trainer)
        self._key: object = object()
        code: list[object] = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                # Classes and functions count by identity: in a notebook, a name may come to mean other code.
                if not isinstance(value, type | types.FunctionType):
                    return None
                code.append(value)
                return len(code)

        with contextlib.suppress(AttributeError, TypeError, pickle.PicklingError), io.BytesIO() as settings:
            Pickler(settings).dump(trainer)
            self._key = settings.getvalue(), *code

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key


def check_trainer(trainer: Any) -> None:
    """Refuse something that is no trainer. Any object with the two methods is one."""
    if isinstance(trainer, type) or not (hasattr(trainer, "init") and hasattr(trainer, "loss")):
        raise ValueError(f"trainer must be an object with init and loss, such as mvh.PCD(); got {trainer!r}.")
