"""Folders and .h5 files from 10x Genomics."""

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from mvh.data.io.files import read_views
from tests.data.single_cell import BARCODES, COUNTS, write_folder, write_h5

LAYOUTS = {
    "folder": lambda at: write_folder(at),
    "matrix": lambda at: write_folder(at) / "matrix.mtx.gz",
    "unpacked": lambda at: write_folder(at, packed=""),
    "from GEO": lambda at: write_folder(at, prefix="GSM1_"),
    "cells in rows": lambda at: write_folder(at, counts=COUNTS),
    "h5": lambda at: write_h5(at / "a.h5"),
}


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_for_each_feature_type(tmp_path, layout, transpose):
    views = read_views(LAYOUTS[layout](tmp_path), transpose=transpose)
    assert views.index.tolist() == BARCODES
    assert {view: list(views[view].columns) for view in views} == {
        "rna": ["TP53", "TBCE (E2)", "TBCE (E3)", "CD4"],
        "adt": ["CD4", "CD8"],
    }
    np.testing.assert_array_equal(np.hstack([views["rna"], views["adt"]]), COUNTS)
    assert sparse.issparse(views._tables["rna"].matrix)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cells_meet_a_table_by_barcode(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path)
    pd.DataFrame({"barcode": BARCODES, "total": COUNTS.sum(1)}).sort_values("barcode").to_csv(
        tmp_path / "t.csv", index=False
    )
    views = read_views({"t": tmp_path / "t.csv", "rna": path, "p": f"{path}:Antibody Capture"}, id="barcode")
    assert (views["rna"].sum(axis=1) + views["p"].sum(axis=1)).tolist() == views["t"].total.tolist()
    with pytest.warns(UserWarning, match="'rna', 'adt' were read as one view"):
        views = read_views({"t": tmp_path / "t.csv", "all": path})
    assert views["all"].sum(axis=1).tolist() == views["t"].total.tolist()


def test_older_layouts_and_peaks(tmp_path):
    for path in write_folder(tmp_path / "old", features="genes.tsv", fields=2), write_h5(tmp_path / "a.h5", version=2):
        np.testing.assert_array_equal(read_views(path)["rna"], COUNTS)
    folder = write_folder(tmp_path / "peaks", features="peaks.bed", packed="")
    (folder / "peaks.bed").write_text("".join(f"chr1\t{i}00\t{i}50\n" for i in range(1, 7)))
    assert read_views(folder)["atac"].columns[0] == "chr1:100-150"


def test_pairing_by_position_still_works(tmp_path):
    matrix = write_folder(tmp_path) / "matrix.mtx.gz"
    pd.DataFrame({"x": np.arange(len(BARCODES)) + 0.5}).to_csv(tmp_path / "t.csv", index=False)
    assert read_views({"rna": matrix, "t": tmp_path / "t.csv"})["t"].x[BARCODES[3]] == 3.5
    assert isinstance(read_views(tmp_path, id=False).index, pd.RangeIndex)


def test_mistakes_are_named(tmp_path):
    folder = write_folder(tmp_path / "a", packed="")
    with pytest.raises(ValueError, match="no feature type 'atac', only 'rna', 'adt'"):
        read_views({"a": f"{folder}:atac"})
    with pytest.raises(ValueError, match="no column 'cell'"):
        read_views(folder, id="cell")
    (folder / "barcodes.tsv").write_text("\n".join(BARCODES[1:]))
    with pytest.raises(ValueError, match="6 by 24, but 6 features and 23 barcodes"):
        read_views(folder)
    (folder / "barcodes.tsv").unlink()
    with pytest.raises(ValueError, match=r"no barcodes\.tsv"):
        read_views(folder)
    with pytest.raises(ValueError, match="several matrices"):
        read_views(write_folder(folder, prefix="GSM2_"))
    h5py.File(tmp_path / "other.h5", "w").close()
    with pytest.raises(ValueError, match="no 10x feature-barcode matrix"):
        read_views(tmp_path / "other.h5")
