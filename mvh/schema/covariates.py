"""The `covariates` argument: which views it names, and the schema of the others."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mvh.data.containers import Name
from mvh.data.messages import listing, plain
from mvh.schema.named_columns import view_of
from mvh.schema.schema import Schema


def covariate_names(covariates: Any) -> list[Name]:
    """The names in a model's `covariates` argument, which is None, one name, or several."""
    if covariates is None:
        return []
    is_list = isinstance(covariates, Iterable) and not isinstance(covariates, str | Mapping)
    names: list[Any] = [plain(name) for name in (covariates if is_list else [covariates])]
    is_data = np.ndim(covariates) > 1 or hasattr(covariates, "iloc")
    if is_data or not all(isinstance(name, str | int) for name in names):
        raise ValueError(
            "covariates takes the names of views or columns, such as ['batch', 'age'], and not their values. Pass those"
            " in X, beside the other views."
        )
    return names


def with_covariates(schema: Schema, covariates: Any) -> Schema:
    """Record in a schema which of its views the `covariates` argument names."""
    named = {view_of(name, schema.views, " in covariates") for name in covariate_names(covariates)}
    if schema.target in named:
        raise ValueError(
            f"The target {schema.target!r} is among the covariates, which are never predicted. Take it out of one."
        )
    if len(named) == len(schema.views):
        raise ValueError(f"Every view is a covariate ({listing(schema.views)}), so there is nothing left to model.")
    if named == set(schema.covariates):
        return schema
    return dataclasses.replace(schema, covariates=tuple(name for name in schema.views if name in named))


def without_covariates(schema: Schema) -> Schema:
    """The schema of the views that are not covariates."""
    if not schema.covariates:
        return schema
    views = {name: view for name, view in schema.views.items() if name not in schema.covariates}
    dropped = {block for name in schema.covariates for block in schema.groups[name]}
    means = {block: mean for block, mean in schema.means.items() if block not in dropped}
    stems = {name: schema.stems[name] for name in views}
    return dataclasses.replace(schema, views=views, stems=stems, means=means, covariates=())
