"""`Estimator`: the scikit-learn interface that every model shares, and the hooks that a model implements.

The public methods take the caller's views, in the caller's units and containers. They encode them, call a hook on one
chunk of rows at a time, and decode the result. A hook sees only *encoded data*: a dict from block name to a float32
array of shape `(rows, *family.shape)`, in scaled units, with NaN for a missing value. A block is the columns of one
view that share a family. Every block of `schema_` is always present, so a view that was not passed is all NaN.

A model implements `_fit` and whichever other hooks it can. This one predicts the training mean:

>>> class TrainingMean(Estimator):
...     def _fit(self, data):
...         self.means_ = {block: np.nanmean(x, axis=0) for block, x in data.items()}
...
...     def _infer(self, data, blocks, variance):
...         return {block: (np.broadcast_to(self.means_[block], data[block].shape), None) for block in blocks}
>>> a, b = np.array([[0.5], [1.5], [4.0]]), np.array([[10.5], [20.0], [29.5]])
>>> model = TrainingMean().fit({"a": a, "b": b})
>>> model.predict({"a": a[:2]}, "b").round(3).tolist()
[[20.0], [20.0]]
"""

import contextlib
import numbers
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted

from mvh._encoded import Data, Encoded, n_rows
from mvh._folds import Grouping
from mvh._pickling import restore_with_defaults
from mvh.data.containers import Name, Table
from mvh.data.io.files import ids_among_features
from mvh.data.messages import listing, suggest
from mvh.data.views import Views
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators import checks, loadings, saving, scoring
from mvh.estimators.arguments import Input, Seed, as_seed, check_order, read, training_views, will_classify
from mvh.estimators.checkpoints import began_in_row_order
from mvh.estimators.registry import GENERAL_MODELS
from mvh.estimators.settings import digest_of, unsaved_arguments
from mvh.schema import limits, results
from mvh.schema.covariates import covariate_names, with_covariates
from mvh.schema.encoding import Encoding
from mvh.schema.named_columns import locate, rejoin
from mvh.schema.outliers import out_of_range_warning, outlier_warnings, runaway_warning
from mvh.schema.requests import Column
from mvh.schema.row_order import Dependence, arrange_rows, read_dependence
from mvh.schema.schema import Ignored, Schema, in_memory, learn_schema
from mvh.training import multihost
from mvh.training.sharding import portable


