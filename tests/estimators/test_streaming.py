"""Mapped, sparse and large data: the same models and results as from small arrays, in memory that doesn't grow."""

import tracemalloc

import anndata
import chex
import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mvh
from mvh import _arrays, _encoded, _streams, zoo
from mvh._streams import Stream
from mvh.cli import main
from mvh.data.containers import Table
from mvh.estimators.base import Estimator
from mvh.estimators.saving import named_arrays
from mvh.schema import limits
from mvh.schema.row_order import Dependence
from tests.estimators.helpers import Normal, make_frames, make_mixed


class Keeper(Estimator):
    """Keeps the streams in the caller's order, and answers every call with zeros."""

    _streams = True

    def _arranged(self, data, dependence):
        return data, []

    def _fit(self, data):
        self.data_ = data

    def _transform(self, data):
        return np.zeros((len(data["bits"]), 3))

    def _infer(self, data, blocks, variance):
        return {block: (np.zeros_like(data[block]),) * 2 for block in blocks}

    def _log_likelihood(self, data):
        return np.zeros(len(data["bits"]))


def make_views(n):
    """Mostly zeros, driven by one factor: reals (some missing, a constant and an empty column), bits and counts."""
    rng = np.random.default_rng(0)
    on = rng.random((n, 1)) < 0.4
    reals = (on * rng.normal(3, 1, (n, 12))).astype(np.float32)
    reals[rng.random(reals.shape) < 0.05] = np.nan
    reals[:, 3], reals[:, 7] = 0, np.nan
    bits = rng.random((n, 20)) < np.where(on, 0.7, 0.05)
    return {"reals": reals, "bits": bits, "counts": rng.poisson(0.1 + 2 * on, (n, 4)).astype(np.uint8)}


def mapped(x, path):
    np.save(path, x)
    return np.load(path, mmap_mode="r")


CONTAINERS = {
    "array": lambda x, _: x,
    "float64 by columns": lambda x, _: np.asfortranarray(x, float),
    "frame": lambda x, _: pd.DataFrame(x),
    "frame of several arrays": lambda x, _: pd.concat(map(pd.Series, x.T), axis=1),
    "sparse frame": lambda x, _: pd.DataFrame(x).astype(pd.SparseDtype(x.dtype, x.dtype.type(0))),
    "memmap": mapped,
    "big-endian memmap": lambda x, path: mapped(x.astype(">f4"), path),
    "csr": lambda x, _: sparse.csr_matrix(x),
    "csc": lambda x, _: sparse.csc_array(x),
    "coo": lambda x, _: sparse.coo_array(x),
    "lil": lambda x, _: sparse.lil_array(x),
}
X, FAMILIES = make_views(300), {"counts": "poisson"}


def held_as(kind, views, folder):
    return {name: CONTAINERS[kind](x, folder / f"{name}{len(x)}.npy") for name, x in views.items()}


@pytest.fixture
def small_limits(monkeypatch):
    """So that a few hundred rows are large data, of many chunks."""
    monkeypatch.setattr(limits, "KEPT_CELLS", 0)
    monkeypatch.setattr(limits, "CHUNK_ROWS", 16)
    monkeypatch.setattr(_arrays, "_CHUNK_CELLS", 200)


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize(
    "rows", [slice(None), slice(250, 10, -2), np.arange(300) % 3 > 0], ids=["all", "slice", "mask"]
)
def test_every_container_streams_the_same_blocks(kind, rows, tmp_path, small_limits):
    data = Keeper(families=FAMILIES).fit(mvh.Views(held_as(kind, X, tmp_path))[rows]).data_
    expected = {name: x[rows].astype(float) for name, x in X.items()}
    reals = np.delete(expected["reals"], [3, 7], axis=1)
    expected["reals"] = (reals - np.nanmean(reals, axis=0)) / np.nanstd(reals, axis=0)
    batch = np.array([70, 3, 3, 0, 119])
    for name, x in expected.items():
        assert isinstance(data[name], Stream) and data[name].shape == x.shape
        assert_allclose(data[name][batch], x[batch].astype(np.float32), atol=1e-7, strict=True)
        found = data[name].summary
        assert_allclose([found.mean, found.std], [np.nanmean(x, axis=0), np.nanstd(x, axis=0)], atol=1e-12)
        assert found.has_missing == (name == "reals")


