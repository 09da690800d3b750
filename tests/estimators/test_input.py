"""Every way of giving the same data gives the same result, and bad data is refused."""

import copy
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

import mvh
from mvh.schema import limits
from tests.estimators.helpers import Normal, make_arrays, make_frames, make_mixed

ARRAYS, FRAMES = make_arrays(), make_frames()


def memory_mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, _: x.tolist(),
        lambda x, _: x.astype(object),
        lambda x, _: x.astype(str),
        lambda x, _: np.asfortranarray(x),
        lambda x, _: np.ma.masked_equal(np.nan_to_num(x, nan=-99), -99),
        lambda x, _: jnp.asarray(x),
        lambda x, _: sparse.csr_array(x),
        lambda x, _: sparse.coo_matrix(x),
        lambda x, _: sparse.csr_matrix(x).todense(),
        lambda x, _: pd.DataFrame(x).astype("Float64"),
        lambda x, _: pd.DataFrame(x).astype("Float64").astype(object),
        lambda x, _: pd.DataFrame(x).astype("string"),
        lambda x, _: pd.DataFrame(x).astype("float64[pyarrow]"),
        lambda x, _: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
        memory_mapped,
    ],
)
def test_containers_agree(convert, tmp_path):
    X = make_arrays(20)
    X["a"][3, 1], X["a"][4] = np.nan, 0
    other = X | {"a": convert(X["a"], tmp_path)}
    expected, model = Normal().fit(X), Normal().fit(other)
    assert_allclose(model.transform(other), expected.transform(X), atol=1e-4)
    assert_allclose(model.impute(other)["a"], expected.impute(X)["a"], atol=1e-4)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, "boolean", "Int8", object])
def test_bool_int_and_float_agree(dtype):
    b = FRAMES["b"] > 3
    model, expected = (Normal().fit(FRAMES | {"b": b.astype(kind)}) for kind in (dtype, float))
    assert model.families_ == {"a": "gaussian", "b": "bernoulli"}
    assert_frame_equal(model.predict({"b": b.astype(dtype)}, "a"), expected.predict({"b": b}, "a"))


def test_anndata_and_mudata():
    anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
    frames = {"a": FRAMES["a"], "b": FRAMES["b"].iloc[:9:-1]}
    objects = {name: anndata.AnnData(frame) for name, frame in frames.items()}
    objects["b"].X = sparse.csr_matrix(objects["b"].X)
    expected = Normal().fit(frames).impute(frames)["b"]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # mudata 0.3 announces a change in 0.4
        both = mudata.MuData(objects)
    for X in objects, both, dict(mvh.Views(both)):
        assert_frame_equal(Normal().fit(X).impute(X)["b"], expected)
    assert Normal().fit(objects["a"]).transform(objects["a"]).index.equals(FRAMES["a"].index)


def test_sparse_input_with_a_missing_view():
    dense = {name: np.where(x > 3, x, 0) for name, x in ARRAYS.items()}
    X = {name: sparse.csr_matrix(x) for name, x in dense.items()}
    expected = Normal().fit(dense).impute({"a": dense["a"]})
    for given_views in {"a": X["a"]}, {"a": X["a"], "b": None}:
        filled = Normal().fit(X).impute(given_views)
        assert_array_equal(filled["a"], dense["a"])
        assert_array_equal(filled["b"], expected["b"])


def test_views_of_any_rank_keep_their_shape():
    image = ARRAYS["a"].reshape(-1, 2, 2).copy()
    image[:, 0, 1] = 4
    X = {"image": image, "vector": ARRAYS["b"][:, 0]}
    model = Normal().fit(X)
    assert model.schema_.blocks == {"image": mvh.Gaussian((2, 2)), "vector": mvh.Gaussian(1)}
    predicted = model.predict(X, "image")
    assert predicted.shape == image.shape
    assert (predicted[:, 0, 1] == 4).all()
    flat = X | {"image": image.reshape(-1, 4)}
    assert_allclose(predicted.reshape(-1, 4), Normal().fit(flat).predict(flat, "image"))
    assert_allclose(model.score_samples(X), Normal().fit(flat).score_samples(flat))
    assert model.predict(X, "vector").shape == (60,)
    assert {name: x.shape for name, x in model.sample(5).items()} == {"image": (5, 2, 2), "vector": (5,)}


