"""The base class of the baselines that fit a separate model for each variable of each task."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mvh import Bernoulli, Categorical, Family
from mvh.extend import Grouping, Schema, group_by_mask, progress_bar
from mvh.zoo._linalg import column_moments
from mvh.zoo.baselines.columns import Moments
from mvh.zoo.baselines.per_task import Constant, PerTaskBaseline, Predictor

_MIN_ROWS = 6
_RARELY_MISSING = 0.02
_MOST_HIDDEN = 0.6


class Variable(NamedTuple):
    """One random variable: a column of the matrix, or the one-hot columns of a categorical unit."""

    columns: np.ndarray
    is_class: bool


class PerColumnBaseline(PerTaskBaseline):
    """A baseline that predicts each missing variable from all the other columns of the views that a row has.

    One model therefore serves a variable's scattered missing values, whatever else is missing beside them. A model
    that was trained on complete columns would not know what to do without them. So a row that lacks such a column gets
    a second model, whose training rows are repeated with some of their values hidden.
    """

    _max_rows = 20_000
    _max_refits = 0  # Classes are fitted by their log-loss, so their probabilities need no calibration.
    _affordable_work: ClassVar[float]
    """The most rows times input columns times predicted columns for which the model is a default in comparisons."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out scikit-learn's models, whose pickles are tied to its version. They are refitted on demand."""
        state = super().__getstate__()
        return state | {"_cache": {}} if "_cache" in state else state

    @abc.abstractmethod
    def _classifier(self, x: np.ndarray, labels: np.ndarray, units: np.ndarray) -> Any:
        """Fit a classifier with scikit-learn's `classes_` and `predict_proba`, which takes missing values.

        Args:
            x: (rows, inputs), which may have missing values. Every column varies.
            labels: (rows,), class numbers, of which at least two occur.
            units: (rows,), a number from 0 that is shared by the rows to hold out together.
        """

    def _regressor(self, x: np.ndarray, y: np.ndarray, units: np.ndarray) -> Predictor:
        """Fit a predictor of one numeric column, (rows, 1). The other arguments are as for `_classifier`."""
        raise NotImplementedError(f"{type(self).__name__} fits no numeric column on its own.")

    @classmethod
    def _is_default_for(cls, schema: Schema, n_rows: int) -> bool:
        """Whether a comparison should include the model unasked: it applies to these views, and is quick on them."""
        views = [name for name in schema.views if name not in schema.covariates]
        predicted = [schema.views[name].blocks for name in (views if schema.target is None else [schema.target])]
        outputs = sum(family.size for blocks in predicted for family in blocks.values() if cls._fits_alone(family))
        # A fit has a fixed cost too, which is about that of a table of 50,000 cells.
        return 0 < outputs * (min(n_rows, cls._max_rows) * schema.size + 50_000) <= cls._affordable_work

    @staticmethod
    def _fits_alone(family: Family) -> bool:
        """Whether each variable of this family gets a model of its own."""
        return True

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        columns = self._columns
        x = columns.join(data)
        missing = np.isnan(x)
        usually_known = np.isnan(self._rows[: self._max_rows]).mean(axis=0) < _RARELY_MISSING
        means, variances = np.zeros((2, *x.shape))
        jobs = [
            (given, variable, lacking)
            for given, rows in self._given_views(x)
            for variable in self._variables(blocks)
            if len(lacking := rows[missing[rows, variable.columns[0]]])
        ]
        with progress_bar(len(jobs), type(self).__name__, self.progress) as progress:
            for given, variable, rows in jobs:
                inputs = np.setdiff1d(columns.indices(given), variable.columns)
                is_unusual = missing[np.ix_(rows, inputs[usually_known[inputs]])].any(axis=1)
                for hides in np.unique(is_unusual).tolist():
                    own = rows[is_unusual == hides]
                    task = given, (int(variable.columns[0]), hides)
                    if task not in self._cache:
                        self._add_to_cache(task, self._fit_variable(given, inputs, variable, hides))
                    means[np.ix_(own, variable.columns)] = self._cache[task](x[np.ix_(own, inputs)])
                    if variance and not variable.is_class:
                        variances[np.ix_(own, variable.columns)] = self._cache[task].variance
                progress.update()
        return columns.moments(blocks, means, variances if variance else None)

    def _given_views(self, x: np.ndarray) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
        """Group the rows by the views in which they have any entry, and yield those views' blocks and the rows."""
        observed = self._observed_views(self._observed_blocks(x))
        for rows in group_by_mask(observed):
            views = zip(self.schema_.groups.values(), observed[rows[0]], strict=True)
            yield tuple(block for blocks, flag in views if flag for block in blocks), rows

    def _observed_views(self, observed_blocks: np.ndarray) -> np.ndarray:
        """Reduce a mask of (rows, blocks) to one of (rows, views)."""
        names = list(self._columns.blocks)
        groups = self.schema_.groups.values()
        return np.stack([observed_blocks[:, np.isin(names, blocks)].any(axis=1) for blocks in groups], axis=1)

    def _variables(self, blocks: tuple[str, ...]) -> Iterator[Variable]:
        for name in blocks:
            family = self._columns.blocks[name]
            for columns in self._columns.indices([name]).reshape(np.prod(family.unit_shape), -1):
                yield Variable(columns, isinstance(family, Bernoulli | Categorical))

    def _fit_variable(self, given: tuple[str, ...], inputs: np.ndarray, variable: Variable, hides: bool) -> Predictor:
        """Fit one variable on the training rows that have it and any given block."""
        has_inputs = self._shows[:, np.isin(list(self._columns.blocks), given)].any(axis=1)
        rows = np.flatnonzero(has_inputs & ~np.isnan(self._rows[:, variable.columns[0]]))[: self._max_rows]
        x = self._rows[np.ix_(rows, inputs)].astype(np.float64)
        y = self._rows[np.ix_(rows, variable.columns)].astype(np.float64)
        varies = column_moments(x)[1] * ~np.isnan(x).all(axis=0) > 1e-12
        if len(rows) < _MIN_ROWS or not varies.any() or not np.ptp(y, axis=0).any():
            return Constant(self._rows[:, variable.columns])
        units = Grouping(len(self._rows), self._units).take(rows).units()
        if hides:
            rng = np.random.default_rng(self.seed_)
            numbers = np.unique(self._columns.variables()[inputs], return_inverse=True)[1]
            hidden = rng.random((len(x), numbers.max() + 1)) < rng.uniform(0, _MOST_HIDDEN, (len(x), 1))
            x, y, units = np.vstack([x, np.where(hidden[:, numbers], np.nan, x)]), np.vstack([y, y]), np.tile(units, 2)
        if not variable.is_class:
            return _OnColumns(self._regressor(x[:, varies], y, units), varies)
        labels = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0].astype(int)
        return _OnColumns(_Probabilities(self._classifier(x[:, varies], labels, units), *y.shape), varies)


def class_probabilities(classifier: Any, x: np.ndarray, n_classes: int, n_rows: int) -> np.ndarray:
    """Return (rows, n_classes). One more training row is shared among the classes, so that none is impossible."""
    counts = np.full((len(x), n_classes), 1 / n_classes)
    counts[:, classifier.classes_] += n_rows * classifier.predict_proba(x)
    return counts / (n_rows + 1)


class _Probabilities(Predictor):
    """A classifier's probabilities of each class or, for a variable of `width` 1, of its being 1."""

    def __init__(self, classifier: Any, n_rows: int, width: int) -> None:
        self.classifier = classifier
        self.n_rows = n_rows
        self.width = width

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return class_probabilities(self.classifier, x, max(self.width, 2), self.n_rows)[:, -self.width :]


class _OnColumns(Predictor):
    """A predictor that reads only the input columns that are marked in `used`."""

    def __init__(self, predictor: Predictor, used: np.ndarray) -> None:
        self.predictor = predictor
        self.used = used

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.predictor(x[:, self.used])

    @property
    def variance(self) -> np.ndarray:  # type: ignore[override]
        return self.predictor.variance

    @property
    def nbytes(self) -> int:
        return self.predictor.nbytes
