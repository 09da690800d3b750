"""What a model's features say about its views: each column's loadings, and the variance that all features explain."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from mvh._arrays import one_blas_thread
from mvh._encoded import Data, Encoded, n_rows
from mvh.data.containers import Name
from mvh.errors import DivergenceError
from mvh.estimators.scoring import hide
from mvh.schema import limits
from mvh.schema.schema import Schema

_MOST_ROWS = 2048
_LEAST_ROWS = 256
_MOST_CELLS = 2**22
_FOLDS = 5
_PENALTIES = np.logspace(-6, 1, 15)
"""Ridge penalties for each row, on standardised features."""
_IMPUTATION_STEPS = 20


class Featured(Protocol):
    """What this module needs of a fitted model. `Estimator` documents each member."""

    schema_: Schema

    @property
    def _sequential(self) -> bool: ...

    def _features(self, data: Data) -> np.ndarray: ...

    def _stated_loadings(self) -> Mapping[str, np.ndarray]: ...

    def _input_views(self) -> tuple[Name, ...]: ...

    def _for_task(self, given: Data, task: object) -> Data: ...


# Loadings.


def sample_for_loadings(rows: Data, width: int, *, consecutive: bool) -> Data:
    """Copy the training rows on which loadings will be measured, so that a fit needn't compute any features."""
    data = Encoded(rows)
    size = min(data.n_rows, _sample_size(width))
    return dict(data.take(np.arange(size) if consecutive else data.sample_positions(size)))


def training_loadings(model: Featured) -> Data | None:
    """Return block -> loadings of shape (elements, features), or None if the model has kept no record of them.

    The first call measures them on the rows in `_loading_rows_`, and keeps the result in place of those rows.
    """
    attributes = vars(model)
    if (rows := attributes.get("_loading_rows_")) is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about rows that the caller has not passed to this call.
            stated = dict(model._stated_loadings())
            is_complete = stated.keys() >= rows.keys()
            measured = {} if is_complete else correlations(model, _in_chunks(rows, model.schema_))
        attributes["_loadings_"] = {block: x.astype(np.float32) for block, x in (measured | stated).items()}
        attributes["_loading_rows_"] = None
    return attributes.get("_loadings_")


def loadings_to_store(model: Any) -> Data | None:
    """`training_loadings` for a file or a pickle, which holds no training rows. None if they can't be computed."""
    with contextlib.suppress(NotImplementedError, ValueError, DivergenceError):
        return training_loadings(model)
    return None


def correlations(model: Featured, chunks: Iterable[Data]) -> Data:
    """Correlate each element of each block with each feature, over the rows in which the element is observed.

    Returns:
        Block -> (elements, features), with 0 where either of the two does not vary.
    """
    schema = model.schema_
    sums: dict[str, list[np.ndarray]] = {}
    origin = None
    for data in chunks:
        features = model._features(_without_target(schema, data))
        origin = features[0] if origin is None else origin  # Centring roughly keeps the sums of squares precise.
        f = features - origin
        for block in schema.blocks:
            x = _columns(schema, data, [block])
            seen = (~np.isnan(x)).astype(float).T
            x = np.nan_to_num(x).T
            new = [*(a.sum(axis=1, keepdims=True) for a in (seen, x, x**2)), seen @ f, seen @ f**2, x @ f]
            sums[block] = [a + b for a, b in zip(sums[block], new, strict=True)] if block in sums else new
    found = {}
    for block, (n, sum_x, sum_xx, sum_f, sum_ff, sum_xf) in sums.items():
        n = n.clip(1)
        xx, ff = sum_xx - sum_x**2 / n, sum_ff - sum_f**2 / n
        varies = (xx > 1e-10 * sum_xx) & (ff > 1e-10 * sum_ff)
        found[block] = ((sum_xf - sum_x * sum_f / n) / np.sqrt(np.where(varies, xx * ff, np.inf))).clip(-1, 1)
    return found


def as_table(schema: Schema, view: Name, by_block: Data, features: np.ndarray) -> pd.DataFrame:
    """Arrange a view's loadings in the order of its columns. A column of classes has a row for each class."""
    encoding = schema.views[view]
    columns = pd.RangeIndex(encoding.width) if encoding.columns is None else encoding.columns
    rows = [[(column, np.zeros(len(features)))] for column in columns]
    for block, positions in encoding.positions.items():
        values = by_block[block].reshape(len(positions), -1, len(features))
        names = np.reshape(schema.element_names(block), values.shape[:2]).tolist() if values.shape[1] > 1 else None
        for i, position in enumerate(positions):
            rows[position] = list(zip(names[i] if names else [columns[position]], values[i], strict=True))
    labels, loadings = zip(*(row for column in rows for row in column), strict=True)
    index = columns if len(labels) == len(columns) else pd.Index(labels, tupleize_cols=False)
    return pd.DataFrame(np.array(loadings, float), index, pd.Index(features, name="feature"))


