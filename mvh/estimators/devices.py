"""Copying a model whose `devices` lists JAX devices, which can't be copied themselves."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn.base import BaseEstimator

from mvh.training.devices import portable


class KeepsDevices(BaseEstimator):
    """A clone has the same devices. A pickle has their names, so that it loads on any machine."""

    def __sklearn_clone__(self) -> Self:
        twin = super(KeepsDevices, self._bare()).__sklearn_clone__()
        twin.__dict__.update({name: value for name, value in vars(self).items() if name == "devices"})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return _named(super().__getstate__())

    def _bare(self) -> Self:
        bare = object.__new__(type(self))
        bare.__dict__ = _named(vars(self))
        return bare


def _named(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: portable(value) if name == "devices" else value for name, value in state.items()}
