"""Files that hold several views, and columns that are read as they were in training."""

import io
import json
from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy

from mvh import load, zoo
from tests.data.single_cell import BARCODES, write_folder, write_h5


def table(run):
    return pd.read_csv(io.StringIO(run.out), index_col=0, keep_default_na=False)


@pytest.mark.parametrize("source", ["run", "run/matrix.mtx.gz", "run.h5"])
def test_10x_data_gives_its_feature_types(mvh, source):
    write_folder(Path("run"))
    write_h5("run.h5")
    assert "rna (4 columns), adt (2 columns)" in mvh(f"fit {source} --model ridge-baseline").err
    predicted = table(mvh(f"predict model.mvh rna={source}"))
    assert predicted.index.tolist() == BARCODES
    assert list(predicted.columns) == ["CD4", "CD8"]
    pd.testing.assert_frame_equal(table(mvh(f"predict model.mvh {source} --view adt")), predicted)
    if source != "run.h5":
        assert "one of the inputs" in mvh(f"predict model.mvh rna={source} -o run/barcodes.tsv.gz", status=2).err


def test_a_model_of_a_bare_matrix_still_reads_it_beside_its_barcodes(mvh):
    folder = write_folder(Path("run"))
    Path("bare.mtx.gz").write_bytes((folder / "matrix.mtx.gz").read_bytes())
    pd.DataFrame({"y": np.arange(len(BARCODES)) + 0.5}).to_csv("y.csv", index=False)
    mvh("fit rna=bare.mtx.gz y.csv --transpose-view rna --model ridge-baseline")
    bare = pd.read_csv(io.StringIO(mvh("predict model.mvh rna=bare.mtx.gz --transpose").out))
    np.testing.assert_allclose(table(mvh("predict model.mvh rna=run/matrix.mtx.gz --transpose")).y, bare.y)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_mudata_file_gives_its_modalities(mvh, tables):
    mudata.MuData({view: anndata.AnnData(tables[view]) for view in "ab"}).write("cells.h5mu")
    mvh("fit cells.h5mu kind.csv --model ridge-baseline")
    assert list(load("model.mvh").families_) == ["a", "b", "kind"]
    assert list(table(mvh("predict model.mvh cells.h5mu")).columns) == ["kind"]
    mvh("fit a=cells.h5mu kind.csv --model ridge-baseline")
    assert "left out 'b'" in mvh("predict model.mvh cells.h5mu").err


@pytest.mark.parametrize(("flag", "filled"), [("--text region", {"NA"}), ("", {"EU", "APAC"})])
def test_na_means_what_it_meant_in_training(mvh, tables, flag, filled):
    regions = pd.DataFrame({"region": ["NA", "EU", "APAC"] * 20}, tables["a"].index)
    regions.to_csv("r.csv")
    mvh(f"fit a.csv r.csv --model mean-baseline {flag}")
    mvh("impute model.mvh a.csv r.csv")
    assert set(pd.read_csv("filled/r.csv", keep_default_na=False).region[::3]) <= filled


@pytest.mark.parametrize("packages", [[], ["a"], "a", None, 3, {"a": []}])
def test_a_model_file_with_a_malformed_list_of_packages(mvh, tables, packages):
    zoo.MeanBaseline().fit({"a": tables["a"], "b": tables["b"]}).save("m.mvh")
    with safetensors.safe_open("m.mvh", "numpy") as file:
        document = json.loads(file.metadata()["mvh"]) | {"packages": packages}
    safetensors.numpy.save_file(safetensors.numpy.load_file("m.mvh"), "bad.mvh", {"mvh": json.dumps(document)})
    assert "truncated or damaged" in mvh("predict bad.mvh a.csv", status=2).err
