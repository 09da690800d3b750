"""Warnings about extreme values, in the training rows, in new rows and in predictions.

Only continuous columns are checked. The usual cause is a row in other units, or a code such as 99999 for "missing".
"""

from collections.abc import Iterator, Mapping

import numpy as np

from mvh._arrays import row_chunks
from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.containers import Name, Table
from mvh.data.messages import count
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema
from mvh.training import multihost

# A row is an outlier if one of its values, or else most of them, lie this many robust scales from the median.
_CELL_THRESHOLD = 20
_ROW_THRESHOLD = 4
_MIN_VALUES = 10
_MIN_COLUMNS = 4
_SAMPLE_ROWS = 1000


def outlier_warnings(schema: Schema, tables: Mapping[Name, Table], data: Data) -> Iterator[str]:
    """Yield a warning for each continuous block with training rows extreme enough to dominate its variances."""
    for name, view in schema.views.items():
        for block in (block for block, family in view.blocks.items() if not family.discrete):
            rows, unit, times = _outlying_rows(data[block])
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
                " fit the column as 'lognormal' or 'ordinal'."
            )


def out_of_range_warning(view: Encoding, table: Table, data: Data, first_row: int) -> str | None:
    """Return a warning about the first new row with a value outside `view.limits`, or None if there is no such row.

    Args:
        view: the view's encoding.
        table: all the new rows of the view, for naming the cell.
        data: a chunk of those rows, encoded.
        first_row: the index in `table` at which the chunk starts.
    """
    for block, values, far in _beyond_limits(view, data):
        if far.any():
            row, unit = np.argwhere(far)[0]
            position = view.positions[block][unit]
            others = far.any(axis=1).sum() - 1
            value = values[row, unit] * view.scale[position] + view.offset[position]
            if view.logged is not None and view.logged[position]:
                value = np.exp(value)
            return (
                f"{table.where(first_row + row, position)} holds {value:.6g}, far outside the range of the training"
                f" rows{f', and {others:,} more of these rows are far out too' if others else ''}. Results for such a"
                " row are extrapolated. Check its units, or use NaN if it is missing."
            )
    return None


def runaway_warning(schema: Schema, data: Data, means: Data, first_row: int) -> str | None:
    """Return a warning about the first row whose values are ordinary and whose prediction is far out of range, or None.

    Args:
        schema: the model's schema.
        data: a chunk of new rows, encoded.
        means: the predictions of some blocks for those rows. Only entries that are missing from `data` count.
        first_row: the index among all the new rows at which the chunk starts.
    """
    views = schema.views.values()
    for view in views:
        for block, _, far in _beyond_limits(view, means):
            far &= np.isnan(data[block]).reshape(far.shape) & view.modelled[view.positions[block]]
            if not far.any():
                continue
            extrapolated = np.any([out.any(axis=1) for one in views for *_, out in _beyond_limits(one, data)], axis=0)
            if len(rows := np.flatnonzero(far.any(axis=1) & ~extrapolated)):
                return (
                    f"The prediction of view {view.name!r} for row {first_row + rows[0]} is far outside the range of"
                    " the training rows. If the model samples or iterates, its chains may have run away: use fewer"
                    " sweeps, or fit it again with bounded hidden units, such as 'bernoulli'. Otherwise check that row."
                )
    return None


def _beyond_limits(view: Encoding, data: Data) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each continuous block of the view in `data`, its values as (rows, units), and which are out of range."""
    for block, family in view.blocks.items():
        if view.limits is not None and block in data and not family.discrete:
            values = data[block].reshape(len(data[block]), -1)
            low, high = view.limits[:, view.positions[block]]
            yield block, values, (values < low) | (values > high)


def _outlying_rows(block: np.ndarray) -> tuple[np.ndarray, int, float]:
    """Find the outlying rows of a block, judged by the medians and robust scales of a subsample.

    Returns:
        Their indices; and for the first of them, its most extreme column and that value's distance from the median in
        robust scales.
    """
    sample = Encoded({"rows": block}).sample(_SAMPLE_ROWS)["rows"]
    median, scale = _median_and_scale(sample.reshape(len(sample), -1))
    checked = np.flatnonzero(scale > 0)
    median = median[checked]
    scale = scale[checked]

    def distances(values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(values.reshape(len(values), -1)[:, checked] - median) / scale)

    def is_outlier(distance: np.ndarray) -> np.ndarray:
        mostly = np.sum(distance > _ROW_THRESHOLD, axis=1) > max(len(checked) / 2, _MIN_COLUMNS - 1)
        return mostly | (distance > _CELL_THRESHOLD).any(axis=1)

    # Scan the rows only if a row made of every column's most extreme value would be an outlier.
    extremes = distances(np.stack([summary(block).low, summary(block).high])).max(axis=0, keepdims=True)
    chunks = row_chunks(range(len(block)), sample[0].size) if is_outlier(extremes)[0] else ()
    rows = np.concatenate(
        [np.zeros(0, int), *(chunk[0] + np.flatnonzero(is_outlier(distances(block[chunk]))) for chunk in chunks)]
    )
    if not len(rows):
        return rows, 0, 0.0
    (first,) = distances(block[rows[:1]])
    return rows, int(checked[first.argmax()]), float(first.max())


def _median_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median and robust scale, the 98th percentile of the non-zero distances from the median.

    The furthest value never counts. The scale is 0 for a column with too few values that differ from its median.
    """
    columns = np.arange(values.shape[1])
    ordered = np.sort(values, axis=0)
    median = ordered[np.sum(~np.isnan(values), axis=0) // 2, columns]
    distances = np.sort(np.nan_to_num(np.abs(values - median)), axis=0)[::-1]
    others = np.count_nonzero(distances, axis=0)
    return median, np.where(others >= _MIN_VALUES, distances[np.ceil(0.02 * others).astype(int), columns], 0)