@given(st.permutations(range(12)), st.permutations(range(3)), st.integers(1, 12))
@settings(derandomize=True, deadline=None, max_examples=15)
def test_ids_and_column_names_decide_not_positions(rows, columns, kept):
    X = make_frames(12)
    shuffled = X | {"b": X["b"].iloc[rows[:kept], columns]}
    blanked = {name: frame.to_numpy(copy=True) for name, frame in X.items()}
    blanked["b"][rows[kept:]] = np.nan
    expected = Normal().fit(blanked).predict(blanked, "a")
    assert_allclose(Normal().fit(shuffled).predict(shuffled, "a"), expected, atol=1e-6)
    model = Normal().fit(X)
    assert_array_equal(model.predict(shuffled, "a"), model.predict(blanked, "a"))


def test_partly_overlapping_ids_are_counted():
    model = Normal().fit({"a": FRAMES["a"][:50], "b": FRAMES["b"][20:]})
    assert model.notes_[0] == "30 of 60 ids matched across all the views."
    assert model.notes_[1].startswith("View 'a' lacks 10 ids: '050'")


def test_missing_and_extra_columns_warn():
    model, a = Normal().fit(FRAMES), FRAMES["a"]
    with pytest.warns(mvh.FitWarning, match="lacks 1 column.*'a1'") as caught:
        predicted = model.predict({"a": a.drop(columns="a1")}, "b")
    assert caught[0].filename == __file__
    assert_frame_equal(predicted, model.predict({"a": a.assign(a1=np.nan)}, "b"))
    with pytest.warns(mvh.FitWarning, match="1 extra column.*'note'"):
        predicted = model.predict({"a": a.assign(note="text")}, "b")
    assert_frame_equal(predicted, model.predict({"a": a}, "b"))
    assert_frame_equal(predicted, model.predict({"a": a.iloc[:, ::-1].rename(columns=lambda c: f" {c.upper()}")}, "b"))


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e7, 0), (1, 1e9), (1e-6, 100), (1e200, 0), (1e-200, 0)])
def test_results_follow_the_callers_units(scale, offset):
    X = ARRAYS | {"a": ARRAYS["a"] * scale + offset}
    model, plain = Normal().fit(X), Normal().fit(ARRAYS)
    (mean, std), (plain_mean, plain_std) = (m.predict(X | {"a": None}, "a", return_std=True) for m in (model, plain))
    assert_allclose((mean - offset) / scale, plain_mean, atol=1e-5)
    assert_allclose(std / scale, plain_std, atol=1e-5)
    assert_allclose(model.score_samples(X), plain.score_samples(ARRAYS) - 4 * np.log(scale), atol=1e-4)


@pytest.mark.parametrize("value", [0, 1, 0.1, -3e9])
def test_constant_and_empty_columns_come_back_and_disturb_nothing(value):
    b = FRAMES["b"].assign(flat=value, blank=np.nan, word="same", nothing=None)
    b.loc["003", "flat"] = np.nan
    X = FRAMES | {"b": b}
    model, plain = Normal().fit(X), Normal().fit(FRAMES)
    assert model.schema_.blocks == plain.schema_.blocks
    assert_array_equal(model.score_samples(X), plain.score_samples(FRAMES))
    assert model.score(X) == plain.score(FRAMES)
    mean, std = model.predict(X, "b", return_std=True)
    for result in mean, model.impute(X)["b"], model.sample(3)["b"]:
        assert (result["flat"] == value).all() and (result["word"] == "same").all()
        assert result[["blank", "nothing"]].isna().all(axis=None)
    assert (std["flat"] == 0).all() and std["blank"].isna().all()
    assert "2 constant columns, predicted as that constant: 'flat', 'word'" in model.notes_[1]
    assert "2 empty columns, predicted as NaN: 'blank', 'nothing'" in model.notes_[2]
    later = b.assign(flat=5.5, blank=2.5, nothing="new")
    assert_frame_equal(model.impute({"b": later})["b"], later)


def test_rounding_noise_is_not_standardised():
    X = ARRAYS | {"b": np.c_[ARRAYS["b"], np.resize([0.3, 0.1 + 0.2], 60)]}
    assert Normal().fit(X).schema_.blocks["b"] == mvh.Gaussian(3)


def test_constant_discrete_columns_keep_their_place():
    b = np.c_[ARRAYS["b"] > 3, np.zeros(60), np.ones(60)]
    model = Normal().fit(ARRAYS | {"b": b})
    assert model.schema_.blocks["b"] == mvh.Bernoulli(5)
    assert (model.predict(ARRAYS, "b")[:, 3:] == [0, 1]).all()


@pytest.mark.parametrize("flat", [np.full((60, 2), 2.5), np.full(60, "same"), np.zeros((60, 2, 2))])
def test_a_wholly_constant_view(flat):
    X = ARRAYS | {"flat": flat}
    model = Normal().fit(X)
    assert_array_equal(model.predict(ARRAYS, "flat"), flat)
    assert_allclose(model.score(X), Normal().fit(ARRAYS).score(ARRAYS))