def test_labels_and_absent_rows_stream_as_they_are_encoded(small_limits):
    a = make_frames()["a"]
    annotated = anndata.AnnData(sparse.csr_array(a.to_numpy()), a[[]], a.T[[]])[44::-1].copy()
    views = {"a": annotated, "m": make_mixed()[5:].assign(kind=lambda m: m["stage"].astype("category"))}
    views["m"] = views["m"].join(pd.DataFrame(np.random.default_rng(0).normal(size=(60, 30)), a.index))
    model = Keeper().fit(views)
    for block, x in model._encode(views).items():
        assert_array_equal(model.data_[block][np.arange(60)[::-1]], x[::-1])
        assert_allclose(model.schema_.means[block], np.nanmean(x, axis=0), atol=1e-6)
        assert model.data_[block].summary.has_missing
    stage = make_mixed()["stage"][5:].reindex(mvh.Views(views).index)
    assert_array_equal(model.data_["m_categorical3"][:][:, 0] == 1, pd.get_dummies(stage))


@pytest.mark.parametrize("kind", ["memmap", "csr", "frame of several arrays"])
@pytest.mark.parametrize(
    ("value", "families", "message"),
    [
        (np.inf, None, "is infinite"),
        (-1, "poisson", "holds -1"),
        (0.5, "bernoulli", "holds 0.5"),
        (1e30, "poisson", r"holds 1e\+30, too large"),
    ],
)
def test_a_bad_cell_is_named_before_training_and_after(kind, value, families, message, tmp_path, small_limits):
    x = X["bits"].astype(float)
    fitted = zoo.MeanBaseline(families=families).fit({"a": x})
    x[271, 5] = value
    for call in (Keeper(families=families).fit, fitted.impute):
        with pytest.raises(ValueError, match=f"View 'a', row 271, column 5 {message}"):
            call(mvh.Views(held_as(kind, {"a": x}, tmp_path))[100:])


def test_results_do_not_depend_on_the_chunks(monkeypatch):
    views = {"a": make_frames()["a"], "m": make_mixed()[:40]}
    model = Normal().fit(views)

    def results():
        filled, std = model.impute(views, return_std=True)
        proba, likelihood = model.predict_proba(views, "m"), model.score_samples(views).to_frame()
        return [*filled.values(), *std.values(), proba, likelihood, model.predict(views, "m"), model.transform(views)]

    expected = results()
    monkeypatch.setattr(limits, "CHUNK_ROWS", 8)
    for found, wanted in zip(results(), expected, strict=True):
        pd.testing.assert_frame_equal(found, wanted)
    draws = model.sample(2, given=views, random_state=0)
    assert (draws["a"] == views["a"].to_numpy()).all() and (draws["m"][:, :40] == views["m"].to_numpy()).all()


def test_fit_passes_over_numbers_once(tmp_path, monkeypatch):
    passed, read, of_dense, cells = [], [], _streams._summarise_dense, Table._cells
    monkeypatch.setattr(_streams, "_summarise_dense", lambda x: passed.append(len(x)) or of_dense(x))
    monkeypatch.setattr(Table, "_cells", lambda table, *rest: read.append(len(table)) or cells(table, *rest))
    model = Keeper().fit(mapped(make_views(25_000)["reals"], tmp_path / "a.npy"))
    _encoded.Encoded(model.data_).marginals()
    Estimator._arranged(model, model.data_, Dependence())
    assert sum(passed) == 25_000 and sum(read) < 5000  # The checks of the rows, and the loadings, read samples.


def test_a_sample_is_bounded_in_bytes():
    def size(*shape):
        return _encoded.Encoded({"a": Stream(None, shape)}).sample_size()

    assert [size(50, 10**6), size(10**6, 100), size(10**6, 2**14), size(10**6, 10**6)] == [50, 20_000, 2048, 1000]


