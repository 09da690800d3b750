"""What the public calls share: reading their input in chunks of rows, and filling their results chunk by chunk."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from mvh.data.containers import Name, Table
from mvh.data.messages import listing
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators import diagnostics, limits, results
from mvh.estimators.arguments import Input, as_seed, read
from mvh.estimators.encoding import Data, Encoding
from mvh.estimators.hooks import Hooks
from mvh.estimators.outliers import beyond_training
from mvh.estimators.progress import bar
from mvh.estimators.schema import Schema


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