def test_far_more_columns_than_rows():
    X = {"a": np.random.default_rng(0).normal(size=(4, 200)), "b": ARRAYS["b"][:4]}
    assert_allclose(Normal().fit(X).predict(X, "b"), X["b"], atol=1e-3)


def test_the_callers_data_is_left_unchanged():
    X = {"a": ARRAYS["a"].astype(np.float32), "b": sparse.csr_matrix(ARRAYS["b"]), "m": make_mixed()}
    X["a"][0, 0] = X["m"].loc["001", "sex"] = np.nan
    before = copy.deepcopy(X)
    model = Normal(scale=False).fit(X)
    assert not np.shares_memory(model.impute({"a": X["a"]})["a"], X["a"])
    model.impute(X)
    model.score(X), model.transform(X), model.predict(X, "a"), model.sample(1, given=X)
    assert_array_equal(X["a"], before["a"])
    assert (X["b"] != before["b"]).nnz == 0
    assert_frame_equal(X["m"], before["m"])


def test_a_mixed_view_becomes_blocks_and_comes_back_whole():
    mixed = make_mixed().astype({"treated": "boolean", "stage": "category", "site": "string"})
    mixed.iloc[[0, 1, 2, 3], [2, 3, 5]] = None
    X = {"a": FRAMES["a"], "m": mixed}
    model = Normal().fit(X)
    assert [model.schema_.blocks[block] for block in model.schema_.groups["m"]] == [
        mvh.Gaussian(1),
        mvh.Categorical(2, classes=2),
        mvh.Bernoulli(2),
        mvh.Categorical(1, classes=3),
    ]
    assert model.families_["m"] == "gaussian+categorical+bernoulli"
    assert model.schema_.element_names("m_categorical2") == ["sex=f", "sex=m", "site=north", "site=south"]
    filled = model.impute(X)["m"]
    assert filled.notna().all(axis=None)
    assert (filled[4:].to_numpy() == mixed[4:].to_numpy()).all()
    assert (model.predict(X, "m")["sex"] == mixed["sex"]).mean() > 0.85
    assert_allclose(model.predict_proba(X, "m")["stage"][["I", "II", "III"]].sum(axis=1), 1)


