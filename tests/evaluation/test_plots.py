import io

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

from mvh import evaluation as ev
from mvh.evaluation.drawing import GREY, literal
from tests.evaluation.helpers import Joint, tables

VIEWS = tables()


@pytest.fixture(scope="module")
def model():
    return Joint(4).fit(VIEWS)


@pytest.fixture
def ax():
    return Figure().add_subplot()


def texts(items):
    return [item.get_text().strip() for item in items]


def test_explained_variance_shows_the_leading_factors(model, ax):
    assert ev.plot_explained_variance(model, VIEWS, top=2, ax=ax) is ax
    names = texts(ax.get_yticklabels())
    assert sorted(names) == ["shared_2", "shared_3"]
    np.testing.assert_allclose(ax.images[0].get_array(), model.explained_variance(VIEWS).loc[names])
    assert "2 of 4" in ax.get_title()


def test_top_weights_are_correlations_over_the_observed_rows(model, ax):
    views = VIEWS | {"a": VIEWS["a"].mask(np.random.default_rng(0).random((120, 4)) < 0.3)}
    ev.plot_top_weights(model, views, "a", factor=3, top=3, ax=ax)
    expected = views["a"].corrwith(model.transform(views)["shared_3"])
    shown = dict(zip(texts(ax.get_yticklabels()), ax.containers[0].datavalues, strict=True))
    assert shown == pytest.approx(expected[expected.abs().nlargest(3).index].to_dict())


def test_latent_labels_are_matched_by_id(model, ax):
    ev.plot_latents(model, VIEWS, labels=VIEWS["kind"].iloc[:9:-1], factors=("shared_3", 0), ax=ax)
    assert texts(ax.get_legend().get_texts()) == ["high", "low", "mid", "no label"]
    unlabelled, labelled = ax.collections
    points = model.transform(VIEWS)[["shared_3", "shared_0"]].to_numpy()
    np.testing.assert_allclose(np.r_[unlabelled.get_offsets(), labelled.get_offsets()], points)
    colours = dict(zip(["high", "low", "mid", None], [h.get_color() for h in ax.lines], strict=True))
    assert list(map(to_hex, labelled.get_facecolors())) == [colours[kind] for kind in VIEWS["kind"][10:]]
    assert colours[None] == GREY


def test_latents_with_one_factor_and_many_numbers_as_labels(ax):
    ev.plot_latents(Joint(1).fit(VIEWS), VIEWS, labels=np.arange(120.0), ax=ax)
    assert ax.get_ylabel() == "Row" and ax.collections[1].get_array().tolist() == list(range(120))


def test_missing_counts_absent_rows_and_missing_values(ax):
    a = pd.DataFrame([[1, np.nan], [1, 2], [3, 4], [5, 6]])
    ev.plot_missing({"a": a, "b": pd.Series(["x", None, "y"])}, ax=ax)
    assert texts(ax.get_yticklabels()) == ["a (12%)", "b (50%)"]
    assert ax.images[0].get_array().tolist() == [[0, 0.5, 0, 0], [0, 0, 1, 1]]


def test_learning_curve_of_a_model_and_of_its_layers(ax):
    layer, stack = Joint(), Joint()
    layer.history_ = {"step": np.arange(3), "loss": np.array([3.0, 2, 1]), "validation_score": np.array([0, np.nan, 1])}
    stack.layers_ = [layer, layer]
    ev.plot_learning_curve(layer, ax=ax)
    assert [a.lines[0].get_xydata().tolist() for a in ax.figure.axes] == [[[0, 3], [1, 2], [2, 1]], [[0, 0], [2, 1]]]
    assert len(ev.plot_learning_curve(stack, ax=Figure().add_subplot()).lines) == 2


def test_predicted_amounts_are_standardised_and_outliers_sit_on_the_edge(model, ax):
    views = VIEWS | {"b": VIEWS["b"].copy()}
    views["b"].iloc[0, 0] = 1e6
    inside, edge = ev.plot_predictions(model, views, "b", ax=ax).collections
    mean, std = VIEWS["b"].mean(), VIEWS["b"].std(ddof=0)
    expected = np.c_[*(((x - mean) / std).to_numpy().ravel()[1:] for x in (views["b"], model.predict(views, "b")))]
    np.testing.assert_allclose(sorted(inside.get_offsets().tolist()), sorted(expected.tolist()), atol=1e-6)
    assert edge.get_offsets()[:, 0].tolist() == [ax.get_xlim()[1]]


