"""Results written into AnnData and MuData objects."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mvh
from tests.evaluation.helpers import Joint, tables

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
VIEWS = tables(30)


def test_modalities_with_different_cells_in_other_orders():
    model = Joint(2).fit({name: VIEWS[name] for name in ("a", "b", "kind")})
    given = {"a": VIEWS["a"].iloc[:25, ::-1], "b": VIEWS["b"][:4:-1].mask(np.eye(25, 3, dtype=bool))}
    data = mudata.MuData({name: anndata.AnnData(x) for name, x in (given | {"other": VIEWS["tags"]}).items()})
    mvh.annotate(model, data, std=True)
    filled, std = model.impute(given, return_std=True)
    assert_allclose(data.obsm["X_mvh"], model.transform(given).loc[data.obs_names])
    assert list(data.uns["mvh_factors"]) == ["shared_0", "shared_1"]
    for name, x in given.items():
        assert_array_equal(data[name].X, x)
        assert_allclose(data[name].layers["mvh_imputed"], filled[name].loc[x.index, x.columns])
        assert_allclose(data[name].layers["mvh_std"], std[name].loc[x.index, x.columns])
        assert_allclose(data[name].varm["mvh_loadings"], model.loadings(name).loc[x.columns])
        assert_allclose(data.obsm[f"mvh_imputed_{name}"], filled[name].loc[data.obs_names])
    assert data.obsm["mvh_imputed_kind"]["kind"].tolist() == filled["kind"][data.obs_names].tolist()
    assert not list(data["other"].varm)


def test_an_anndata_with_more_cells_and_features_than_the_views():
    given = {"a": VIEWS["a"].iloc[2:, 1:], "b": VIEWS["b"][2:]}
    model, data = Joint(2).fit(given), anndata.AnnData(VIEWS["a"])
    with pytest.raises(ValueError, match="Say which"):
        mvh.annotate(model, data)
    with pytest.warns(UserWarning, match="lack 2 cells"):
        mvh.annotate(model, data, given, impute=True)
    assert_allclose(data.layers["mvh_imputed"], given["a"].reindex_like(VIEWS["a"]))
    assert np.isnan(data.obsm["X_mvh"][:2]).all() and np.isnan(data.varm["mvh_loadings"][0]).all()
    assert list(data.uns["mvh_loadings_b"].index) == list(data.uns["mvh_imputed_b_columns"]) == list("uvw")


def test_nothing_is_replaced_without_leave():
    data = anndata.AnnData(VIEWS["a"], layers={"mvh_imputed": np.ones((30, 4))})
    model = Joint(2).fit(data)
    with pytest.raises(ValueError, match="already 'layers/mvh_imputed'"):
        mvh.annotate(model, data, impute=True)
    assert not data.obsm and not data.uns
    mvh.annotate(model, data, impute=True, key="other")
    assert (data.layers["mvh_imputed"] == 1).all() and "X_other" in data.obsm
    mvh.annotate(model, data, impute=True, overwrite=True)
    assert_allclose(data.layers["mvh_imputed"], data.X)
    with pytest.raises(ValueError, match="None of the views' ids"):
        mvh.annotate(model, data, VIEWS["a"].rename(str.upper).pipe(lambda x: {"view0": x}), key="new")
    with pytest.raises(ValueError, match="AnnData or MuData"):
        mvh.annotate(model, pd.DataFrame())
