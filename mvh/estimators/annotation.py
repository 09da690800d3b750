"""`annotate`: put a model's factors, loadings and imputed values into AnnData and MuData objects."""

import contextlib
import warnings
from typing import Any

import numpy as np
import pandas as pd

from mvh.data.annotated import Results, add_entries, outline_of, place
from mvh.data.containers import Name
from mvh.data.messages import listing
from mvh.data.views import Views
from mvh.estimators.base import Estimator


def annotate(
    model: Estimator,
    data: Any,
    X: Any = None,
    *,
    factors: bool = True,
    impute: bool = False,
    std: bool = False,
    key: str = "mvh",
    overwrite: bool = False,
) -> None:
    """Add a model's results to an AnnData or MuData object, in place. Cells and features are matched by name.

    The factors go to `obsm["X_mvh"]`, and their names to `uns["mvh_factors"]`. A view's loadings go to
    `varm["mvh_loadings"]` of its modality, and its imputed values to `layers["mvh_imputed"]`. If a modality lacks some
    cells, or a view has no modality, `obsm["mvh_imputed_VIEW"]` has the view for every cell. A cell or a feature that
    has no result gets NaN.

    Args:
        model: A fitted model.
        data: The AnnData or MuData object.
        X: The views to compute from, in any form that `fit` takes. By default they are the modalities of `data` that
            the model knows, or the matrix of an AnnData object.
        factors: Whether to add the factors and their loadings.
        impute: Whether to add every view with its missing values filled.
        std: Whether to add the standard deviations of the imputed values too, as "mvh_std".
        key: What stands for "mvh" in those names.
        overwrite: Whether to replace entries of those names. Otherwise one that exists is an error.
    """
    outline = outline_of(data)
    if not (factors or impute or std):
        raise ValueError("There is nothing to add. Pass factors=True or impute=True.")
    views = Views(_views_in(data, model) if X is None else X)
    results = compute_results(model, views, factors=factors, impute=impute or std, std=std)
    add_entries(data, place(results, outline, key), overwrite=overwrite)


def compute_results(model: Estimator, views: Views, *, factors: bool, impute: bool, std: bool) -> Results:
    """Compute the factors with their loadings, the imputed views, or both, as tables with the ids of the rows."""
    schema = model._schema
    columns = {str(name): view.columns for name, view in schema.views.items()}
    results = Results(views.index, columns, {str(name): view.width for name, view in schema.views.items()})
    if factors:
        results.factors = pd.DataFrame(np.asarray(model.transform(views)), columns=model.get_feature_names_out())
        for name in (name for name in schema.views if name not in model.inputs_):
            if (table := _loadings(model, views, name)) is not None:
                results.loadings[str(name)] = table
    if impute:
        filled = model.impute(views, return_std=std)
        for kind, by_view in zip(("imputed", "std"), filled if std else [filled], strict=False):
            results.filled[kind] = {str(name): _flat(values) for name, values in by_view.items()}
    return results


def _views_in(data: Any, model: Estimator) -> dict[Name, Any]:
    """The model's views that an AnnData or MuData object holds."""
    schema = model._schema
    if hasattr(data, "mod"):
        known = {name: modality for name, modality in data.mod.items() if name in map(str, schema.views)}
        if not known:
            raise ValueError(
                f"None of the modalities ({listing(data.mod)}) is a view of the model ({listing(schema.views)}). Pass"
                " the views as X."
            )
        return known
    predictors = [name for name in schema.views if name != schema.target]
    if len(predictors) > 1:
        raise ValueError(
            f"The model has the views {listing(predictors)}. Say which this AnnData object holds, as in"
            f" annotate(model, data, {{{predictors[0]!r}: data}})."
        )
    return {predictors[0]: data}


def _loadings(model: Estimator, views: Views, view: Name) -> pd.DataFrame | None:
    """A view's loadings in training. A model that has no record of them gets those of these rows, if they have it."""
    with contextlib.suppress(ValueError):
        return model.loadings(view)
    if str(view) in map(str, views):
        return model.loadings(view, X=views)
    warnings.warn(f"The model has no record of the loadings of {view!r}, so they are left out.", stacklevel=4)
    return None


def _flat(values: Any) -> pd.DataFrame:
    return pd.DataFrame(values.reshape(len(values), -1) if isinstance(values, np.ndarray) else values)
