"""The interface of every model. A subclass sees only encoded blocks, through the methods of `Hooks`.

What a model supplies. It sees only encoded blocks: always all of them, in scaled units, with NaN for a gap.

What the public calls share: reading their input in chunks of rows, and filling their results chunk by chunk.

Copying a model whose `devices` lists JAX devices, which can't be copied themselves.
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

from mvh._encoded import Data, Encoded
from mvh._folds import Grouping
from mvh.data.containers import Name, Table
from mvh.data.io.files import ids_among_features
from mvh.data.messages import listing, suggest
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators import checks as diagnostics
from mvh.estimators import scoring
from mvh.estimators.arguments import Input, as_seed, check_order, join, read, will_classify
from mvh.estimators.checks import bar
from mvh.estimators.settings import check_alike, fitting_together, unsaved_arguments
from mvh.schema import limits, results
from mvh.schema.encoding import Encoding, family_name
from mvh.schema.outliers import beyond_training, training_outliers
from mvh.schema.row_order import Dependence, arranged, read_dependence
from mvh.schema.schema import Schema, in_memory, learn_schema
from mvh.training import multihost
from mvh.training.sharding import portable


class Hooks:
    """A hook that a model leaves undefined makes the calls that need it raise NotImplementedError."""

    _streams: ClassVar[bool] = False
    """Whether `_fit` takes each block as a `Stream`, and reads a few rows at a time. If not, it gets whole arrays."""

    def _unsupported(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} can't {what}. MultiViewHarmonium and LinearGaussian can.")

    def _fit(self, data: Data) -> None:
        """Learn from every block. `schema_` and `seed_` are set, and `Encoded(data).grouping` gives validation folds."""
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


class Steps(Hooks):
    """The part of `Estimator` between its public calls and its hooks."""

    schema_: Schema
    progress: bool | None

    @property
    def _schema(self) -> Schema:
        check_is_fitted(self)
        return self.schema_

    def _wanted(self, view: Name | None) -> Name:
        if view is not None:
            return self.schema_.view_name(view)
        if self.schema_.target is None:
            raise ValueError(
                f"Say which view to predict, with view=. The views are {listing(self.schema_.views, 20)}. (A model"
                " learns from y only if it has a target=.)"
            )
        return self.schema_.target

    def _question(self, X: Any, view: Name | None) -> tuple[Encoding, Input]:
        """The view to predict, and the other views of `X`."""
        encoding = self._schema.views[self._wanted(view)]
        if encoding.name in self._input_views():
            raise NotImplementedError(
                f"{encoding.name!r} is an input of this {type(self).__name__}: it is always given, never predicted."
                " MultiViewHarmonium and LinearGaussian can predict any view."
            )
        source = read(self.schema_, X, None, [encoding.name])
        if not source.tables:
            warnings.warn(
                f"X holds only {encoding.name!r}, the view to predict, whose own values are ignored: every row gets the"
                " same answer. Pass the other views by name or, to fill this view's gaps, use impute.",
                FitWarning,
                stacklevel=3,
            )
        return encoding, source

    def _read(self, X: Any, y: Any = None, ignore: Collection[Name | None] = ()) -> Input:
        return read(self._schema, X, y, ignore)

    def _parts(self, source: Input, copies: int = 1, *, check_range: bool = True) -> Iterator[Data]:
        self._check_inputs(source.tables)
        unwarned = dict(source.tables) if check_range else {}
        several = next(limits.chunks(source.n_rows, self.schema_.size, copies)).stop < source.n_rows
        with bar(source.n_rows, "Rows", self.progress if several else False) as shown:
            for rows in limits.chunks(source.n_rows, self.schema_.size, copies):
                data = self.schema_.encode(source.tables, rows)
                for name, table in list(unwarned.items()):
                    if sentence := beyond_training(self.schema_.views[name], table, data, rows.start):
                        diagnostics.warn(sentence)
                        del unwarned[name]
                yield data
                shown.update(rows.stop - rows.start)

    def _features(self, data: Data) -> np.ndarray:
        return self._finite(np.asarray(self._transform(data), np.float64))

    def _moments(self, source: Input, views: Collection[Encoding], variance: bool) -> Iterator[tuple[Data, Data]]:
        """For each chunk of rows, the means and, if asked, the variances of these views' gaps; 0 for other entries."""
        blocks = tuple(block for view in views for block in view.blocks)
        for data in self._parts(source):
            inferred = self._infer(data, blocks, bool(variance))
            if variance and any(inferred[block][1] is None for block in blocks):
                self._unsupported("give standard deviations")
            gaps = {block: np.isnan(data[block]) for block in blocks}
            means = {block: self._finite(np.where(gaps[block], inferred[block][0], 0)) for block in blocks}
            yield means, {b: self._finite(np.where(gaps[b], inferred[b][1], 0)) for b in blocks if variance}

    def _expected(
        self, source: Input, views: Collection[Encoding], std: bool, observed: Mapping[Name, Table]
    ) -> tuple[dict, dict]:
        """View -> its expected values and, if asked, view -> their deviations. Entries of `observed` are kept."""
        self._check_result_size((1 + bool(std)) * source.n_rows * sum(view.width for view in views))
        values, spreads = ({view.name: limits.Gathered(source.n_rows) for view in views} for _ in range(2))
        stop = 0
        for means, variances in self._moments(source, views, std):
            rows = slice(stop, stop := stop + len(next(iter(means.values()))))
            for view in views:
                part, seen = results.to_values(view, view.decode(means)), np.zeros((), bool)
                if view.name in observed:
                    part, seen = results.keep_observed(view, part, observed[view.name].take(rows))
                values[view.name].add(part)
                if std:
                    spreads[view.name].add(np.where(seen, 0, view.decode_std(variances)))

        def contained(found: dict[Name, limits.Gathered], contain: Callable[..., Any]) -> dict:
            return {v.name: contain(v, found[v.name].values, source.ids, observed.get(v.name)) for v in views}

        return contained(values, results.contain_values), contained(spreads, results.contain) if std else {}

    def _sampled(self, n: int, source: Input | None, seed: int) -> dict[Name, np.ndarray]:
        """View -> `n` draws of its flat columns, or `n` for each row of the source."""
        schema = self.schema_
        batch = (n,) if source is None else (n, source.n_rows)
        self._check_result_size(np.prod(batch, dtype=float) * schema.size)
        seeds = np.random.default_rng(seed)
        if source is None:
            self._check_inputs(())
            jobs: Any = ((rows.stop - rows.start, None) for rows in limits.chunks(n, schema.size))
        else:
            jobs = ((n, data) for data in self._parts(source, copies=n))
        samples, stop = {name: limits.Gathered(batch[-1], len(batch) - 1) for name in schema.views}, 0
        for size, data in jobs:
            drawn = self._sample(size, data, as_seed(seeds))
            draws = {b: self._finite(np.asarray(drawn[b])).reshape(-1, *f.shape) for b, f in schema.blocks.items()}
            parts = {name: results.to_values(view, view.decode(draws)) for name, view in schema.views.items()}
            if source is not None:
                rows = slice(stop, stop := stop + len(next(iter(data.values()))))
                parts = {name: x.reshape(size, -1, x.shape[1]) for name, x in parts.items()}
                for name, table in source.tables.items():
                    parts[name] = results.keep_observed(schema.views[name], parts[name], table.take(rows))[0]
            for name, part in parts.items():
                samples[name].add(part)
        return {name: found.values for name, found in samples.items()}

    def _check_result_size(self, n_values: float) -> None:
        limits.check_memory(8 * n_values, "The result", "Ask for fewer rows at a time.")

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise DivergenceError(
                f"{type(self).__name__} gave values that aren't finite. Check that these rows are in the same units"
                " as the training data; if they are, fit again with a smaller model or learning rate."
            )
        return values


