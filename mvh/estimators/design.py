"""The covariates as a design matrix, and the regression of a block's columns on it."""

from typing import NamedTuple

import numpy as np

from mvh._arrays import group_by_mask
from mvh._encoded import Data, Encoded
from mvh._streams import summary
from mvh.data.messages import listing
from mvh.estimators import checks
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema

MOST_ROWS = 100_000
"""Effects are estimated from at most this many rows."""

_MOST_COLUMNS = 2000
_FEW_VALUES = 20
_ROWS_PER_VALUE = 5
_EM_STEPS = 12
_USUAL_VARIANCE = 0.25
"""The prior guess at the square of an effect, as a share of a column's variance. It has the weight of one column."""


class Design(NamedTuple):
    """How the covariates' blocks become a centred design matrix, in which a missing value is 0.

    A class has an indicator, and a number is standardised. A number with only a few values may be a code, such as a
    batch's, so each of those values has an indicator too.

    Attributes:
        levels: each covariate block -> (indicators, 2), the column of the block and the value that each one marks.
        centre: (columns,), the training means.
        scale: (columns,), what each is divided by.
    """

    levels: dict[str, np.ndarray]
    centre: np.ndarray
    scale: np.ndarray

    def __call__(self, data: Data) -> np.ndarray:
        """The design matrix of some encoded rows, (rows, columns)."""
        return np.nan_to_num((_uncentred(self.levels, data) - self.centre) / self.scale).astype(np.float32)

    def check(self, schema: Schema, data: Data) -> None:
        """Warn of covariates that have missing values, or levels that no training row had."""
        for name in schema.covariates:
            view = schema.views[name]
            gaps = unseen = False
            for block, positions in view.positions.items():
                x = data[block].reshape(len(data[block]), len(positions), -1)
                gaps |= bool(np.isnan(x[:, view.modelled[positions]]).any())
                if x.shape[2] > 1:
                    unseen |= bool(np.any((x == 1) & (schema.means[block].reshape(x.shape[1:]) == 0)))
                for column, values in _by_column(self.levels[block]):
                    known = x[:, column, 0][~np.isnan(x[:, column, 0])]
                    unseen |= not np.isclose(known[:, None], values).any(axis=1).all()
            label = view.columns[0] if view.columns is not None and len(view.columns) == 1 else name
            if gaps:
                checks.warn(
                    f"The covariate {label!r} has missing values. Those rows get its average effect, so their features"
                    " are not free of it. Fill them in, or give them a class of their own."
                )
            if unseen:
                checks.warn(
                    f"The covariate {label!r} has a level that no training row had. Its own effect is unknown, so the"
                    " features of those rows are not free of it. Fit again with some of them."
                )


def learn_design(schema: Schema, data: Encoded) -> tuple[Design, list[str]]:
    """The design of a schema's covariates, from the training rows, and notes for the user."""
    views = [schema.views[name] for name in schema.covariates]
    width = sum(family.size for view in views for family in view.blocks.values())
    if width > _MOST_COLUMNS:
        raise ValueError(
            f"The covariates {listing(schema.covariates)} have {width:,} columns and classes, and the limit is"
            f" {_MOST_COLUMNS:,}. Merge some classes, or pass ids as groups to fit."
        )
    if width > data.n_rows / 3:
        checks.warn(
            f"The covariates {listing(schema.covariates)} have {width} columns and classes for {data.n_rows} rows, so"
            " their effects are poorly known, and take some of the signal with them. Use fewer."
        )
    sample = Encoded({block: data[block] for view in views for block in view.blocks}).sample(MOST_ROWS)
    levels = {}
    notes = []
    for view in views:
        for block in view.blocks:
            levels[block], amounts = _levels(view, block, sample[block])
            if amounts:
                notes.append(
                    f"The whole numbers of covariate {view.name!r} are taken as amounts, with a linear effect. If they"
                    f" name classes, pass families={{{view.name!r}: 'categorical'}}."
                )
    stats = summary(_uncentred(levels, sample))
    is_flag = stats.whole & ~(stats.low < 0) & ~(stats.high > 1)
    return Design(levels, stats.mean, np.where(is_flag | ~(stats.std > 0), 1.0, stats.std)), notes