# The variance that all the features explain together.


def joint_shares(model: Featured, chunks: Iterable[Data], n: int) -> dict[Name, float]:
    """Estimate the share of each view's variance that is a linear function of the features, and is not noise.

    A regression on the features overstates this share twice over. With many features it fits its own rows by chance,
    so it is scored here on other rows. And features that are computed from a column copy some of its noise, so it is
    also scored with each column hidden from the features, which errs the other way. Along a principal direction with
    noise variance 1 and signal variance s, the first score is `s + 1` and the second `s² / (s + 1)`. Their geometric
    mean is s.

    Args:
        model: A fitted model.
        chunks: Consecutive chunks of encoded rows, of which about 2,000 are used.
        n: The number of rows in all the chunks.

    Returns:
        The share of each view that varies. It is NaN for a view with fewer than three distinct rows.
    """
    schema = model.schema_
    is_used = np.random.default_rng(0).permutation(n) < _sample_size(schema.size)
    column_folds = _column_folds(model)
    parts = []
    start = 0
    for data in chunks:
        used = is_used[start : start + n_rows(data)]
        start += len(used)
        if not model._sequential:  # The features of a time series depend on the rows in between.
            data, used = {block: x[used] for block, x in data.items()}, used[used]
        if len(used):
            given = _without_target(schema, data)
            tasks = [model._for_task(_without_fold(given, column_folds, i), i) for i in range(_FOLDS + 1)]
            features = np.stack([model._features(task)[used] for task in tasks], axis=1)
            parts.append([features, *(_columns(schema, data, blocks)[used] for blocks in schema.groups.values())])
    features, *tables = map(np.concatenate, zip(*parts, strict=True))

    shares = {}
    for (view, blocks), x in zip(schema.groups.items(), tables, strict=True):
        rows = ~np.isnan(x).all(axis=1)
        if np.any(np.fmax.reduce(x) > np.fmin.reduce(x)):
            folds = np.concatenate([column_folds[block].ravel() for block in blocks])
            shares[view] = _joint_share(features[rows], x[rows], folds, serial=model._sequential)
    return shares


