"""What a model supplies. It sees only encoded blocks: always all of them, in scaled units, with NaN for a gap."""

from collections.abc import Collection
from typing import Any, ClassVar, NoReturn

import numpy as np

from mvh.data.containers import Name
from mvh.estimators.encoding import Data


class Hooks:
    """A hook that a model leaves undefined makes the calls that need it raise NotImplementedError."""

    _streams: ClassVar[bool] = False
    """Whether `_fit` takes each block as a `Stream`, and reads a few rows at a time. If not, it gets whole arrays."""

    def _unsupported(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} can't {what}. MultiViewHarmonium and LinearGaussian can.")

    def _fit(self, data: Data) -> None:
        """Learn from every block. `schema_` and `seed_` are set, and `grouping_of(data)` gives validation folds."""
        raise NotImplementedError(f"{type(self).__name__} must define _fit(self, data).")

    def _input_views(self) -> tuple[Name, ...]:
        """The views that the fitted model conditions on, and neither predicts nor scores."""
        return ()

    def _check_inputs(self, given: Collection[Name]) -> None:
        """Refuse a call that is given only these views, if the model needs others."""

    def _for_task(self, given: Data, task: object) -> Data:
        """A chunk as `score` will show it to `_infer` for one of its tasks. Each task is given every chunk in turn."""
        return given

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        """Block -> (mean, variance or None) given the observed entries, in full shape. Only the gaps are used."""
        self._unsupported("predict or impute views")

    def _transform(self, data: Data) -> Any:
        """The features, (rows, k)."""
        self._unsupported("give latent features")

    def _feature_names(self) -> list[str]:
        """The names of the features."""
        self._unsupported("give latent features")

    def _sample(self, n: int, data: Data | None, seed: int) -> dict[str, Any]:
        """Block -> (n, *shape), or (n, rows, *shape) given data."""
        self._unsupported("draw samples")

    def _log_likelihood(self, data: Data) -> Any:
        """The log density of each row's observed entries, in scaled units."""
        self._unsupported("give a log-likelihood")

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What was learned: plain values (families, arrays and fitted models may be among them), and named arrays."""
        self._unsupported("be saved")

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """The inverse of `_state`. The constructor's arguments, `schema_` and `seed_` are set."""
        self._unsupported("be loaded")