def test_predicted_classes_and_probabilities(model, ax):
    ev.plot_predictions(model, VIEWS, "kind", ax=ax)
    expected = confusion_matrix(VIEWS["kind"], model.predict(VIEWS, "kind"), labels=texts(ax.get_xticklabels()))
    np.testing.assert_array_equal(ax.images[0].get_array(), expected.T)
    no, yes = (p.get_data().values for p in ev.plot_predictions(model, VIEWS, "tags", ax=Figure().gca()).patches)
    assert no[:10].sum() > 0.7 and yes[10:].sum() > 0.7


def test_precision_recall(ax):
    ev.plot_precision_recall([[1, 0, 1]], {"_good": [[3, 1, 2]], "poor": [[3, 2, 1]]}, ax=ax)
    assert texts(ax.get_legend().get_texts()) == ["_good (area 1.000)", "poor (area 0.833)"]
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.5, 1], [0.5, 0.5], [1, 2 / 3]])


def test_weight_images_recover_a_pattern(ax):
    rng = np.random.default_rng(0)
    pattern = np.array([[1.0, 2, 3], [-1, 0.5, -3]])
    pictures = rng.normal(size=(500, 1, 1)) * pattern + 0.01 * rng.normal(size=(500, 2, 3))
    (image,) = ev.plot_weight_images(Joint().fit(pictures), pictures, "view0", top=1, ax=ax).images
    np.testing.assert_allclose(image.get_array() / image.get_array()[0, 0], pattern, atol=0.02)


def test_images_share_the_scale_of_input_and_truth(ax):
    x = np.arange(12.0).reshape(3, 4)
    ev.plot_images({"input": x, "truth": pd.DataFrame(x + 1), "wild": 1e6 * x.reshape(3, 2, 2)}, n=2, ax=ax)
    assert texts(ax.get_yticklabels()) == ["input", "truth", "wild"]
    assert [image.get_clim() for image in ax.images] == [(0, 8)] * 6
    assert ax.images[3].get_array().tolist() == [[5, 6], [7, 8]]


def test_awkward_names_draw_without_mathtext_or_warnings():
    names = ["$\\nope{$", "基因 🧬 नाम", "_\x00\n" + "long" * 40, "\N{SCRIPT SMALL G}\N{MATHEMATICAL BOLD CAPITAL A}"]
    views = {names[0]: VIEWS["a"].set_axis(names, axis=1), names[1]: VIEWS["kind"].map({"low": names[0], "mid": "名"})}
    model = Joint().fit(views)
    axes = Figure().subplots(5)
    ev.plot_top_weights(model, views, names[0], ax=axes[0])
    ev.plot_explained_variance(model, views, ax=axes[1])
    ev.plot_latents(model, views, labels=views[names[1]].rename(names[1]), ax=axes[2])
    ev.plot_predictions(model, views, names[1], ax=axes[3])
    ev.plot_missing(views, ax=axes[4])
    with mpl.rc_context({"svg.fonttype": "none"}):
        axes[0].figure.savefig(svg := io.StringIO(), format="svg")
    assert ">$\\nope{$</text>" in svg.getvalue()
    assert literal(names[3]) == names[3]


def test_new_axes_come_from_pyplot_with_the_backend_unchanged():
    from matplotlib import pyplot

    pyplot.switch_backend("svg")
    figure = ev.plot_missing(VIEWS).figure
    assert pyplot.gcf() is figure and mpl.get_backend() == "svg"
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ev.plot_top_weights(m, VIEWS, "tag"), "Did you mean 'tags'"),
        (lambda m: ev.plot_top_weights(m, VIEWS, "a", factor=9), "Unknown factor"),
        (lambda m: ev.plot_explained_variance(m, VIEWS, top=0), "top must"),
        (lambda m: ev.plot_latents(m, VIEWS, factors=[0]), "two names"),
        (lambda m: ev.plot_latents(m, VIEWS, labels=[1, 2]), "2 labels for 120 rows"),
        (lambda m: ev.plot_latents(m, VIEWS, labels=pd.Series(range(120))), "ids of labels"),
        (lambda m: ev.plot_predictions(m, {"a": VIEWS["a"]}, "b"), "no view 'b'"),
        (lambda m: ev.plot_weight_images(m, VIEWS, "b"), "square"),
        (lambda m: ev.plot_weight_images(m, VIEWS, "kind"), "labels"),
        (lambda m: ev.plot_images({"x": np.ones((2, 6))}, shape=(2, 2)), r"shape \(2, 2\)"),
        (lambda m: ev.plot_learning_curve(m), "no training history"),
    ],
)
def test_mistakes_are_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