class KeepsDevices(BaseEstimator):
    """A clone has the same devices. A pickle has their names, so that it loads on any machine."""

    def __sklearn_clone__(self) -> Self:
        twin = super(KeepsDevices, self._bare()).__sklearn_clone__()
        twin.__dict__.update({name: value for name, value in vars(self).items() if name == "devices"})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return _named(super().__getstate__())

    def _bare(self) -> Self:
        bare = object.__new__(type(self))
        bare.__dict__ = _named(vars(self))
        return bare


def _named(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: portable(value) if name == "devices" else value for name, value in state.items()}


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

    def _arranged(self, data: Data, dependence: Dependence) -> tuple[Encoded, list[str]]:
        """The training rows in the order that `_fit` is to see them, and notes on them."""
        if (path := getattr(self, "checkpoint", None)) is not None:
            from mvh.estimators.checkpoints import began_in_row_order

            if began_in_row_order(path):
                if dependence.groups is not None or dependence.times is not None:
                    raise ValueError(f"The checkpoint {str(path)!r} is from a fit without groups or times. Delete it.")
                return Encoded(data, Grouping(Encoded(data).grouping.n_rows, serial=True, legacy=True)), []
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
        from mvh.estimators.saving import save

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
            data = Encoded(in_memory(data), Encoded(data).grouping)
        before = dict(vars(self))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, self, "__dict__", before)
            self.__dict__ = {key: value for key, value in before.items() if not key.endswith("_")}
            self.schema_, self.notes_ = schema, list(notes)
            self.seed_ = multihost.first(as_seed(self.random_state), "the seed")
            self._fit(data)
            on_failure.pop_all()
        return self
