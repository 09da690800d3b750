"""Cross-validation, the report's metadata, and results written to .h5ad and .h5mu files."""

from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mvh import load

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CCA = "--model cca --set n_components=2"


def test_compare_by_cross_validation_calls_a_tie_a_tie(mvh, tables):
    Path("twin.py").write_text("from mvh import zoo\nclass Twin(zoo.RidgeBaseline): pass")
    out = mvh("compare a.csv b.csv --target b --cv 3 --models ridge-baseline,twin.py:Twin,mean-baseline -o s.csv").out
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("  ")] == ["tie", "tie", "worse"]
    assert "a -> b (60 rows)" in out and "is tied with the best other model" in out
    assert set(pd.read_csv("s.csv")["fold"]) == {0, 1, 2}
    assert "2 or more" in mvh("compare a.csv b.csv --cv 1", status=2).err


def test_metadata_is_matched_by_id_and_never_transposed(mvh, tables):
    tables["kind"].assign(tube=tables["kind"].index)[:2:-1].to_csv("about.csv", index=False)
    tables["a"].T.to_csv("a.csv")
    tables["b"].T.to_csv("b.csv")
    fit = f"compare a.csv b.csv --transpose {CCA} --cv 2 --metadata about.csv --id metadata=tube"
    assert "Add --report" in mvh(fit, status=2).err
    assert "Did you mean 'kind'" in mvh(f"{fit} --report r.html --color knd", status=2).err
    assert "about.csv lacks 3 ids" in mvh(f"{fit} --report r.html --color kind").err
    assert "It goes with kind" in Path("r.html").read_text("utf-8")


def test_results_join_a_copy_of_an_h5mu_file(mvh, tables):
    given = {"a": tables["a"][:50], "b": tables["b"][:9:-1]}
    data = mudata.MuData({name: anndata.AnnData(x, uns={"note": name}) for name, x in given.items()})
    data.write("in.h5mu")
    before = Path("in.h5mu").read_bytes()
    mvh(f"fit in.h5mu {CCA}")
    assert "one of the inputs" in mvh("transform model.mvh in.h5mu -o in.h5mu", status=2).err
    mvh("transform model.mvh in.h5mu -o out.h5mu")
    mvh("impute model.mvh in.h5mu -o out.h5mu")
    assert "--overwrite" in mvh("impute model.mvh in.h5mu -o out.h5mu", status=2).err
    mvh("transform model.mvh in.h5mu -o out.h5mu --overwrite")
    model, out = load("model.mvh"), mudata.read_h5mu("out.h5mu")
    assert Path("in.h5mu").read_bytes() == before and out["b"].uns["note"] == "b"
    assert_allclose(out.obsm["X_mvh"], model.transform(given).loc[out.obs_names])
    assert_allclose(out["b"].layers["mvh_imputed"], given["b"])
    assert_allclose(out.obsm["mvh_imputed_b"], model.impute(given)["b"].loc[out.obs_names])


def test_files_are_made_from_tables_and_ids_may_be_a_column_of_obs(mvh, tables):
    a = tables["a"][::-1]
    obs = pd.DataFrame({"id": a.index}, [f"cell{i}" for i in range(60)])
    anndata.AnnData(a.to_numpy(), obs, pd.DataFrame(index=a.columns)).write("a.h5ad")
    tables["b"][5:].to_csv("b.csv")
    mvh(f"fit a.csv b.csv kind.csv {CCA}")
    given = {"a": a, "b": tables["b"][5:]}
    factors = load("model.mvh").transform(given)
    mvh("transform model.mvh b.csv a.h5ad --id id -o by_column.h5ad")
    assert_allclose(anndata.read_h5ad("by_column.h5ad").obsm["X_mvh"], factors.loc[a.index])

    anndata.AnnData(a, uns={"note": "mine"}).write("a.h5ad")
    mvh("transform model.mvh a.h5ad b.csv -o new.h5mu")
    mvh("impute model.mvh a.csv b.csv --std -o new.h5ad")
    several, one = mudata.read_h5mu("new.h5mu"), anndata.read_h5ad("new.h5ad")
    assert_allclose(several.obsm["X_mvh"], factors.loc[several.obs_names])
    assert several["a"].uns["note"] == "mine" and several["b"].shape == (55, 2)
    assert_allclose(one.X, tables["a"])
    assert np.flatnonzero(one.obsm["mvh_std_b"][:, 0]).tolist() == list(range(5))
    assert set(one.obsm["mvh_imputed_kind"]["kind"]) == {"high", "low"}