@pytest.mark.parametrize(
    ("b", "families", "blocks"),
    [
        (np.c_[ARRAYS["b"], ARRAYS["b"][:, 0] > 3], None, [mvh.Gaussian(4)]),
        (FRAMES["b"].assign(flag=FRAMES["b"].b0 // 3 == 1).astype(float), None, [mvh.Gaussian(3), mvh.Bernoulli(1)]),
        (FRAMES["b"].abs().round().assign(rare=np.arange(60) % 2), None, [mvh.Gaussian(4)]),
        (FRAMES["b"].abs().round().assign(flag=np.arange(60) > 9), None, [mvh.Gaussian(3), mvh.Bernoulli(1)]),
        (np.abs(ARRAYS["b"]), {"b": "Poisson"}, [mvh.Poisson(3)]),
        (np.abs(ARRAYS["b"]), {"b": mvh.TruncatedGaussian}, [mvh.TruncatedGaussian(3)]),
        (ARRAYS["b"].round().clip(0, 4), {"b": "binomial"}, [mvh.Binomial(3, trials=4)]),
        (ARRAYS["b"].round().clip(2, 4), {"b": "categorical"}, [mvh.Categorical(3, classes=3)]),
        (ARRAYS["b"].round().clip(2, 4), {"b": mvh.Categorical(3, classes=6)}, [mvh.Categorical(3, classes=6)]),
        (ARRAYS["a"], {"b": mvh.Gaussian((2, 2), learn_variance=False)}, [mvh.Gaussian((2, 2), learn_variance=False)]),
        (ARRAYS["b"] > 3, "gaussian", [mvh.Gaussian(3)]),
        (make_mixed()[["age", "sex", "died"]], "gaussian", [mvh.Gaussian(2), mvh.Categorical(1, classes=2)]),
    ],
)
def test_families(b, families, blocks):
    X = {"a": ARRAYS["a"], "b": b}
    model = Normal(families=families).fit(X)
    assert [model.schema_.blocks[block] for block in model.schema_.groups["b"]] == blocks
    assert_array_equal(model.impute(X)["b"], b)
    assert model.predict(X, "b").shape == b.shape


def test_only_gaussian_views_are_standardised():
    X = {name: np.abs(x) for name, x in ARRAYS.items()}
    data = Normal(families={"b": "poisson"}).fit(X)._encode(X)
    assert_allclose([data["a"].mean(0), data["a"].std(0) - 1], 0, atol=1e-6)
    assert_allclose(data["b"], X["b"], rtol=1e-6)
    assert_allclose(Normal(scale=False).fit(X)._encode(X)["a"], X["a"], rtol=1e-6)


def test_a_model_that_takes_only_some_families():
    class Plain(Normal):
        _families = ("gaussian",)

    assert Plain(target="y").fit(ARRAYS, np.arange(60) % 2).families_["y"] == "gaussian"
    with pytest.raises(ValueError, match=r"'m' needs the categorical family.*only gaussian"):
        Plain().fit({"m": make_mixed()})


def test_block_names_are_safe_and_features_show_the_views_name():
    names = [
        0,
        "view_0",
        "shared",
        "hidden1",
        "private_a",
        "prototypes",
        "items",
        "_x",
        "a/b",
        "a.b",
        "基因",
        "m_gaussian",
    ]
    schema = Normal().fit(dict.fromkeys(names, ARRAYS["b"][:, 0]) | {"m": make_mixed()}).schema_
    assert len(schema.blocks) == len(names) + 4
    assert not [block for block in schema.blocks if block.startswith(("shared", "hidden", "private_", "prototype"))]
    holder = nnx.Dict({block: nnx.Param(np.zeros(1)) for block in schema.blocks})
    assert dict(nnx.merge(*nnx.split(holder)).items()).keys() == schema.blocks.keys()
    assert all(schema.groups[name] == (name,) for name in ["view_0", "基因", "m_gaussian"])
    sizes = {"shared": 1, f"private_{schema.stems[0]}": 2, f"private_{schema.stems['a/b']}": 1}
    assert schema.feature_names(sizes) == ["shared_0", "private_0_0", "private_0_1", "private_a/b_0"]
    assert schema.view_name("0") == 0


def spoiled(value, dtype=object):
    b = FRAMES["b"].astype(dtype)
    b.loc["007", "b1"] = value
    return {"b": b}


@pytest.mark.parametrize(
    ("change", "families", "message"),
    [
        (spoiled("oops"), None, "View 'b', row '007', column 'b1' holds 'oops' among numbers"),
        (spoiled("1_0", str), None, "row '007', column 'b1' holds '1_0'"),
        ({"b": np.array(["1", "0"] * 29 + ["1", "?"])}, None, r"row 59 holds '\?'"),
        ({"b": np.array(["n.d."] * 50 + list("0123456789"))}, None, "row 0 holds 'n.d.'"),
        (spoiled(np.inf, float), None, "row '007', column 'b1' is infinite"),
        (spoiled("-inf"), None, "is infinite"),
        (spoiled(np.inf, float), {"b": "categorical"}, "is infinite"),
        (spoiled(1e30, float), {"b": "noisy_relu"}, "holds"),
        ({"b": np.array([0, 1, 2] * 20)}, {"b": "bernoulli"}, "row 2 holds 2, but the bernoulli family takes 0 or 1"),
        ({"b": -np.arange(60)}, {"b": "poisson"}, "row 1 holds -1.*no negative"),
        ({"b": -np.arange(60)}, {"b": "truncated_gaussian"}, "no negative"),
        ({"b": np.arange(60) / 2}, {"b": "binomial"}, "holds 0.5.*whole numbers"),
        ({"b": np.arange(60)}, {"b": mvh.Binomial(1, trials=3)}, "holds 4.*from 0 to 3"),
        ({"b": make_mixed()[["sex"]]}, {"b": "gaussian"}, "holds labels"),
        ({"b": make_mixed()[["sex"]]}, {"b": mvh.Gaussian(1)}, "Column 'sex' of view 'b' holds labels"),
        ({"b": make_mixed()[["stage"]]}, {"b": mvh.Categorical(1, classes=2)}, "has 3 classes"),
        ({"b": FRAMES["b"].assign(name=[f"p{i}" for i in range(60)])}, None, "'name' of view 'b'.*make it the index"),
        ({"b": FRAMES["b"].assign(tags=[[1]] * 60)}, None, "collections"),
        ({"b": np.full((60, 2), np.nan)}, None, "'b' has no observed values"),
        ({"a": np.ones(60), "b": np.zeros(60)}, None, "nothing to learn"),
        ({"a": np.ones((1, 2)), "b": None}, None, "at least 2 rows"),
        ({}, {"b": mvh.Gaussian(2)}, "has 3 columns"),
        ({}, {"b": "poison"}, "Did you mean 'poisson'"),
        ({}, {"bb": "poisson"}, "Did you mean 'b'"),
    ],
)
def test_fit_refuses(change, families, message):
    with pytest.raises(ValueError, match=message):
        Normal(families=families).fit(FRAMES | change)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (spoiled("oops"), "row '007', column 'b1' holds 'oops'"),
        (spoiled(-np.inf, float), "is infinite"),
        (spoiled(1e300, float), "too large"),
        ({"m": make_mixed().assign(site="nort")}, "row '000', column 'site' holds 'nort'.*Did you mean 'north'"),
        ({"m": make_mixed().assign(died=2)}, "column 'died' holds 2"),
        ({"bb": FRAMES["b"]}, "Unknown view 'bb'. Did you mean 'b'"),
        ({"b": ARRAYS["a"]}, r"shape \(4,\).*shape \(3,\)"),
        ({"b": ARRAYS["b"][0]}, "single row"),
        ({"b": FRAMES["b"].iloc[0]}, "single row"),
        ({"b": FRAMES["a"]}, "none of the columns"),
        ({"b": FRAMES["b"][:0]}, "no rows"),
    ],
)
def test_predict_refuses(X, message):
    with pytest.raises(ValueError, match=message):
        Normal().fit(FRAMES | {"m": make_mixed()}).predict(X, "a")