def _levels(view: Encoding, block: str, values: np.ndarray) -> tuple[np.ndarray, bool]:
    """A block's entry in `Design.levels`, and whether it has a column of whole numbers that gets no indicators."""
    family = view.blocks[block]
    found = [np.zeros((0, 2))]
    has_amounts = False
    for column, position in enumerate(view.positions[block] if family.shape == family.unit_shape else ()):
        x = values.reshape(len(values), -1)[:, column]
        distinct, counts = np.unique(x[~np.isnan(x)], return_counts=True)
        if len(distinct) < 3:
            continue
        given = distinct * view.scale[position] + view.offset[position]
        is_numbered = any(np.allclose(given, first + np.arange(len(given)), atol=1e-2) for first in (0, 1))
        if counts.mean() >= _ROWS_PER_VALUE and (len(distinct) <= _FEW_VALUES or is_numbered):
            found.append(np.column_stack([np.full(len(distinct), column), distinct]))
        else:
            has_amounts |= np.allclose(given, given.round(), rtol=0, atol=1e-2)
    return np.vstack(found), has_amounts


def _by_column(levels: np.ndarray) -> list[tuple[int, np.ndarray]]:
    return [(int(column), levels[levels[:, 0] == column, 1]) for column in np.unique(levels[:, 0])]


def _uncentred(levels: dict[str, np.ndarray], data: Data) -> np.ndarray:
    """The design before centring, with NaN for a missing value."""
    parts = []
    for block, own in levels.items():
        x = np.array(data[block], np.float64).reshape(len(data[block]), np.prod(data[block].shape[1:]))
        parts.append(x)
        for column, values in _by_column(own):
            parts.append(np.where(np.isnan(x[:, [column]]), np.nan, np.isclose(x[:, [column]], values)))
            x[:, column] = x[:, column].clip(values.min(), values.max())  # A trend in codes must not be extrapolated.
    return np.hstack(parts)


def linear(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Apply weights of shape (1 + design columns, outputs), an intercept first, to rows of the design."""
    return weights[0] + design @ weights[1:]


def regress(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Estimate the covariates' effect on each column, by Bayesian linear regression over its observed rows.

    Each design column has its own prior variance, which the outputs share and EM estimates. So a rare level keeps an
    effect that many outputs show, and loses one that could be noise. Confounded columns share their effect, and a
    level in which an output was never observed gets the average.

    Args:
        design: (rows, design columns).
        y: (rows, outputs), with NaN for a missing value.

    Returns:
        Weights for `linear`. The effect that they give has mean 0 over each output's observed rows.
    """
    weights = np.zeros((1 + design.shape[1], y.shape[1]))
    observed = ~np.isnan(y)
    stats = summary(y)
    varying = np.flatnonzero((stats.std > 0) & (stats.count > 2))
    if not len(varying):
        return weights
    groups = []  # The outputs that are observed in the same rows, and their sufficient statistics.
    for members in group_by_mask(observed[:, varying].T):
        columns = varying[members]
        rows = observed[:, columns[0]]
        z = design[rows].astype(np.float64)
        centre = z.mean(axis=0)
        z -= centre
        standardised = (y[np.ix_(rows, columns)] - stats.mean[columns]) / stats.std[columns]
        groups.append((columns, len(z), centre, z.T @ z, z.T @ standardised))

    prior = np.ones(design.shape[1])
    noise = np.full(y.shape[1], 0.5)
    for _ in range(_EM_STEPS):
        root = np.sqrt(prior)
        squares, informed = np.full_like(prior, _USUAL_VARIANCE), np.ones_like(prior)
        for columns, n, centre, gram, cross in groups:
            values, vectors = np.linalg.eigh(root[:, None] * gram * root)
            values = np.where(values > 1e-9 * values.max(), values, 0.0)[:, None]
            inverse = (values > 0) / (values + noise[columns])
            b = root[:, None] * (vectors @ (inverse * (vectors.T @ (root[:, None] * cross))))
            determined = values * inverse  # MacKay's share of each direction that the data decides.
            squares += np.sum(b**2, axis=1)
            informed += vectors**2 @ determined.sum(axis=1)
            error = n - np.sum(b * (2 * cross - gram @ b), axis=0)
            noise[columns] = np.clip(error / np.maximum(n - 1 - determined.sum(axis=0), 1), 1e-10, 1)
            weights[:, columns] = np.vstack([-centre @ b, b]) * stats.std[columns]
        prior = squares / informed
    return weights
