"""The interface of every model. A subclass sees only encoded blocks, through the methods of `Hooks`."""

import contextlib
import numbers
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import TransformerMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted

from mvh._folds import Grouped, Grouping, grouping_of
from mvh.data.containers import Name
from mvh.data.messages import suggest
from mvh.data.pairing import ids_among_features
from mvh.errors import FitWarning
from mvh.estimators import diagnostics, limits, results, scoring
from mvh.estimators.arguments import as_seed, check_order, join
from mvh.estimators.devices import KeepsDevices
from mvh.estimators.encoding import Data, family_name
from mvh.estimators.outliers import training_outliers
from mvh.estimators.row_order import Dependence, arranged, read_dependence
from mvh.estimators.schema import Schema, learn_schema
from mvh.estimators.steps import Steps
from mvh.estimators.streaming import in_memory
from mvh.estimators.tags import will_classify
from mvh.estimators.together import check_alike, fitting_together
from mvh.estimators.unsaved import unsaved_arguments
from mvh.training import peers

__all__ = ["Data", "Estimator"]


class Estimator(Steps, TransformerMixin, KeepsDevices):
    """A model of several views.

    Args:
        families: view -> a family or its name, or one name for all views. Left out, families are inferred.
        scale: whether to standardise Gaussian columns. Results are in the caller's units either way.
        target: the name of the view that `y` is, that `predict` and `score` default to, and that `transform` ignores.
        random_state: a seed.
        progress: whether to show a bar. None shows one during long work, on a terminal.
    """

    _families: ClassVar[tuple[str, ...] | None] = None
    """The families that the model supports, if not all."""

    def __init__(
        self,
        *,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.families = families
        self.scale = scale
        self.target = target
        self.random_state = random_state
        self.progress = progress

    def _store(self, arguments: Mapping[str, Any]) -> None:
        """Keep a constructor's arguments as attributes, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in arguments.items() if name not in ("self", "__class__")})

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, time: Any = None) -> Self:
        """Learn from some views. The order of their rows doesn't matter, unless `time=True` says that it does.

        Models choose their settings on held-out rows. `groups` and `time` keep rows that depend on each other on one
        side of those splits. Each has a value for every row; a Series is matched by id.

        Args:
            X: the views, in any form that `Views` takes.
            y: if `target` is set, that view, with NaN or None for unlabelled rows.
            groups: each row's group, such as the patient of a repeated measurement.
            time: each row's time; or True if the rows are in time order.
        """
        with fitting_together(self):
            if not isinstance(self.scale, bool | np.bool_):
                raise ValueError(f"scale must be True or False; got {self.scale!r}.")
            for sentence in unsaved_arguments(self):
                raise ValueError(sentence)
            views = join(X, y, self.target)
            check_alike(views._tables)
            for sentence in ids_among_features(views._tables.values()):
                warnings.warn(sentence, FitWarning, stacklevel=2)
            if not self._streams:
                limits.check_dense_size(self, *views.shape, sum(table.width for table in views._tables.values()))
            dependence = read_dependence(views, groups, time)
            schema, data, notes = learn_schema(
                views, self.families, scale=self.scale, target=self.target, supported=self._families
            )
            for sentence in training_outliers(schema, views._tables, data):
                diagnostics.warn(sentence)
            data, more_notes = self._arranged(data, dependence)
            return self._fit_encoded(schema, data, notes + more_notes)

    def _arranged(self, data: Data, dependence: Dependence) -> tuple[Grouped, list[str]]:
        """The training rows in the order that `_fit` is to see them, and notes on them."""
        if (path := getattr(self, "checkpoint", None)) is not None:
            from mvh.estimators.checkpoints import began_in_row_order

            if began_in_row_order(path):
                if dependence.groups is not None or dependence.times is not None:
                    raise ValueError(f"The checkpoint {str(path)!r} is from a fit without groups or times. Delete it.")
                return Grouped(data, Grouping(grouping_of(data).n_rows, serial=True, legacy=True)), []
        return arranged(data, dependence, streams=self._streams)

    def transform(self, X: Any) -> Any:
        """The latent features of each row, given what is observed in it. The target is never read."""
        source = self._read(X, ignore=[self._schema.target])
        features = limits.gathered(map(self._features, self._parts(source)), source.n_rows)
        if source.ids is None:
            return features
        return pd.DataFrame(features, source.ids, self.get_feature_names_out(), copy=False)

    def fit_transform(self, X: Any, y: Any = None, **fit_arguments: Any) -> Any:
        """`fit`, then `transform`."""
        features = self.fit(X, y, **fit_arguments).transform(X)
        check_order(features, y)
        return features

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns."""
        check_is_fitted(self)
        return np.asarray(self._feature_names(), dtype=object)

    def predict(self, X: Any, view: Name | None = None, *, return_std: bool = False) -> Any:
        """A view's expected values, or its likeliest labels, given the other views. Its own values are ignored."""
        encoding, source = self._question(X, view)
        mean, std = self._expected(source, [encoding], return_std, {})
        return (mean[encoding.name], std[encoding.name]) if return_std else mean[encoding.name]

    def predict_proba(self, X: Any, view: Name | None = None) -> Any:
        """The probability of each class of a categorical view, or of 1 in a Bernoulli view, given the other views."""
        encoding, source = self._question(X, view)
        parts = (results.probabilities(encoding, means) for means, _ in self._moments(source, [encoding], False))
        return results.contain_probabilities(encoding, limits.gathered(parts, source.n_rows), source.ids)

    def impute(self, X: Any, *, return_std: bool = False) -> Any:
        """Name -> every view, with its gaps filled and its observed entries untouched."""
        source = self._read(X)
        filled, std = self._expected(source, self.schema_.views.values(), return_std, source.tables)
        return (filled, std) if return_std else filled

    def sample(self, n: int, *, given: Any = None, random_state: Any = None) -> dict[Name, Any]:
        """Name -> `n` draws, `(n, *shape)`; or `(n, m, *shape)` conditional on the `m` rows of `given`.

        Without `random_state` each call gives new draws, unless the model's own `random_state` is set.
        """
        schema = self._schema
        if not isinstance(n, numbers.Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n must be a positive whole number of draws; got {n!r}.")
        source = None if given is None else self._read(given)
        samples = self._sampled(int(n), source, as_seed(self.random_state if random_state is None else random_state))
        ids = pd.RangeIndex(n) if source is None else None
        return {
            name: results.contain_values(view, samples[name], None if view.columns is None else ids)
            for name, view in schema.views.items()
        }

    def score_samples(self, X: Any) -> Any:
        """The log-likelihood of each row's observed entries, in nats and in the caller's units."""
        source = self._read(X)
        views = [view for name, view in self.schema_.views.items() if name not in self._input_views()]

        def of_chunk(data: Data) -> np.ndarray:
            values = np.asarray(self._log_likelihood(data), np.float64) + sum(view.log_jacobian(data) for view in views)
            self._finite(values[values != -np.inf])
            return values

        values = limits.gathered(map(of_chunk, self._parts(source, check_range=False)), source.n_rows)
        return values if source.ids is None else pd.Series(values, source.ids, name="log_likelihood", copy=False)

    def score(self, X: Any, y: Any = None) -> float:
        """1 - SSE / SSE of the training mean, in scaled units: for the target, or else the mean over the views.

        Each view is predicted from the others. With only one view, each column is predicted from its other half.
        """
        errors = self._finite(scoring.squared_errors(self, self._parts(self._read(X, y))))
        if not len(errors):
            what = "any view" if self.schema_.target is None else f"the target {self.schema_.target!r} (pass it as y)"
            raise ValueError(f"There is nothing to score: no values of {what} that differ from the training mean.")
        return scoring.skill_of(errors)

    def explained_variance(self, X: Any) -> pd.DataFrame:
        """Feature by view: the share of the view's variance in `X` that the feature explains linearly, alone."""
        source, schema = self._read(X), self.schema_
        unread = () if schema.target is None else schema.groups[schema.target]
        parts = ((self._features(scoring.hide(data, unread)), data) for data in self._parts(source))
        table = pd.DataFrame(scoring.explained_variance(schema, parts), self.get_feature_names_out())
        return table.rename_axis(index="feature", columns="view")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `mvh.load` reads it."""
        from mvh.estimators.persistence import save

        check_is_fitted(self)
        save(self, path)

    @property
    def families_(self) -> dict[Name, str]:
        """View -> its family's name; several names joined by "+" for a view that mixes kinds of column."""
        views = self._schema.views
        return {name: "+".join(dict.fromkeys(map(family_name, view.blocks.values()))) for name, view in views.items()}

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

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, as in scikit-learn."""
        known = self.get_params(deep=False)
        for key in params:
            if (name := key.partition("__")[0]) not in known:
                raise ValueError(
                    f"Invalid parameter {name!r} for {type(self).__name__}.{suggest(name, known)} Its parameters are"
                    f" {', '.join(known)}."
                )
            if name != key and params.get(name, known[name]) is None:
                example = ", such as trainer=mvh.PCD()" if name == "trainer" else ""
                raise ValueError(f"Can't set {key}: {name} is None, which leaves it to the model. Set it too{example}.")
        return super().set_params(**params)

    def __sklearn_is_fitted__(self) -> bool:
        return "schema_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.dict = True
        fitted = self.__sklearn_is_fitted__()
        # Only a classifier gets stratified folds, and is asked for probabilities.
        if hasattr(self, "classes_") if fitted else will_classify(self.target, self.families):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    # The encoded space, for stacks and plots.

    def _encode(self, X: Any, y: Any = None) -> Data:
        """The caller's views as the model's blocks."""
        source = self._read(X, y)
        limits.check_memory(4 * source.n_rows * self.schema_.size, "The encoded rows", "Pass fewer of them.")
        return self.schema_.encode_all(source.tables, source.n_rows)

    def _fit_encoded(self, schema: Schema, data: Data, notes: Collection[str] = ()) -> Self:
        """`fit` on encoded data. If it fails, the model is left as it was."""
        if not self._streams:
            limits.check_dense_size(self, len(next(iter(data.values()))), schema.size)
            data = Grouped(in_memory(data), grouping_of(data))
        before = dict(vars(self))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, self, "__dict__", before)
            self.__dict__ = {key: value for key, value in before.items() if not key.endswith("_")}
            self.schema_, self.notes_ = schema, list(notes)
            self.seed_ = peers.first(as_seed(self.random_state), "the seed")
            self._fit(data)
            on_failure.pop_all()
        return self
