import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest

import mvh
from mvh import zoo
from mvh.evaluation import report, trial, write_report
from mvh.evaluation.splits import hold_out
from mvh.evaluation.trial import beside_baselines, run_trials
from mvh.evaluation.verdict import judge
from tests.evaluation.helpers import Joint, split, tables


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.plots = set(), "", {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes and ("src" in attributes) == (tag == "img")
        if tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.plots[attributes["alt"]] = "".join(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data):
        self.text += data


def test_a_full_page_keeps_text_as_text(tmp_path):
    name, views = "<script>$基因$", tables()
    views = {name: views["a"][5:].rename(columns={"p": "</text>&\x01"}), "tags": views["tags"]}
    train, test = ({key: view[view.index.str.endswith("7") == held] for key, view in views.items()} for held in (0, 1))
    model = Joint().fit(train)
    model.history_ = {"step": np.arange(3), "loss": np.arange(3.0)}
    before = mpl.rcParams.copy()
    write_report(tmp_path / "r.html", model=model, train=train, test=test, labels=tables()["kind"], title="<i>&amp;")
    page = Page(tmp_path / "r.html")
    assert mpl.rcParams.copy() == before and [path.name for path in tmp_path.iterdir()] == ["r.html"]
    assert not page.tags & {"script", "i", "link"} and "<i>&amp;" in page.text and f"tags → {name}" in page.text
    assert f"a score of {model.score(test):.2f}" in page.text and "RidgeBaseline" in page.text
    assert {"Rows in the latent space", "Learning curve", "Predicted against true: tags"} <= set(page.plots)
    assert "</text>&" in page.text and f"Top columns of {name}" in page.text and name in page.plots["Missing values"]


def test_without_test_rows_a_copy_is_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "ENOUGH_ROWS", 100)
    views = {"a": tables()["a"].to_numpy().reshape(-1, 2, 2)}
    write_report(tmp_path / "r.html", model=Joint().fit(views), train=views)
    page = Page(tmp_path / "r.html")
    assert "On 24 held-out rows" in page.text and "a copy of the model was fitted on 96 rows" in page.text
    assert {"Weights in a", "Examples of a"} <= set(page.plots)


def test_too_few_rows_to_hold_out(tmp_path):
    train, _ = split(tables(), ["a", "kind"], n_train=12)
    write_report(tmp_path / "r.html", model=zoo.MeanBaseline(target="kind").fit(train), train=train)
    page = Page(tmp_path / "r.html")
    assert "no held-out score" in page.text and "training rows, which flatter" in page.text
    assert list(page.plots) == ["Predicted against true: kind"]


def test_rare_classes_stay_in_training_and_a_target_is_the_only_task():
    views = mvh.Views({"a": tables(40)["a"].to_numpy(), "y": np.array(["x", "z"] * 15 + list("abcdefghij"))})
    model = Joint(target="y").fit(views)
    trials = run_trials(model, views)
    for copy, seen, held, _ in trials:
        assert copy is not model and len(set(seen["y"])) == 12 and seen.shape[0] + held.shape[0] == 40
    copy, _, held, _ = trials[0]
    table = beside_baselines(trials[:1], views)
    assert set(table.task) == {"a -> y"} and table.value[0] == np.mean(copy.predict(held) == held["y"])


@pytest.mark.parametrize("seed", range(3))
def test_sparse_counts_never_look_like_yes_or_no_in_the_training_rows(seed):
    counts = np.random.default_rng(0).integers(2, size=(40, 20)) + 2 * np.eye(40, 20, dtype=int)
    held = hold_out([], mvh.Views(counts), seed)
    assert counts[~held].max(axis=0).min() >= 2 and held.sum() == 8


def test_the_largest_binomial_count_stays_in_training():
    counts = np.random.default_rng(0).integers(4, size=(40, 3))
    counts[-1, 0] = 9
    assert counts[~hold_out([zoo.MeanBaseline(families="binomial")], mvh.Views(counts), time=True)].max() == 9


def test_a_comparison_alone_even_after_a_trip_through_csv(tmp_path):
    train, test = split(tables(), ["a", "b"])
    models = {"mean": zoo.MeanBaseline(), "<ours>": Joint()}
    table = mvh.compare(models, train, test, metrics=["accuracy", "rmse"])
    table.to_csv(tmp_path / "t.csv")
    write_report(tmp_path / "r.html", train=train, comparison=pd.read_csv(tmp_path / "t.csv"))
    text = Page(tmp_path / "r.html").text
    assert "<ours> is ahead of every other model on both tasks." in text and "has no classes" in text
    assert f"{table.value.iloc[-3]:.3f}" in text


@pytest.mark.parametrize(
    ("ours", "tone", "words"),
    [
        ([0.4, 0.9], "good", "ahead of every other model on both tasks. Its narrowest lead is on “b → a”"),
        ([0.501, 0.8], "mixed", "tied with the best other model on both tasks"),
        ([0.4, 0.7], "mixed", "ahead of the best other model on 1 of 2 tasks, and behind it on 1"),
        ([0.4, np.nan], "mixed", "and behind it on 1"),
        ([0.4, 0.5], "mixed", "On “b → a” it does no better than guessing"),
        ([1.2, 0.5], "poor", "RMSE 1.200, against 0.500 for ridge."),
        ([1.2, 0.5], "poor", "On “a → b” and 1 other task it does no better"),
        ([np.nan, np.nan], "poor", "gave no result"),
    ],
)
def test_verdicts(ours, tone, words):
    results = {"ours": ours, "ridge": [0.5, 0.8], "mean": [1.0, 0.5]}
    tasks = [("a -> b", "rmse"), ("b -> a", "accuracy")]
    rows = [(name, *task, x) for name, xs in results.items() for task, x in zip(tasks, xs, strict=True)]
    verdict = judge(pd.DataFrame(rows, columns=["model", "task", "metric", "value"]), "ours")
    assert verdict.tone == tone and words in " ".join([verdict.headline, *verdict.details])


def test_mistakes_and_failures_leave_the_old_page(tmp_path, monkeypatch):
    train, test = split(tables(), ["a", "b"])
    model, path = Joint().fit(train), tmp_path / "r.html"
    path.write_text("old")
    for change, message in [
        ({"path": tmp_path / "nowhere" / "r.html"}, "doesn't exist"),
        ({"model": None}, "nothing to report"),
        ({"model": Joint()}, "not fitted"),
        ({"comparison": pd.DataFrame()}, "result of mvh.compare"),
        ({"train": {"a": train["a"]}}, "lacks the view 'b'"),
        ({"labels": [1]}, "1 labels"),
        ({"image_shapes": {"a": (3, 3)}}, "picture of shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_report(**{"path": path, "model": model, "train": train} | change)
    monkeypatch.setattr(report, "_data_section", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_report(path, train=train, comparison=mvh.compare({"m": model}, train, test))
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
