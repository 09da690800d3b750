"""How a model of sequences reads the caller's rows, and the one call that it adds."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name
from mvh.data.views import is_one_view
from mvh.estimators import results
from mvh.estimators.arguments import Input, join
from mvh.estimators.encoding import Encoding
from mvh.estimators.sequence_queries import SequenceQueries
from mvh.estimators.sequences import Frames, in_time_order, split_sequences
from mvh.families.base import positive_integer


class SequenceCalls(SequenceQueries):
    """The view named by `sequences` is taken out of `X` before anything else sees it."""

    sequences: Name | None
    _sequential = True

    def forecast(self, X: Any, steps: int, *, return_std: bool = False) -> Any:
        """Name -> each view's expected values in the `steps` frames after those of `X`, `(steps, *shape)`.

        If `X` names its sequences, each is continued, and the shape is `(sequences, steps, *shape)`.
        """
        source, steps = self._read(X), positive_integer(steps, "steps")
        self._check_result_size(2.0 * len(source.starts) * steps * self.schema_.size)
        found = list(self._forecasts(source, steps, bool(return_std)))
        index = None if source.labelled or source.ids is None else pd.RangeIndex(1, steps + 1, name="step")
        batch = (len(found), steps) if source.labelled else (steps,)
        means, deviations = {}, {}
        for name, view in self.schema_.views.items():
            moments = [
                {block: self._finite(np.concatenate([one[block][i] for one in found])) for block in view.blocks}
                for i in range(1 + bool(return_std))
            ]
            means[name] = results.contain_values(
                view, results.to_values(view, view.decode(moments[0]).reshape(*batch, -1)), index
            )
            if return_std:
                deviations[name] = results.contain(view, view.decode_std(moments[1]).reshape(*batch, -1), index)
        return (means, deviations) if return_std else means

    def _read(self, X: Any, y: Any = None, ignore: Collection[Name | None] = ()) -> Any:
        if is_one_view(X):
            return _as_frames(super()._read(X, y, ignore), None)
        views, starts = split_sequences(in_time_order(join(X, y, self._schema.target)), self.sequences)
        return _as_frames(super()._read(views, None, ignore), starts)

    def _question(self, X: Any, view: Name | None) -> tuple[Encoding, Any]:
        if self.sequences is not None and str(view) == str(self.sequences):
            raise NotImplementedError(f"{view!r} names the sequences, and isn't predicted. MultiViewHarmonium can.")
        starts = None
        if not is_one_view(X):
            X, starts = split_sequences(in_time_order(join(X, None, None)), self.sequences)
        encoding, source = super()._question(X, view)
        return encoding, _as_frames(source, starts)

    def _input_views(self) -> tuple[Name, ...]:
        return () if self.sequences is None else (self.sequences,)

    def _check_inputs(self, given: Collection[Name]) -> None:
        """Rows whose sequences aren't named are one sequence."""


def _as_frames(source: Input, starts: np.ndarray | None) -> Frames:
    return Frames(*source, np.zeros(1, int) if starts is None else starts, starts is not None)
