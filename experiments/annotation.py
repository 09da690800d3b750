"""Table 2 and figure 7 of Kang and Choi (2011): rank the tags of a photo, given its colour autocorrelogram.

Reads corel5k.npz; or a folder named photos, with the tag file tags.txt or tags.csv beside it.
Writes results.csv and precision_recall.png.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import common
import numpy as np
import rivals
from matplotlib.figure import Figure

import mvh
from mvh import datasets, evaluation, zoo

HOW = "For your own pictures, give --data a folder that holds a folder named photos, and their tags in tags.txt."
TRAINING_SHARE = 2000 / 3044
"""The paper's."""


def load(args: argparse.Namespace) -> tuple[mvh.Views, mvh.Views]:
    """Training and test rows of the views "image" and "tags", which is 0 or 1."""
    if args.quick:
        common.say("The data is generated: topics behind colours and tags. The figures say nothing about real photos.")
        return split(topics(180))
    path = common.find_data(args, "corel5k.npz", "tags.txt", "tags.csv", how=HOW)
    if path.suffix != ".npz":
        return split(read_photos(path))
    common.say(f"Read {path}. Corel5k stands in for the paper's ESL photos, so only the order of the models compares.")
    with np.load(path) as file:
        train, test = (
            mvh.Views({name: file[f"{part}_{name}"] for name in ("image", "tags")}) for part in ("train", "test")
        )
    return train, test


def read_photos(tags: Path) -> mvh.Views:
    """The photos that have a line in the tag file."""
    views = datasets.load_tagged_photos(tags.parent / "photos", tags)
    tagged = views["tags"].notna().all(axis=1).to_numpy()
    common.say(f"Read {tagged.sum()} photos with {views['tags'].shape[1]} tags from {tags.parent}.")
    return mvh.Views({name: table.to_numpy(float)[tagged] for name, table in views.items()})


def split(views: mvh.Views) -> tuple[mvh.Views, mvh.Views]:
    """At random, and the same for every seed."""
    rows = np.random.default_rng(0).permutation(views.shape[0])
    cut = round(TRAINING_SHARE * len(rows))
    return views[rows[:cut]], views[rows[cut:]]


def topics(n: int) -> mvh.Views:
    """Each row has one of four topics, which sets its colours and the chances of its tags."""
    rng = np.random.default_rng(0)
    topic = rng.integers(4, size=n)
    chances = np.where(np.arange(12) // 3 == topic[:, None], 0.7, 0.03)
    return mvh.Views({"image": rng.normal(rng.normal(size=(4, 12))[topic]), "tags": rng.binomial(1, chances)})


def paper_models(columns: int, quick: bool) -> tuple[zoo.RDBN, dict[str, zoo.DeepMultiWingHarmonium]]:
    """The paper's deepest RDBN, and its MWH.

    It gives one size for each layer and no type of unit. Every block of a layer gets that size, and binary units:
    with unbounded ones a Poisson view has no normaliser. The MWH is as wide as shared plus private units.
    """
    sizes = (3, 4) if quick else (30, 40, 60)
    families = {"image": mvh.Gaussian(columns, learn_variance=False), "tags": "poisson"}
    recipe = rivals.paper_recipe(0.01, 2 if quick else 500, families)
    rdbn = zoo.RDBN(sizes, sizes, hidden_family=("bernoulli",) * len(sizes), **recipe)
    return rdbn, {"2-layer MWH": zoo.DeepMultiWingHarmonium((2 * sizes[0],), hidden_family="bernoulli", **recipe)}


def measure(model: Any, test: mvh.Views, weights: Any = 1.0) -> common.Outcome:
    """Both measures of the ranking. Predicted TF-IDF values are first divided by their `weights`, to rank by chance."""
    scores = model.predict({"image": test["image"]}, "tags") / weights
    precision, recall = evaluation.precision_recall_curve(test["tags"], scores)
    return {
        "curve_area": evaluation.precision_recall_area(test["tags"], scores),
        "average_precision": evaluation.average_precision(test["tags"], scores),
        "precision": precision,
        "recall": recall,
    }


def draw(results: common.Results, seed: int) -> None:
    """Figure 7, for the paper's recipe and for the rest."""
    curves = rivals.kept_arrays(results, seed)
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    panels = {
        "The paper's recipe and rivals": ("(paper)", "(rival)", "random", "mean"),
        "Defaults and baselines": ("(default)", "(baseline)", "(yours)"),
    }
    for ax, (title, marks) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for label, curve in curves.items():
            if any(mark in label for mark in marks):
                ax.plot(curve["recall"], curve["precision"], "-" if "layer" in label else "--", label=label)
        ax.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1))
        if ax.lines:
            ax.legend(fontsize="small", frameon=False)
    figure.savefig(results.out / "precision_recall.png", dpi=90)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("annotation", __doc__), argv)
    train, test = load(args)
    results = common.Results(args, *train.values(), *test.values())
    weights = datasets.tfidf(np.ones_like(train["tags"][:1]), train=train["tags"])
    weighted = mvh.Views({"image": train["image"], "tags": train["tags"] * weights})
    for seed in args.seeds:
        runs = rivals.Runs(results, train, test, measure, seed, args.quick)
        runs.own(common.user_models(args, seed))
        runs.baselines()
        on_tfidf = dataclasses.replace(runs, train=weighted, measure=functools.partial(measure, weights=weights))
        on_tfidf.paper(*paper_models(train["image"].shape[1], args.quick))
        runs.gplvms()
        runs.defaults()
    draw(results, args.seed)
    print(results.summary("recipe", "model"))


if __name__ == "__main__":
    main()
