"""The input and output of an estimator whose rows are frames in time order, in one sequence or in several.

The caller may name a view of one column that says which sequence each row is in. That view is taken out of `X` before
the rest of the estimator sees it.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from mvh._encoded import n_rows
from mvh.data.containers import Name, Table
from mvh.data.views import Views, is_one_view
from mvh.estimators.arguments import Input, join
from mvh.schema import results
from mvh.schema.row_order import read_dependence
from mvh.schema.schema import Schema, resolve
from mvh.schema.sequences import in_time_order, split_sequences, time_order
from mvh.training import multihost
from mvh.training.sharding import chosen_devices, spans_processes


class Sequences(NamedTuple):
    """An `Input` that also knows where each sequence begins."""

    tables: dict[Name, Table]
    n_rows: int
    ids: pd.Index | None
    starts: np.ndarray
    """The first row of each sequence, (sequences,)."""
    labelled: bool
    """Whether the caller said which sequence each row is in."""

    @staticmethod
    def split(X: Any, y: Any, target: Name | None, name: Name | None) -> tuple[Any, Any, np.ndarray | None]:
        """Put a call's rows in time order, and take out the view `name`.

        Returns:
            The `X` and `y` to read in place of the caller's, and the first row of each sequence, or None if the
            view isn't there.
        """
        if is_one_view(X):
            return X, y, None
        views, starts = split_sequences(in_time_order(join(X, y, target)), name)
        return views, None, starts

    @classmethod
    def of(cls, source: Input, starts: np.ndarray | None) -> Self:
        """What was read after `split`, with the `starts` that it found."""
        return cls(*source, np.zeros(1, int) if starts is None else starts, starts is not None)

    @staticmethod
    @contextlib.contextmanager
    def for_training(
        X: Any, y: Any, groups: Any, *, target: Name | None, name: Name | None, devices: Any
    ) -> Iterator[tuple[Views, Any, np.ndarray]]:
        """`split` for the arguments of `fit`, as a context in which the processes that share `devices` work together.

        Yields:
            The views with the target among them, the groups in the same order, and the first row of each sequence
            among the rows of all the processes.
        """
        with multihost.context(spans_processes(chosen_devices(devices))):
            joined = join(X, y, target)
            views = in_time_order(joined)
            if groups is not None and views is not joined:
                groups = read_dependence(joined, groups, None).groups[time_order(joined)]  # type: ignore[index]
            if name is not None:
                resolve(name, views, " as sequences: pass it in X")
            views, starts = split_sequences(views, name)
            yield views, groups, _pooled_starts(starts, *views.shape)

    def is_first(self, start: int, stop: int) -> np.ndarray:
        """For the rows from `start` up to `stop`, whether each begins a sequence."""
        first = np.zeros(stop - start, bool)
        low, high = np.searchsorted(self.starts, [start, stop])
        first[self.starts[low:high] - start] = True
        return first

    def decode_forecast(
        self,
        schema: Schema,
        by_sequence: Sequence[Mapping[str, np.ndarray]],
        *,
        variances: bool = False,
        other: Sequence[Mapping[str, np.ndarray]] = (),
    ) -> dict[Name, Any]:
        """Put forecasts in the caller's units and containers.

        Args:
            schema: the model's schema.
            by_sequence: for each sequence, block -> (steps, *shape).
            variances: whether these are variances, to be given as standard deviations, rather than means.
            other: the variances of these means, or the means of these variances. Ordinal, log-normal and skewed
                columns need them.

        Returns:
            View -> (steps, *shape), or (sequences, steps, *shape) if the caller named the sequences.
        """
        blocks = {block: np.concatenate([one[block] for one in by_sequence]) for block in schema.blocks}
        others = {block: np.concatenate([one[block] for one in other]) for block in schema.blocks if other}
        steps = n_rows(by_sequence[0])
        batch = (len(by_sequence), steps) if self.labelled else (steps,)
        index = None if self.labelled or self.ids is None else pd.RangeIndex(1, steps + 1, name="step")
        decoded = {}
        for name, view in schema.views.items():
            if variances:
                std = view.deviations(others, blocks) if other else view.decode_std(blocks)
                decoded[name] = results.contain(view, std.reshape(*batch, -1), index)
            else:
                values = results.to_values(view, view.expected(blocks, others).reshape(*batch, -1))
                decoded[name] = results.wrap_values(view, values, index)
        return decoded


def _pooled_starts(starts: np.ndarray | None, own_rows: int) -> np.ndarray:
    """Where sequences begin among the rows of all the processes. A named sequence ends with its process's rows."""
    found = [np.zeros(1, int)]
    offset = 0
    for theirs, count in multihost.gather((starts, own_rows), "the sequences"):
        if theirs is not None and count:
            found.append(offset + theirs)
        offset += count
    return np.unique(np.concatenate(found))