def test_limits_are_refused_before_anything_is_read(monkeypatch):
    with pytest.raises(ValueError, match="1,001 views"):
        Normal().fit([np.zeros(2)] * 1001)
    with pytest.raises(ValueError, match="limit is 2,000,000"):
        Normal().fit(sparse.csr_matrix((2, 2_000_001)))
    with pytest.raises(ValueError, match="GiB of memory"):
        Normal().fit(sparse.csr_matrix((10**6, 10**6)))
    with pytest.raises(ValueError, match="10,001 classes"):
        Normal(families="categorical").fit(np.arange(limits.MAX_CLASSES + 1))
    with pytest.raises(ValueError, match="GiB of memory"):
        Normal().fit(ARRAYS).sample(10**13)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["Gene A", "GeneB", "é", "d"], ["GENEA", "Gene B", "e\u0301", "d"]),
        (["a b", "ab", "c", "d"], ["A  B", "AB", "c", "d"]),
    ],
)
def test_spaces_inside_a_header_are_forgiven(trained, given):
    model = Normal().fit({"a": FRAMES["a"].set_axis(trained, axis=1)})
    expected = model.transform(FRAMES["a"].set_axis(trained, axis=1))
    assert_frame_equal(model.transform(FRAMES["a"].set_axis(given, axis=1).iloc[:, ::-1]), expected)


def test_a_header_that_could_be_two_columns_matches_neither():
    model = Normal().fit({"a": FRAMES["a"].set_axis(["ab c", "a bc", "x", "y"], axis=1)})
    with pytest.warns(mvh.FitWarning, match="lacks 2 columns|1 extra column"):
        model.transform(FRAMES["a"].iloc[:, 1:].set_axis(["abc", "x", "y"], axis=1))
    with pytest.raises(ValueError, match="features seem to be in rows"):
        model.transform(FRAMES["a"].set_axis(["ab c", "a bc", "x", "y"], axis=1).T)


@pytest.mark.parametrize("options", [{"scale": False}, {"families": "poisson"}])
def test_variation_that_float32_would_lose_is_refused(options):
    with pytest.raises(ValueError, match=r"Column 0 of view 'a' varies by only .* around 1e\+09"):
        Normal(**options).fit({"a": ARRAYS["a"] + 1e9})


def test_labels_match_as_text_integers_or_floats():
    codes = pd.Series(np.arange(60) % 3, FRAMES["a"].index)
    model = Normal().fit({"a": FRAMES["a"], "c": codes.astype(str).astype("category")})
    assert_frame_equal(model.transform({"c": codes.astype(float)}), model.transform({"c": codes.astype(str)}))


@pytest.mark.parametrize("name", ["Unnamed: 0", "patient_id", "tube"])
def test_ids_that_were_never_made_the_index_are_reported(name):
    a, b = (frame.reset_index(drop=True).assign(**{name: range(100, 160)}) for frame in FRAMES.values())
    with pytest.warns(mvh.FitWarning, match=f"set_index..{name}"):
        Normal().fit({"a": a, "b": b[::-1].reset_index(drop=True)})


@pytest.mark.parametrize("cells", [["1,5", "2", "3,25"], ["10%", "20%", "35%"]])
def test_numbers_written_as_text_do_not_become_classes(cells):
    with pytest.raises(ValueError, match="numbers written as text"):
        Normal().fit({"a": ARRAYS["a"], "b": pd.Series(cells * 20)})
