"""Workbooks, Parquet, NumPy and AnnData files."""

import gzip
import sys

import anndata
import mudata
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse

from mvh.data import capacity
from mvh.data.io.files import read_views

ROWS = [["id", "x", "ok"], ["007", 1.234, True], ["b", 2.5, False]]
FRAME = pd.DataFrame({"x": [1.234, 2.5], "ok": [1.0, 0.0]}, index=pd.Index(["007", "b"], name="id"))


def read(path, view="a", **options):
    return read_views({view: path}, **options)[view]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_the_sheet_with_the_table_is_found(tmp_path):
    workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=[[], *([None, *row] for row in ROWS)])
    pd.testing.assert_frame_equal(read(tmp_path / "a.xlsx"), FRAME)


def test_several_tables_need_a_choice(tmp_path):
    path = tmp_path / "a.xlsx"
    workbook(path, old=[["id", "y"], ["p", 1], ["q", 2]], rna=ROWS)
    with pytest.raises(ValueError, match=r"which sheet\? It has 'old', 'rna'"):
        read(path)
    with pytest.raises(ValueError, match="Did you mean 'rna'"):
        read(f"{path}:rnaa")
    pd.testing.assert_frame_equal(read(f"{path}:rna"), FRAME)
    pd.testing.assert_frame_equal(read(path, "rna"), FRAME)