def _column_folds(model: Featured) -> dict[str, np.ndarray]:
    """Deal the columns into folds: block -> each element's fold. Inputs get -1, since they can't be hidden."""
    schema = model.schema_
    inputs = {block for view in model._input_views() for block in schema.groups.get(view, ())}
    folds = {}
    dealt = 0
    for block, family in schema.blocks.items():
        units = np.arange(dealt, dealt + np.prod(family.unit_shape, dtype=int))
        elements = np.repeat(units % _FOLDS, family.size // len(units)).reshape(family.shape)
        folds[block] = np.full(family.shape, -1) if block in inputs else elements
        dealt += len(units)
    return folds


def _without_fold(data: Data, folds: Mapping[str, np.ndarray], fold: int) -> Data:
    return data | {block: np.where(folds[block] == fold, np.float32(np.nan), x) for block, x in data.items()}


@one_blas_thread()
def _joint_share(features: np.ndarray, x: np.ndarray, column_folds: np.ndarray, *, serial: bool) -> float:
    """Compute one view's share.

    Args:
        features: (rows, folds + 1, features), with each fold of columns hidden in turn, and last with none hidden.
        x: (rows, columns), with NaN for a missing value.
        column_folds: (columns,), each column's fold, or -1 if it was never hidden.
        serial: Whether the rows are in time order.
    """
    # Rows are dealt by their values, so that their order doesn't matter and a repeated row can't predict itself.
    keys = np.nansum(np.sin(x), axis=1) + np.sin(features[:, -1]).sum(axis=1)
    ranks = np.unique(keys.round(4), return_inverse=True)[1]
    if ranks.max() < 2:
        return np.nan
    row_folds = np.arange(len(x)) * _FOLDS // len(x) if serial else ranks % _FOLDS
    gains = np.zeros((2, min(features.shape[2], x.shape[1])))
    total = 0.0
    for fold in np.unique(row_folds):
        held = row_folds == fold
        seen = ~np.isnan(x[~held])
        centred = x - np.nansum(x[~held], axis=0) / seen.sum(axis=0).clip(1)
        truth, observed = np.nan_to_num(centred[held]), np.mean(~np.isnan(x[held]), axis=0)
        total += np.sum(truth**2)

        full = _Ridge.of(features[:, -1], held)
        train = full.completed(centred[~held])
        directions = np.linalg.svd(full.coefficients(train), full_matrices=False)[2].T  # (columns, rank)
        scores = train @ directions
        rank = directions.shape[1]
        gains[0, :rank] += _gains(full.predict(scores), directions, truth, observed)
        for hidden in np.unique(column_folds):
            own = column_folds == hidden
            predicted = _Ridge.of(features[:, hidden], held).predict(scores)
            gains[1, :rank] += _gains(predicted, directions[own], truth[:, own], observed[own])
    rank = int(np.argmax(np.r_[0, np.cumsum(gains[1])]))  # Later directions are noise.
    return float(min(np.sqrt(gains[:, :rank].clip(0).prod(axis=0)).sum() / total, 1.0))


def _gains(scores: np.ndarray, directions: np.ndarray, truth: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """By how much each direction in turn lowers the squared error of the prediction `scores @ directions.T`.

    `truth` is 0 where it is missing, and `observed` is the share of rows in which each column is not.
    """
    overlap = (scores.T @ scores) * (directions.T * observed @ directions)
    return 2 * np.sum(scores * (truth @ directions), axis=0) - np.diag(overlap) - 2 * np.tril(overlap, -1).sum(axis=1)


class _Ridge(NamedTuple):
    """Ridge regression on standardised features, with its penalty chosen by generalised cross-validation."""

    basis: np.ndarray
    """(training rows, rank), the features' left singular vectors."""
    held_out: np.ndarray
    """(held-out rows, rank), the other rows in the same coordinates."""
    shrinkages: np.ndarray
    """(penalties, rank)."""

    @classmethod
    def of(cls, features: np.ndarray, held: np.ndarray) -> "_Ridge":
        """Decompose the features, (rows, features), of the rows that are not `held`."""
        spread = features[~held].std(axis=0)
        f = (features - features[~held].mean(axis=0)) / np.where(spread > 1e-6 * spread.max(), spread, np.inf)
        u, s, vt = np.linalg.svd(f[~held], full_matrices=False)
        return cls(u, f[held] @ vt.T / s.clip(1e-9), s**2 / (s**2 + len(u) * _PENALTIES[:, None]))

    def coefficients(self, y: np.ndarray) -> np.ndarray:
        """Regress centred columns, (training rows, columns), on the basis, with one penalty for all."""
        projected = self.basis.T @ y
        errors = np.sum(y**2) - (1 - (1 - self.shrinkages) ** 2) @ np.sum(projected**2, axis=1)
        freedom = (len(y) - 1 - self.shrinkages.sum(axis=1)).clip(1e-9)
        errors = np.where(freedom >= min(1, freedom.max()), errors / freedom**2, np.inf)
        return self.shrinkages[np.argmin(errors), :, None] * projected

    def predict(self, y: np.ndarray) -> np.ndarray:
        """Predict these columns in the held-out rows."""
        return self.held_out @ self.coefficients(y)

    def completed(self, y: np.ndarray) -> np.ndarray:
        """Fill the missing values with the regression's own predictions."""
        missing = np.isnan(y)
        y = np.nan_to_num(y)
        for _ in range(_IMPUTATION_STEPS if missing.any() else 0):
            y = np.where(missing, self.basis @ self.coefficients(y), y)
        return y


def _sample_size(width: int) -> int:
    return min(max(_MOST_CELLS // width, _LEAST_ROWS), _MOST_ROWS)


def _in_chunks(data: Data, schema: Schema) -> Iterable[Data]:
    return ({block: x[rows] for block, x in data.items()} for rows in limits.chunks(n_rows(data), schema.size))


def _without_target(schema: Schema, data: Data) -> Data:
    return hide(data, () if schema.target is None else schema.groups[schema.target])


def _columns(schema: Schema, data: Data, blocks: Iterable[str]) -> np.ndarray:
    """Join some blocks as (rows, elements), less their training means."""
    return np.hstack([(data[b].astype(float) - schema.means[b]).reshape(len(data[b]), -1) for b in blocks])
