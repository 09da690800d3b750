"""Warnings about values that are far from the others: in the training rows, and in new ones.

Only continuous columns are checked. The usual cause is a row in other units, or a code such as 99999 for "missing".
"""

from collections.abc import Iterator, Mapping

import numpy as np

from mvh._arrays import pieces
from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.containers import Name, Table
from mvh.data.messages import count
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema
from mvh.training import multihost

_FAR_CELL, _FAR_ROW = 20, 4
"""In multiples of a column's reach: how far out one value must lie, or else most of the values of a row."""
_LEAST_VALUES, _LEAST_COLUMNS, _SAMPLE = 10, 4, 1000


def training_outliers(schema: Schema, tables: Mapping[Name, Table], data: Data) -> Iterator[str]:
    """A sentence for each view with rows so far out that they would dominate its variances."""
    for name, view in schema.views.items():
        for block in (block for block, family in view.blocks.items() if not family.discrete):
            rows, unit, times = _far_rows(data[block])
            if not len(rows):
                continue
            position = view.positions[block][unit]
            if multihost.is_single_process():
                where = tables[name].where(rows[0], position)
            else:
                where = f"View {name!r}, row {rows[0]} over all the processes, column {tables[name].column(position)!r}"
            others = f", as {'does' if len(rows) == 2 else 'do'} {count(len(rows) - 1, 'other row')}" * (len(rows) > 1)
            yield (
                f"{where} lies {times:,.0f} times as far from the column's median as nearly all its values{others}."
                " Such a row can ruin the fit. Correct its units, or use NaN if it is missing. If the value is right,"
                " take the column's logarithm."
            )


def beyond_training(view: Encoding, table: Table, data: Data, first_row: int) -> str | None:
    """A sentence on the first of some encoded rows with a value outside the view's `limits`, if there is one.

    The rows are those of `table` from `first_row` on.
    """
    if view.limits is None:
        return None
    for block in (block for block, family in view.blocks.items() if not family.discrete):
        values, (low, high) = data[block].reshape(len(data[block]), -1), view.limits[:, view.positions[block]]
        if (far := (values < low) | (values > high)).any():
            row, unit = np.argwhere(far)[0]
            position, others = view.positions[block][unit], far.any(axis=1).sum() - 1
            value = values[row, unit] * view.scale[position] + view.offset[position]
            return (
                f"{table.where(first_row + row, position)} holds {value:.6g}, far outside the range of the training"
                f" rows{f', and {others:,} more of these rows are far out too' if others else ''}. Results for such a"
                " row are extrapolated. Check its units, or use NaN if it is missing."
            )
    return None


def _far_rows(block: np.ndarray) -> tuple[np.ndarray, int, float]:
    """The rows that lie far out; and for the first, its furthest column and that value's multiple of the reach."""
    sample = Encoded({"rows": block}).sample(_SAMPLE)["rows"]
    median, reach = _median_and_reach(sample.reshape(len(sample), -1))
    judged = np.flatnonzero(reach > 0)
    median, reach = median[judged], reach[judged]

    def multiples(values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(values.reshape(len(values), -1)[:, judged] - median) / reach)

    def far(multiple: np.ndarray) -> np.ndarray:
        mostly = np.sum(multiple > _FAR_ROW, axis=1) > max(len(judged) / 2, _LEAST_COLUMNS - 1)
        return mostly | (multiple > _FAR_CELL).any(axis=1)

    extremes = multiples(np.stack([summary(block).low, summary(block).high])).max(axis=0, keepdims=True)
    runs = pieces(range(len(block)), sample[0].size) if far(extremes)[0] else ()
    rows = np.concatenate([np.zeros(0, int), *(run[0] + np.flatnonzero(far(multiples(block[run]))) for run in runs)])
    if not len(rows):
        return rows, 0, 0.0
    (first,) = multiples(block[rows[:1]])
    return rows, int(judged[first.argmax()]), float(first.max())


def _median_and_reach(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and its reach: the distance from it within which 98% of the other values lie.

    The furthest value never counts. The reach is 0 for a column with too few values apart from its median.
    """
    columns, ordered = np.arange(values.shape[1]), np.sort(values, axis=0)
    median = ordered[np.sum(~np.isnan(values), axis=0) // 2, columns]
    distances = np.sort(np.nan_to_num(np.abs(values - median)), axis=0)[::-1]
    others = np.count_nonzero(distances, axis=0)
    return median, np.where(others >= _LEAST_VALUES, distances[np.ceil(0.02 * others).astype(int), columns], 0)