def test_only_models_that_hold_all_rows_refuse_data_beyond_memory():
    huge = sparse.csr_array((np.ones(100), (np.arange(100), np.arange(100))), shape=(10**6, 50_000))
    with pytest.raises(ValueError, match=r"CCA holds all its rows at once.*GiB of memory.*MultiViewHarmonium"):
        zoo.CCA().fit(huge)
    assert_allclose(zoo.MeanBaseline().fit(huge).schema_.means["view0"][99:101], [1e-6, 0])


def rbm(rows):
    """Takes 50 steps."""
    return zoo.RBM(4, trainer=mvh.CD(), epochs=5000 / rows, learning_rate=0.03, optimizer="sgd", random_state=0)


def two_views(n):
    return {name: x for name, x in make_views(n).items() if name != "counts"}


def test_every_container_gives_the_same_model(tmp_path):
    views = two_views(300)
    expected = named_arrays(rbm(300).fit(views).energy_)
    assert max(np.abs(x).max() for x in expected.values() if x.ndim == 2) > 0.1
    for kind in ("memmap", "csr"):
        found = named_arrays(rbm(300).fit(held_as(kind, views, tmp_path)).energy_)
        chex.assert_trees_all_close(found, expected, atol=1e-5)


def peak_bytes(call):
    """Of NumPy's and Python's memory, less the result."""
    tracemalloc.start()
    try:
        result = call()  # noqa: F841
        kept, peak = tracemalloc.get_traced_memory()
        return peak - kept
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["memmap", "csr"])
def test_memory_does_not_grow_with_the_rows(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_arrays, "_MAX_CHUNK_ROWS", 1024)
    monkeypatch.setattr(limits, "CHUNK_ROWS", 1024)
    monkeypatch.setattr(_encoded, "_MAX_CELLS", 0)

    def peaks(n):
        views = mvh.Views(held_as(kind, two_views(n), tmp_path))
        labels, model = np.arange(n) % 3, Keeper().fit(views)
        calls = [
            lambda: rbm(n).fit(views),
            lambda: Keeper(target="y").fit(views, labels),
            lambda: model.transform(views),
            lambda: model.predict(views, "reals", return_std=True),
            lambda: model.predict_proba(views, "bits"),
            lambda: model.impute(views),
            lambda: model.score_samples(views),
            lambda: model.score(views),
        ]
        return np.array([peak_bytes(call) for call in calls])

    rbm(300).fit(two_views(300))  # Compiling takes memory too.
    assert (peaks(64_000) - peaks(4000)).max() < 3 * 60_000  # Any array with a number for each row would take more.


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("suffix", ["npy", "npz", "mtx", "h5ad"])
def test_files_are_never_made_dense(suffix, tmp_path, monkeypatch):
    x, path = X["reals"], tmp_path / f"a.{suffix}"
    write = {"npy": np.save, "npz": sparse.save_npz, "mtx": scipy.io.mmwrite}
    write.get(suffix, lambda path, x: anndata.AnnData(x).write_h5ad(path))(
        path, x if suffix == "npy" else sparse.csr_array(x)
    )
    assert _arrays.is_compact(mvh.read_views({"a": path})._tables["a"].matrix)
    monkeypatch.setattr(limits, "CHUNK_ROWS", 16)
    monkeypatch.setattr(_arrays, "_CHUNK_CELLS", 200)
    monkeypatch.setattr(Table, "container", None)
    np.save(tmp_path / "b.npy", X["bits"])
    files, saved, out = [f"a={path}", f"b={tmp_path / 'b.npy'}"], str(tmp_path / "m.mvh"), str(tmp_path / "out.csv")
    assert not main(["fit", *files, "--no-id", "--model", "mean-baseline", "-o", saved])
    assert not main(["predict", saved, *files, "--no-id", "--view", "b", "-o", out])
    assert_allclose(pd.read_csv(out).iloc[-1], X["bits"].mean(axis=0))
    assert_allclose(mvh.load(saved).schema_.views["a"].offset[:3], np.nanmean(x[:, :3], axis=0, dtype=float))
