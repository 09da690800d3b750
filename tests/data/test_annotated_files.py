"""The parts of AnnData and MuData files, and backed AnnData."""

import pickle

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mvh import zoo
from mvh.data.containers import BackedMatrix
from mvh.data.io.files import read_views
from mvh.data.views import Views

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = pd.DataFrame(np.arange(12.0).reshape(4, 3), list("pqrs"), list("abc"))
PROTEINS = pd.DataFrame({"CD4": [1.0, 2, 3, 4]}, X.index)
PARTS = {
    "X": X[["a", "b"]],
    "counts": 2 * X[["a", "b"]],
    "layers/counts": 2 * X[["a", "b"]],
    "raw": X,
    "X_pca": pd.DataFrame(X.to_numpy() + 0.5, X.index, ["0", "1", "2"]),
    "obsm/proteins": PROTEINS,
}


@pytest.fixture
def folder(tmp_path):
    data = anndata.AnnData(X[["a", "b"]], pd.DataFrame({"tube": list("wxyz")}, X.index))
    data.layers["counts"] = sparse.csr_matrix(2 * data.X)
    data.obsm = {"X_pca": X.to_numpy() + 0.5, "proteins": PROTEINS}
    data.raw = anndata.AnnData(X)
    data.write_h5ad(tmp_path / "a.h5ad")
    mudata.MuData({"rna": data, "adt": anndata.AnnData(PROTEINS[:0:-1])}).write(tmp_path / "a.h5mu")
    return tmp_path


@pytest.mark.parametrize("start", ["a.h5ad:", "a.h5mu:rna/"])
def test_any_matrix_can_be_named(folder, start):
    for part, expected in PARTS.items():
        pd.testing.assert_frame_equal(read_views({"a": f"{folder}/{start}{part}"})["a"], expected)
    with pytest.raises(ValueError, match="Did you mean 'counts'"):
        read_views({"a": f"{folder}/{start}count"})


def test_the_layer_named_like_the_view_is_read(folder):
    views = read_views({"counts": folder / "a.h5ad", "other": folder / "a.h5ad", "raw": folder / "a.h5ad"})
    pd.testing.assert_frame_equal(views["counts"], PARTS["counts"])
    pd.testing.assert_frame_equal(views["other"], PARTS["X"])
    pd.testing.assert_frame_equal(views["raw"], PARTS["X"])


def test_id_names_a_column_of_obs(folder):
    assert read_views({"a": folder / "a.h5ad"}, id="Tube").index.tolist() == list("wxyz")
    with pytest.raises(ValueError, match=r"obs has no column 'tubes'.*Did you mean 'tube'"):
        read_views({"a": folder / "a.h5ad"}, id="tubes")
    PROTEINS.rename_axis("cell").to_csv(folder / "b.csv")
    with pytest.warns(UserWarning, match="obs has no column 'cell'.*own ids are used"):
        assert read_views({"a": folder / "a.h5ad", "b": folder / "b.csv"}, id="cell").index.tolist() == list("pqrs")


def test_a_whole_mudata_file_is_its_modalities(folder):
    views = read_views(folder / "a.h5mu")
    assert list(views) == ["rna", "adt"]
    np.testing.assert_array_equal(views["adt"].CD4, [np.nan, 2, 3, 4])
    with pytest.raises(ValueError, match="Give a dict"):
        read_views(folder / "a.h5ad")


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed_data_is_read_as_it_is_needed(tmp_path, layout):
    values = np.random.default_rng(0).poisson(1, (50, 4)).astype(np.float32)
    data = anndata.AnnData(layout(values), pd.DataFrame(index=[f"c{i}" for i in range(50)]))
    data.write_h5ad(tmp_path / "a.h5ad")
    backed = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    other = pd.DataFrame({"y": values.sum(axis=1) + 0.5}, data.obs_names)[::-1]
    views = Views({"b": other, "a": backed})
    assert isinstance(views._tables["a"].matrix, BackedMatrix) == (layout is not sparse.csc_matrix)
    for rows in (slice(None), slice(40, 3, -3), [7, 2, 7], []):
        np.testing.assert_array_equal(views[rows]["a"], values[::-1][rows])
    found, expected = (zoo.RidgeBaseline().fit(x).predict(x, "b") for x in (views, {"b": other, "a": data}))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    backed.file.close()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(views))["a"], values[::-1])
    backed.file.close()