class Estimator(TransformerMixin, BaseEstimator):
    """A model of several views of the same rows.

    Every method takes its views `X` in any form that `Views` accepts. After the fit, `X` may hold any subset of the
    training views, and any entry may be missing. Results are in the caller's units, and are pandas objects if the
    rows of `X` have ids.

    Args:
        families: One family's name for all views, or a dict that gives a family to a view, to a column, or to some of a
            view's columns as in `{"loans": {"debt": "ordinal"}}`. By default they are inferred.
        scale: Whether to standardise Gaussian columns. Results are in the caller's units either way.
        target: The name of a view or a column of `X`, or of the view that `y` is. `predict` and `score` default to it,
            and `transform` ignores it.
        random_state: An integer seed or a NumPy generator. None gives another result at each fit.
        progress: Whether to show a progress bar. None shows one during long work, if the output is a terminal.

    Attributes:
        schema_: How the training views are encoded as blocks.
        seed_: The integer seed that the fit used.
        notes_: Remarks on the training data, such as the columns that were left out.
    """

    _families: ClassVar[tuple[str, ...] | None] = None
    """The names of the families that the model supports, or None if it supports all."""

    _takes_levels: bool = False
    """Whether ordinal columns reach the model as `Ordinal` blocks. If not, they are normal scores in a Gaussian one."""

    _streams: ClassVar[bool] = False
    """Whether `_fit` accepts each block as a `Stream`, and reads a few rows at a time. If not, it gets whole arrays."""

    _sequential: ClassVar[bool] = False
    """Whether the model takes its rows as a time series, so that a row's result depends on the rows around it.

    Code that uses such a model must keep the rows in order, and hold out the end of the series, not random rows.
    """

    _takes_validation: ClassVar[bool] = False
    """Whether `_fit` reads `_validation`. If not, `fit` refuses validation rows."""

    _shared_by_clones: ClassVar[tuple[str, ...]] = ()
    """The arguments whose values a clone shares with the original, in place of deep copies."""

    _validation: Data | None = None
    """During a fit, the caller's validation rows, encoded."""

    _previous: Mapping[str, Any] | None = None
    """During a fit, the attributes that the model had before it."""

    _loadings_: Data | None = None
    """Each block's loadings, once they have been measured."""

    _loading_rows_: Data | None = None
    """Some training rows, which are kept until `loadings` has been measured on them."""

    covariates: Any = None
    """The argument of that name. Only a model that can honour it has it in its constructor."""

    schema_: Schema
    seed_: int
    notes_: list[str]

    def __init__(
        self,
        *,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Seed = None,
        progress: bool | None = None,
    ) -> None:
        self.families = families
        self.scale = scale
        self.target = target
        self.random_state = random_state
        self.progress = progress

    def _store(self, arguments: Mapping[str, Any]) -> None:
        """Keep a constructor's arguments as attributes, as scikit-learn requires. Call it with `locals()`."""
        self.__dict__.update({name: value for name, value in arguments.items() if name not in ("self", "__class__")})

    # Public methods.

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, time: Any = None, validation: Any = None) -> Self:
        """Fit the model to some views. The order of their rows doesn't matter, unless `time=True` says that it does.

        Models choose their settings on held-out rows. `groups` and `time` keep rows that depend on each other on one
        side of those splits. Each has a value for every row; a Series is matched by id. If the fit fails, the model
        is left as it was.

        Args:
            X: The views, in any form that `Views` accepts.
            y: If `target` is set, that view, with NaN or None for unlabelled rows. Otherwise it is ignored.
            groups: Each row's group, such as the patient of a repeated measurement.
            time: Each row's time, or True if the rows are in time order.
            validation: For energy models and stacks, other rows to stop early on and to score in `history_`. They are
                never trained on. Give views like `X`, or the tuple `(X, y)` if `y` is given.

        Returns:
            The model itself.
        """
        with checks.fitting_together(self):
            if not isinstance(self.scale, bool | np.bool_):
                raise ValueError(f"scale must be True or False; got {self.scale!r}.")
            for sentence in unsaved_arguments(self):
                raise ValueError(sentence)
            if validation is not None and not self._takes_validation:
                raise ValueError(
                    f"{type(self).__name__} can't take validation rows: it holds out training rows by itself. Leave"
                    " validation out, and pass those rows to score after the fit."
                )
            views = training_views(X, y, self.target, self._named_views())
            checks.check_alike(views._tables)
            for sentence in ids_among_features(views._tables.values()):
                warnings.warn(sentence, FitWarning, stacklevel=2)
            if not self._streams:
                limits.check_dense_size(self, *views.shape, sum(table.width for table in views._tables.values()))
            dependence = read_dependence(views, groups, time)
            schema, data, column_notes = self._encode_training(views)
            schema = with_covariates(schema, self.covariates)
            for sentence in outlier_warnings(schema, views._tables, data):
                checks.warn(sentence)
            data, row_notes = self._arranged(data, dependence)
            held_out = None if validation is None else _encode_validation(schema, validation, has_y=y is not None)
            self._fit_encoded(schema, data, column_notes + row_notes, held_out)
            if type(self)._transform is not Estimator._transform:
                self._loading_rows_ = loadings.sample_for_loadings(data, schema.size, consecutive=self._sequential)
            return self

    def transform(self, X: Any) -> Any:
        """Compute the latent features of each row, given what is observed in it.

        Args:
            X: Any of the training views. The target is never read.

        Returns:
            The features, of shape `(rows, n_features)`, as a DataFrame if the rows have ids and an array otherwise.
        """
        source = self._read(X, ignore=[self._schema.target])
        features = limits.gathered(map(self._features, self._parts(source)), source.n_rows)
        if source.ids is None:
            return features
        return pd.DataFrame(features, source.ids, self.get_feature_names_out(), copy=False)

    def fit_transform(self, X: Any, y: Any = None, **fit_arguments: Any) -> Any:
        """Fit the model, and compute the latent features of the training rows.

        Args:
            X: The views, in any form that `Views` accepts.
            y: The target view, as for `fit`.
            **fit_arguments: `groups`, `time` and `validation`, as for `fit`.

        Returns:
            The features, of shape `(rows, n_features)`, as from `transform`.
        """
        features = self.fit(X, y, **fit_arguments).transform(X)
        check_order(features, y)
        return features

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`'s result.

        Args:
            input_features: Ignored. scikit-learn passes it.

        Returns:
            The names, of shape `(n_features,)`.
        """
        check_is_fitted(self)
        return np.asarray(self._feature_names(), dtype=object)

    def predict(self, X: Any, view: Name | None = None, *, return_std: bool = False) -> Any:
        """Predict a view or a column from the rest: each column's conditional mean, or its most probable class.

        Args:
            X: Any of the training views. Values of the predicted view or column itself are ignored.
            view: The name of the view or the column to predict. The default is the target.
            return_std: Whether to give each entry's conditional standard deviation too.

        Returns:
            The predictions, of shape `(rows, *view_shape)`. With `return_std`, the pair `(predictions, std)`.
        """
        encoding, column, source = self._question_by_name(X, view)
        means, deviations = self._expected(source, [encoding], return_std, {})
        mean = results.one_column(means[encoding.name], column)
        return (mean, results.one_column(deviations[encoding.name], column)) if return_std else mean

    def predict_proba(self, X: Any, view: Name | None = None) -> Any:
        """Predict the probability of each class of a categorical view, or of 1 in a Bernoulli view, given the others.

        The result has shape `(rows, classes)` for one categorical column, `(rows, columns, classes)` for several, and
        `(rows, columns)` for a Bernoulli view. Columns with different numbers of classes give a list of arrays. If the
        rows have ids, the result is a DataFrame with all the probabilities side by side. The classes of an ordinal
        column are its levels.

        Args:
            X: Any of the training views. Values of the predicted view or column itself are ignored.
            view: The name of the view or the column to predict. The default is the target.

        Returns:
            The probabilities. For a target of one column, the classes are in the order of `classes_`.
        """
        encoding, column, source = self._question_by_name(X, view)
        chunks = (results.probabilities(encoding, *both, column) for both in self._moments(source, [encoding], False))
        return results.wrap_probabilities(encoding, limits.gathered(chunks, source.n_rows), source.ids, column)

    def impute(self, X: Any, *, return_std: bool = False) -> Any:
        """Fill every missing value with its conditional mean or its most probable class. Observed values are kept.

        Args:
            X: Any of the training views. A view that is left out counts as wholly missing.
            return_std: Whether to give each entry's conditional standard deviation too, which is 0 if it is observed.

        Returns:
            A dict of every view by name, each of shape `(rows, *view_shape)`. With `return_std`, a pair of such dicts.
        """
        source = self._read(X)
        filled, std = self._expected(source, self.schema_.views.values(), return_std, source.tables)
        filled = rejoin(filled, self.schema_.views)
        return (filled, rejoin(std, self.schema_.views)) if return_std else filled

    def sample(self, n: int, *, given: Any = None, random_state: Seed = None) -> dict[Name, Any]:
        """Draw samples of every view, from the model's joint distribution or conditionally on some rows.

        Args:
            n: The number of draws; with `given`, the number for each of its rows.
            given: Views to condition on. Their observed values are repeated in every draw.
            random_state: A seed. The default is the model's own; if that is None too, each call gives new draws.

        Returns:
            A dict of every view by name, each of shape `(n, *view_shape)`, or `(n, rows, *view_shape)` with `given`.
        """
        schema = self._schema
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n must be a positive whole number of draws; got {n!r}.")
        source = None if given is None else self._read(given)
        seed = as_seed(self.random_state if random_state is None else random_state)
        samples = self._sampled(int(n), source, seed)
        ids = pd.RangeIndex(n) if source is None else None
        wrapped = {
            name: results.wrap_values(view, samples[name], None if view.columns is None else ids)
            for name, view in schema.views.items()
        }
        return rejoin(wrapped, schema.views)

    def score_samples(self, X: Any) -> Any:
        """Compute the log-likelihood of each row's observed values. Missing values are marginalised out.

        Args:
            X: Any of the training views. Those in `inputs_` are conditioned on, and are not scored.

        Returns:
            Log densities in the caller's units, in nats, of shape `(rows,)`. They are a Series if the rows have ids.
        """
        source = self._read(X)
        views = [view for name, view in self.schema_.views.items() if name not in self._input_views()]

        def chunks() -> Iterator[np.ndarray]:
            rows = slice(0, 0)
            for data in self._parts(source, check_range=False):
                rows = slice(rows.stop, rows.stop + n_rows(data))
                tables = {name: table.take(rows) for name, table in source.tables.items()}
                values = scoring.log_likelihood(self, data, self._log_likelihood)
                values += sum(view.log_jacobian(data, tables.get(view.name)) for view in views)
                self._finite(values[values != -np.inf])  # A row may rightly have probability zero.
                yield values

        values = limits.gathered(chunks(), source.n_rows)
        return values if source.ids is None else pd.Series(values, source.ids, name="log_likelihood", copy=False)

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the R squared of predicting the target from the other views or, with no target, its mean over views.

        For each view this is `1 - SSE / SSE_0` in scaled units, where `SSE_0` is the squared error of the training
        mean. If the model has only one view, its even columns are predicted from its odd ones, and the reverse.

        Args:
            X: Any of the training views.
            y: The target view, if `target` is set and `X` doesn't hold it.

        Returns:
            The score, which is 1 for perfect predictions, and 0 for predictions no better than the training mean.
        """
        errors = self._finite(scoring.squared_errors(self, self._parts(self._read(X, y))))
        if not len(errors):
            what = "any view" if self.schema_.target is None else f"the target {self.schema_.target!r} (pass it as y)"
            raise ValueError(f"There is nothing to score: no values of {what} that differ from the training mean.")
        return scoring.mean_r_squared(errors)

    def loadings(self, view: Name, *, X: Any = None) -> pd.DataFrame:
        """Give the correlation of each column of a view with each latent feature.

        By default these describe the training data. A factor model states them from its parameters, so those that it
        has switched off are exactly 0. For any other model they are measured on up to 2,048 training rows.

        Args:
            view: The name of a training view.
            X: Rows to measure them on instead, such as held-out ones: this view, and any of the others.

        Returns:
            Values between -1 and 1, with a row for each column and a column for each feature. A column of classes has
            a row for each, named `column=class`. A column or a feature that doesn't vary gets 0.
        """
        view = self._schema.view_name(view)
        names = self.get_feature_names_out()
        if X is not None:
            source = self._read(X)
            if view not in source.tables:
                raise ValueError(f"X lacks the view {view!r}, whose loadings are to be measured on it. Add that view.")
            return loadings.as_table(self.schema_, view, loadings.correlations(self, self._parts(source)), names)
        if (found := loadings.training_loadings(self)) is None:
            raise ValueError(
                "This model has no record of its loadings, as when it was saved by an earlier version or is part of a"
                f" stack. Pass rows to measure them on: loadings({view!r}, X=views)."
            )
        return loadings.as_table(self.schema_, view, found, names)

    def explained_variance(self, X: Any, *, joint: bool = False) -> Any:
        """Compute the share of each view's variance that each latent feature explains alone, by linear regression.

        Args:
            X: Any of the training views. The features are computed without the target, as in `transform`.
            joint: Whether to estimate instead the share that all the features explain together. That regression is
                cross-validated over rows and columns, so it gives no credit for noise that the features merely copy.

        Returns:
            Shares between 0 and 1 for the views that vary in `X`: a DataFrame with a row for each feature and a column
            for each view or, with `joint`, a Series by view.
        """
        source = self._read(X)
        if joint:
            shares = loadings.joint_shares(self, self._parts(source), source.n_rows)
            return pd.Series(shares, dtype=float, name="explained_variance").rename_axis("view")
        schema = self.schema_
        target_blocks = () if schema.target is None else schema.groups[schema.target]
        chunks = ((self._features(scoring.hide(data, target_blocks)), data) for data in self._parts(source))
        table = pd.DataFrame(scoring.explained_variance(schema, chunks), self.get_feature_names_out())
        return table.rename_axis(index="feature", columns="view")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, which `mvh.load` reads. The file holds no code.

        Args:
            path: Where to write, such as "model.mvh". An existing file is replaced only once the new one is complete.
        """
        check_is_fitted(self)
        saving.save(self, path)

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, as in scikit-learn.

        Args:
            **params: New values by name. A name such as `trainer__k` reaches an argument of an argument.

        Returns:
            The model itself.
        """
        known = self.get_params(deep=False)
        for key in params:
            name = key.partition("__")[0]
            if name not in known:
                raise ValueError(
                    f"Invalid parameter {name!r} for {type(self).__name__}.{suggest(name, known)} Its parameters are"
                    f" {', '.join(known)}."
                )
            if name != key and params.get(name, known[name]) is None:
                example = ", such as trainer=mvh.PCD()" if name == "trainer" else ""
                raise ValueError(f"Can't set {key}: {name} is None, which leaves it to the model. Set it too{example}.")
        return super().set_params(**params)

    @property
    def families_(self) -> dict[Name, str]:
        """The name of each view's family. A view that mixes kinds of column has several names, joined by "+"."""
        return {name: "+".join(view.family_names) for name, view in self._schema.views.items()}

    @property
    def inputs_(self) -> tuple[Name, ...]:
        """The views that the model conditions on, and neither predicts nor scores."""
        check_is_fitted(self)
        return self._input_views()

    @property
    def n_features_in_(self) -> int:
        """The number of columns in all the training views but the target."""
        schema = self._schema
        return sum(view.width for name, view in schema.views.items() if name != schema.target)

    @property
    def classes_(self) -> np.ndarray:
        """The labels of a target that is one categorical column, in the order of `predict_proba`."""
        view = self.schema_.views.get(self.schema_.target)  # type: ignore[arg-type]
        if view is None or view.width != 1 or not view.classes:
            raise AttributeError("Only a model whose target is one categorical column has classes_.")
        return results.label_array(view.classes[0])

    # Hooks that a model implements. If one is left out, the public methods that need it raise NotImplementedError.

    def _fit(self, data: Encoded) -> None:
        """Learn from the training rows, and keep the result in attributes. `schema_` and `seed_` are already set.

        Args:
            data: Each block's values, of shape `(rows, *family.shape)`: arrays, or streams if `_streams` is set.
                `Encoded(data).grouping` says which rows must be held out together in validation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _fit(self, data).")

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]:
        """Compute conditional moments of the missing values, for `predict`, `predict_proba`, `impute` and `score`.

        Args:
            data: Each block's values, of shape `(rows, *family.shape)`. Those that are not NaN are conditioned on.
            blocks: The blocks whose moments are wanted.
            variance: Whether variances are wanted.

        Returns:
            `(mean, variance)` for each of `blocks`, both of shape `(rows, *family.shape)`. Only the entries that are
            missing in `data` are read. The variance may be None if it isn't wanted, or if the model has none.
        """
        self._unsupported("predict or impute views")

    def _transform(self, data: Data) -> Any:
        """Compute latent features, for `transform` and `explained_variance`.

        Args:
            data: Each block's values, of shape `(rows, *family.shape)`. The target's blocks are all NaN.

        Returns:
            An array of shape `(rows, n_features)`.
        """
        self._unsupported("give latent features")

    def _feature_names(self) -> list[str]:
        """Return a name for each of the `n_features` columns of `_transform`'s result."""
        self._unsupported("give latent features")

    def _sample(self, n: int, data: Data | None, seed: int) -> dict[str, Any]:
        """Draw samples of every block, for `sample`.

        Args:
            n: The number of draws; with `data`, the number for each row.
            data: Values to condition on, of shape `(rows, *family.shape)`; or None for the joint distribution.
            seed: The seed of these draws.

        Returns:
            Each block's draws, of shape `(n, *family.shape)`, or `(n, rows, *family.shape)` with `data`.
        """
        self._unsupported("draw samples")

    def _log_likelihood(self, data: Data) -> Any:
        """Compute the log density of each row's observed values, for `score_samples`.

        Args:
            data: Each block's values, of shape `(rows, *family.shape)`. Those that are NaN are to be marginalised out.

        Returns:
            An array of shape `(rows,)`, for the scaled units. `score_samples` adds the Jacobian of the scaling.
        """
        self._unsupported("give a log-likelihood")

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return what the fit learned, for `save`, which adds the constructor's arguments, the schema and the seed.

        Returns:
            A dict of values that `saving.pack` accepts (plain values, families, arrays and fitted models), and a dict
            of named arrays.
        """
        self._unsupported("be saved")

    def _restore(self, meta: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Set the fitted attributes, for `mvh.load`. The constructor's arguments, `schema_` and `seed_` are set.

        Args:
            meta: The first dict that `_state` returned.
            arrays: The second one.
        """
        self._unsupported("be loaded")

    # Hooks whose defaults suit a joint model of independent rows.

    def _input_views(self) -> tuple[Name, ...]:
        """Return the views that the fitted model conditions on, and neither predicts nor scores."""
        return self.schema_.covariates

    def _stated_loadings(self) -> Mapping[str, np.ndarray]:
        """Return block -> (elements, n_features), for the blocks whose `loadings` follow from the parameters."""
        return {}

    def _check_inputs(self, given: Collection[Name]) -> None:
        """Raise an error if a call lacks a view that the model needs.

        Args:
            given: The names of the views that the caller passed.
        """
        checks.require_inputs(type(self).__name__, self.schema_.covariates, given)

    def _for_task(self, given: Data, task: object) -> Data:
        """Prepare a chunk of rows for one of the prediction tasks of `score`.

        Each task is given every chunk in turn, so a model that carries state from one chunk to the next must keep a
        separate state for each task.

        Args:
            given: Each block's values, of shape `(rows, *family.shape)`, with NaN for those that the task predicts.
            task: A hashable value that identifies the task.

        Returns:
            The data to pass to `_infer`.
        """
        return given

    def _named_views(self) -> list[Name | None]:
        """Return the names that the arguments give to views. `fit` makes a view of any that is the name of a column."""
        return [self.target, *covariate_names(self.covariates)]

    def _default_family(self, column: Column) -> str | None:
        """Choose the family of a varying column that `families` leaves open.

        Args:
            column: The column's statistics, the family that was inferred for it, and the size of the training data.

        Returns:
            The name of a family, such as "ordinal", or None to keep the inferred one.
        """
        return None

    def _encode_training(self, views: Views) -> tuple[Schema, Data, list[str]]:
        """Return the schema of the training views, their encoded rows, and notes on them for `notes_`."""
        chooses = type(self)._default_family is not Estimator._default_family
        return learn_schema(
            views,
            self.families,
            scale=self.scale,
            target=self.target,
            supported=self._families,
            takes_levels=self._takes_levels,
            default_family=self._default_family if chooses else None,
        )

    def _arranged(self, data: Data, dependence: Dependence) -> tuple[Encoded, list[str]]:
        """Put the training rows in the order in which `_fit` is to see them.

        Args:
            data: Each block's values, of shape `(rows, *family.shape)`, in the caller's order.
            dependence: The groups and times that were passed to `fit`.

        Returns:
            The reordered rows with their grouping for validation, and notes on them for `notes_`.
        """
        path = getattr(self, "checkpoint", None)
        if began_in_row_order(path):
            if dependence.groups is not None or dependence.times is not None:
                raise ValueError(f"The checkpoint {str(path)!r} is from a fit without groups or times. Delete it.")
            return Encoded(data, Grouping(n_rows(data), serial=True, legacy=True)), []
        return arrange_rows(data, dependence, streams=self._streams)

    # Reading the caller's views.

    @property
    def _schema(self) -> Schema:
        """`schema_`, or scikit-learn's NotFittedError if there is none yet."""
        check_is_fitted(self)
        return self.schema_

    def _read(self, X: Any, y: Any = None, ignore: Ignored = ()) -> Input:
        """Match the caller's views to the training views. Those in `ignore` give only their ids."""
        return read(self._schema, X, y, ignore)

    def _wanted(self, view: Name | None) -> Name:
        """Resolve a `view=` argument to the name of a training view. None means the target."""
        if view is not None:
            return self.schema_.view_name(view)
        if self.schema_.target is None:
            raise ValueError(
                f"Say which view to predict, with view=. The views are {listing(self.schema_.views, 20)}. (A model"
                " learns from y only if it has a target=.)"
            )
        return self.schema_.target

    def _question_by_name(self, X: Any, name: Name | None) -> tuple[Encoding, int | None, Input]:
        """Read the arguments of a prediction of a view or of one column.

        Returns:
            The view's encoding, the flat column or None for the whole view, and everything else that `X` holds.
        """
        views = self._schema.views
        is_view = name is None or str(name) in map(str, self.inputs_)
        view, column = (name, None) if is_view else locate(name, views)
        if view is None or column is None or view in self._input_views():
            encoding, source = self._question(X, view)
            return encoding, None, source
        return views[view], column, self._read(X, ignore=[(view, column)])

    def _question(self, X: Any, view: Name | None) -> tuple[Encoding, Input]:
        """Read the arguments of a prediction: return the encoding of the view to predict, and the other views."""
        encoding = self._schema.views[self._wanted(view)]
        if encoding.name in self._input_views():
            raise NotImplementedError(
                f"{encoding.name!r} is an input of this {type(self).__name__}: it is always given, never predicted."
                f" {' and '.join(GENERAL_MODELS)} can predict any view."
            )
        source = read(self.schema_, X, None, [encoding.name])
        if not source.tables:
            checks.warn(
                f"X holds only {encoding.name!r}, the view to predict, whose own values are ignored: every row gets the"
                " same answer. Pass the other views by name or, to fill this view's missing values, use impute."
            )
        return encoding, source

    def _parts(self, source: Input, copies: int = 1, *, check_range: bool = True) -> Iterator[Data]:
        """Encode the caller's views in consecutive chunks of rows, so that memory is bounded.

        Args:
            source: The views.
            copies: How many results each row will have, such as its number of draws. More make the chunks smaller.
            check_range: Whether to warn, once for each view, of values far outside the training range.

        Yields:
            Each block's values, of shape `(rows in the chunk, *family.shape)`.
        """
        self._check_inputs(source.tables)
        to_check = dict(source.tables) if check_range else {}
        several_chunks = next(limits.chunks(source.n_rows, self.schema_.size, copies)).stop < source.n_rows
        with checks.progress_bar(source.n_rows, "Rows", self.progress if several_chunks else False) as shown:
            for rows in limits.chunks(source.n_rows, self.schema_.size, copies):
                data = self.schema_.encode(source.tables, rows)
                for name, table in list(to_check.items()):
                    if sentence := out_of_range_warning(self.schema_.views[name], table, data, rows.start):
                        checks.warn(sentence)
                        del to_check[name]
                yield data
                shown.update(rows.stop - rows.start)

    def _encode(self, X: Any, y: Any = None) -> Data:
        """Encode all the rows of the caller's views at once, as blocks of shape `(rows, *family.shape)`."""
        source = self._read(X, y)
        limits.check_memory(4 * source.n_rows * self.schema_.size, "The encoded rows", "Pass fewer of them.")
        return self.schema_.encode_all(source.tables, source.n_rows)

    # Calling the hooks, and checking and decoding their results.

    def _fit_encoded(
        self, schema: Schema, data: Data, notes: Collection[str] = (), validation: Data | None = None
    ) -> Self:
        """Fit the model to data that is already encoded. If that fails, the model is left as it was."""
        if not self._streams:
            limits.check_dense_size(self, n_rows(data), schema.size)
            data = Encoded(in_memory(data), Encoded(data).grouping)
        before = dict(vars(self))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, self, "__dict__", before)
            self.__dict__ = {key: value for key, value in before.items() if not key.endswith("_")}
            self.schema_ = schema
            self.notes_ = list(notes)
            self.seed_ = multihost.first(as_seed(self.random_state), "the seed")
            self._validation = validation
            self._previous = before
            self._fit(data if isinstance(data, Encoded) else Encoded(data))
            del self._validation, self._previous
            on_failure.pop_all()
        return self

    def _features(self, data: Data) -> np.ndarray:
        """Return `_transform`'s result as a finite float64 array."""
        return self._finite(np.asarray(self._transform(data), np.float64))

    def _moments(self, source: Input, views: Collection[Encoding], variance: bool) -> Iterator[tuple[Data, Data]]:
        """Yield, for each chunk of rows, the conditional means and variances of these views' blocks.

        Both are 0 at observed entries. The dict of variances is empty unless `variance` is set, or a view's means
        depend on them.
        """
        variance = variance or any(view.needs_variances for view in views)
        blocks = tuple(block for view in views for block in view.blocks)
        first_row, runaway = 0, None
        for data in self._parts(source):
            inferred = self._infer(data, blocks, bool(variance))
            if variance and any(inferred[block][1] is None for block in blocks):
                needed = any(view.needs_variances for view in views)
                self._unsupported("predict ordinal or log-normal columns" if needed else "give standard deviations")
            means, variances = {}, {}
            for block in blocks:
                missing = np.isnan(data[block])
                means[block] = self._finite(np.where(missing, inferred[block][0], 0))
                if variance:
                    variances[block] = self._finite(np.where(missing, inferred[block][1], 0))
            if not runaway and (runaway := runaway_warning(self.schema_, data, means, first_row)):
                checks.warn(runaway)
            first_row += n_rows(data)
            yield means, variances

    def _expected(
        self, source: Input, views: Collection[Encoding], std: bool, observed: Mapping[Name, Table]
    ) -> tuple[dict[Name, Any], dict[Name, Any]]:
        """Predict some views, in the caller's units and containers.

        Args:
            source: The views to condition on.
            views: The encodings of the views to predict.
            std: Whether standard deviations are wanted.
            observed: Tables whose observed values are copied to the result unchanged.

        Returns:
            Each view's predictions, and each view's standard deviations. The second dict is empty unless `std` is set.
        """
        self._check_result_size((1 + bool(std)) * source.n_rows * sum(view.width for view in views))
        values = {view.name: limits.Gathered(source.n_rows) for view in views}
        deviations = {view.name: limits.Gathered(source.n_rows) for view in views}
        rows = slice(0, 0)
        for means, variances in self._moments(source, views, std):
            rows = slice(rows.stop, rows.stop + n_rows(means))
            for view in views:
                chunk = results.to_values(view, view.expected(means, variances))
                is_observed = np.zeros((), bool)
                if view.name in observed:
                    chunk, is_observed = results.keep_observed(view, chunk, observed[view.name].take(rows))
                values[view.name].add(chunk)
                if std:
                    deviations[view.name].add(np.where(is_observed, 0, view.deviations(means, variances)))

        def in_containers(gathered: dict[Name, limits.Gathered], contain: Callable[..., Any]) -> dict[Name, Any]:
            return {v.name: contain(v, gathered[v.name].values, source.ids, observed.get(v.name)) for v in views}

        return in_containers(values, results.wrap_values), in_containers(deviations, results.contain) if std else {}

    def _sampled(self, n: int, source: Input | None, seed: int) -> dict[Name, np.ndarray]:
        """Return each view's draws in the caller's units, `(n, columns)`, or `(n, rows, columns)` given a source."""
        schema = self.schema_
        batch = (n,) if source is None else (n, source.n_rows)
        self._check_result_size(np.prod(batch, dtype=float) * schema.size)
        seeds = np.random.default_rng(seed)
        decoding = np.random.default_rng([seed, 1])
        least = max(view.least_draws for view in schema.views.values())
        # Unconditional draws are made in chunks of draws, and conditional ones in chunks of rows.
        calls: Iterator[tuple[int, Data | None]]
        if source is None:
            self._check_inputs(())
            calls = ((chunk.stop - chunk.start, None) for chunk in limits.chunks(n, schema.size))
        else:
            calls = ((n, data) for data in self._parts(source, copies=max(n, least)))
        samples = {name: limits.Gathered(batch[-1], len(batch) - 1) for name in schema.views}
        rows = slice(0, 0)
        for n_kept, data in calls:
            n_draws = max(n_kept, least)
            drawn = self._sample(n_draws, data, as_seed(seeds))
            drawn = {
                b: self._finite(np.asarray(drawn[b])).reshape(n_draws, -1, *f.shape) for b, f in schema.blocks.items()
            }
            codes = {name: view.drawn(drawn, decoding)[:n_kept] for name, view in schema.views.items()}
            decoded = {name: results.to_values(view, codes[name]) for name, view in schema.views.items()}
            if source is not None and data is not None:
                rows = slice(rows.stop, rows.stop + n_rows(data))
                for name, table in source.tables.items():
                    decoded[name] = results.keep_observed(schema.views[name], decoded[name], table.take(rows))[0]
            for name, values in decoded.items():
                samples[name].add(values[:, 0] if data is None else values)
        return {name: gathered.values for name, gathered in samples.items()}

    def _check_result_size(self, n_values: float) -> None:
        """Raise an error if a result of this many float64 values would not fit in memory."""
        limits.check_memory(8 * n_values, "The result", "Ask for fewer rows at a time.")

    def _finite(self, values: np.ndarray) -> np.ndarray:
        """Return the values, or raise DivergenceError if any is NaN or infinite."""
        if not np.isfinite(values).all():
            raise DivergenceError(
                f"{type(self).__name__} gave values that aren't finite. Check that these rows are in the same units"
                " as the training data; if they are, fit again with a smaller model or learning rate."
            )
        return values

    def _unsupported(self, what: str) -> NoReturn:
        """Raise NotImplementedError, saying that this model can't do `what`, and which models can."""
        raise NotImplementedError(f"{type(self).__name__} can't {what}. {' and '.join(GENERAL_MODELS)} can.")

    # The protocols of scikit-learn and pickle.

    def __sklearn_is_fitted__(self) -> bool:
        return "schema_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.dict = True
        # scikit-learn gives stratified folds only to a classifier, and asks only a classifier for probabilities.
        fitted = self.__sklearn_is_fitted__()
        is_classifier = hasattr(self, "classes_") if fitted else will_classify(self.target, self.families)
        if is_classifier:
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags()
        return tags

    def __sklearn_clone__(self) -> Self:
        """Clone the model. JAX devices can't be deep-copied, so the clone shares the `devices` argument."""
        own = vars(self)
        shared = [name for name in self._shared_by_clones if name in own and not isinstance(own[name], type)]
        copyable = object.__new__(type(self))
        copyable.__dict__ = _with_device_names(own) | dict.fromkeys(set(shared) & self.get_params(deep=False).keys())
        clone = super(Estimator, copyable).__sklearn_clone__()
        vars(clone).update({name: own[name] for name in ("devices", *shared) if name in own})
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Pickle JAX devices by name, so that the pickle loads on any machine, and loadings in place of their rows."""
        loadings.loadings_to_store(self)
        state = _with_device_names(super().__getstate__())
        state.pop("_loading_rows_", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle the model. Constructor arguments that are newer than the pickle get their defaults."""
        restore_with_defaults(self, state)


def _encode_validation(schema: Schema, validation: Any, *, has_y: bool) -> Data:
    """Encode the `validation` argument of `fit` with the schema of the training rows."""
    X, y = validation if has_y and type(validation) is tuple and len(validation) == 2 else (validation, None)
    try:
        source = read(schema, X, y, ())
        limits.check_memory(4 * source.n_rows * schema.size, "The encoded rows", "Pass fewer of them.")
        data = schema.encode_all(source.tables, source.n_rows)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In validation, which takes views like X, or (X, y) if y is given: {error}") from error
    observed = [view for view, blocks in schema.groups.items() if Encoded(data).n_observed(blocks)]
    if schema.target is not None and schema.target not in observed:
        raise ValueError(f"validation has no values of the target {schema.target!r}. Pass it as X and y are passed.")
    if len(observed) < min(len(schema.groups), 2):
        raise ValueError(
            "validation has too few views with values to predict one from another. Give it the views"
            f" {listing(schema.views, 20)}."
        )
    for name, table in source.tables.items():
        if sentence := out_of_range_warning(schema.views[name], table, data, 0):
            checks.warn(f"In validation: {sentence}")
    multihost.agree({"their validation rows": digest_of(data.values())}, "Give all the same ones.")
    return data


def _with_device_names(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a model's attributes, with a name such as "gpu:1" in place of each device in `devices`."""
    return {name: portable(value) if name == "devices" else value for name, value in state.items()}