def test_ids_keep_the_zeros_that_their_format_shows(tmp_path):
    book = workbook(tmp_path / "a.xlsx", data=[["id", "x"], [7, 1.5], [12, 2.5]])
    book["data"]["A2"].number_format = book["data"]["A3"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").index.tolist() == ["007", "012"]


def test_stored_numbers_ignore_the_decimal_mark_of_text(tmp_path):
    workbook(tmp_path / "a.xlsx", data=[["id", "x", "y"], ["a", 1.234, "1.234"], ["b", "2,5", "7"]])
    assert read(tmp_path / "a.xlsx").to_numpy().tolist() == [[1.234, 1234], [2.5, 7]]


def test_text_in_a_workbook_that_could_be_thousands(tmp_path):
    workbook(tmp_path / "a.xlsx", data=[["id", "x"], ["a", "1.658"], ["b", 846]])
    with pytest.raises(ValueError, match=r"could be 1\.658 or 1658"):
        read(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", decimal=",").x.tolist() == [1658, 846]


@pytest.mark.parametrize(("cell", "message"), [("#DIV/0!", "row 4, column 'x'"), ("=1+1", "B4 has a formula")])
def test_broken_cells_are_not_missing_values(tmp_path, cell, message):
    workbook(tmp_path / "a.xlsx", data=[*ROWS, ["c", cell, True]])
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.xlsx")


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    for frame in (FRAME, FRAME.reset_index(), FRAME.astype({"ok": "boolean", "x": "Float64"})):
        frame.to_parquet(path)
        pd.testing.assert_frame_equal(read(path), FRAME)
    FRAME.T.to_parquet(path)
    pd.testing.assert_frame_equal(read(path, transpose=True), FRAME)
    pd.DataFrame({"id": [2**60 + 1, 5], "site": pd.Categorical(["3", "3"])}).to_parquet(path)
    assert read(path).site.to_dict() == {str(2**60 + 1): "3", "5": "3"}


def test_numpy(tmp_path):
    values = np.arange(12.0).reshape(2, 3, 2)
    np.save(tmp_path / "a.npy", values)
    np.savez(tmp_path / "b.npz", a=values[0], other=values[1])
    np.testing.assert_array_equal(read(tmp_path / "a.npy"), values.reshape(2, 6))
    np.testing.assert_array_equal(read(tmp_path / "b.npz"), values[0])
    np.testing.assert_array_equal(read(f"{tmp_path}/b.npz:other", transpose=True), values[1].T)
    FRAME.to_csv(tmp_path / "c.csv")
    assert read_views({"a": tmp_path / "a.npy", "c": tmp_path / "c.csv"})["a"].index.tolist() == ["007", "b"]


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    np.savez(tmp_path / "a.npz", np.array([{}, {}]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match=r"(?i)object"):
            read(tmp_path / name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_anndata_and_mudata(tmp_path):
    data = anndata.AnnData(scipy.sparse.csr_matrix(FRAME.to_numpy()), layers={"twice": 2 * FRAME.to_numpy()})
    data.obs_names, data.var_names = FRAME.index, FRAME.columns
    data.write_h5ad(tmp_path / "a.h5ad")
    pd.testing.assert_frame_equal(read(tmp_path / "a.h5ad"), FRAME)
    pd.testing.assert_frame_equal(read(f"{tmp_path}/a.h5ad:twice"), 2 * FRAME)
    other = anndata.AnnData(FRAME.add_prefix("p") + 1)
    mudata.MuData({"rna": data, "adt": other}).write(tmp_path / "a.h5mu")
    pd.testing.assert_frame_equal(read(tmp_path / "a.h5mu", "rna"), FRAME)
    with pytest.raises(ValueError, match="which modality"):
        read(tmp_path / "a.h5mu")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy", "npz", "mtx", "h5ad", "xls"])
def test_a_damaged_file_is_a_value_error(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_text("not what its name says")
    with pytest.raises(ValueError, match=rf"a\.{suffix}: "):
        read(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("suffix", "module", "extra"),
    [("xlsx", "openpyxl", "excel"), ("parquet", "pyarrow.parquet", "parquet"), ("h5ad", "anndata.io", "anndata")],
)
def test_heavy_readers_name_their_extra(tmp_path, monkeypatch, suffix, module, extra):
    workbook(tmp_path / f"a.{suffix}", data=ROWS)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"mvh\[{extra}\]"):
        read(tmp_path / f"a.{suffix}")


def test_limit_on_cells(tmp_path, monkeypatch):
    pd.DataFrame(np.zeros((20, 20))).rename(columns=str).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(capacity, "MAX_CELLS", 100)
    with pytest.raises(ValueError, match="20 rows by 20 columns is over the limit of 100"):
        read(tmp_path / "a.parquet")


def test_mapped_and_sparse_files_have_no_limit_on_cells_until_a_frame_is_asked_for(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.eye(20))
    scipy.sparse.save_npz(tmp_path / "b.npz", scipy.sparse.eye_array(20))
    monkeypatch.setattr(capacity, "MAX_CELLS", 100)
    views = read_views({"a": tmp_path / "a.npy", "b": tmp_path / "b.npz"})
    assert views[:2]["b"].equals(views[:2]["a"])
    with pytest.raises(ValueError, match="'b' can't be made a DataFrame: 20 rows by 20 columns"):
        views["b"]


@pytest.mark.parametrize("name", ["csr.npz", "csc.npz", "coo.npz", "a.mtx", "a.mtx.gz"])
def test_sparse_matrices(tmp_path, name):
    values, path = np.array([[0, 2, 0], [1, 0, np.nan]]), tmp_path / name
    if name.endswith(".npz"):
        scipy.sparse.save_npz(path, scipy.sparse.coo_array(values).asformat(name[:3]))
    else:
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            file.write(b"%%MatrixMarket matrix coordinate real general\n2 3 3\n1 2 2\n2 1 1\n2 3 nan\n")
    FRAME.to_csv(tmp_path / "c.csv")
    frame = read_views({"a": path, "c": tmp_path / "c.csv"})["a"]
    pd.testing.assert_frame_equal(frame, pd.DataFrame(values, FRAME.index, ["0", "1", "2"]))
    assert "paired by position" in frame.attrs["notes"][0]
    np.testing.assert_array_equal(read(path, transpose=True), values.T)
    assert read(path, text="1")["1"].dtype == "category"


def test_a_sparse_file_that_is_inconsistent_or_too_large(tmp_path):
    np.savez(tmp_path / "a.npz", format=b"csr", shape=[1, 2], data=[1.0], indices=[7], indptr=[0, 1])
    with pytest.raises(ValueError, match=r"a\.npz: .*must be < 2"):
        read(tmp_path / "a.npz")
    (tmp_path / "a.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n2 {10**13} 1\n1 1 1\n")
    with pytest.raises(ValueError, match="too large"):
        read(tmp_path / "a.mtx")
