"""A view as the label: tumour subtypes from all labels, and digits from 50 labels among 1,500 rows.

Reads breast_tcga.npz and mfeat.npz. Each seed is another draw of the digits' labels. Writes results.csv.
"""

import argparse
import functools
from typing import Any

import common
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import LabelSpreading

import mvh
from mvh import zoo

Labelled = tuple[mvh.Views, np.ndarray]

LABELS_OF_EACH_CLASS = 5


def clusters(n: int, views: tuple[str, ...]) -> Labelled:
    """Three classes, each around a point of its own in every view."""
    rng, labels = np.random.default_rng(0), np.arange(n) % 3
    return mvh.Views({name: rng.normal(1.5 * rng.normal(size=(3, 4))[labels]) for name in views}), labels


def tumours(args: argparse.Namespace) -> tuple[Labelled, Labelled]:
    """Training and test rows. The test rows lack the protein view."""
    if args.quick:
        views, labels = clusters(90, ("mirna", "mrna", "protein"))
        return (views[:60], labels[:60]), (mvh.Views({n: views[n][60:] for n in ("mirna", "mrna")}), labels[60:])
    with np.load(common.find_data(args, "breast_tcga.npz")) as file:
        train = mvh.Views({name: file[f"train_{name}"] for name in ("mirna", "mrna", "protein")})
        test = mvh.Views({name: file[f"test_{name}"] for name in ("mirna", "mrna")})
        return (train, file["train_subtype"]), (test, file["test_subtype"])


def digits(args: argparse.Namespace) -> tuple[Labelled, Labelled]:
    """Training and test rows. Every fourth row is a test row."""
    if args.quick:
        views, labels = clusters(120, ("fou", "pix"))
    else:
        with np.load(common.find_data(args, "mfeat.npz")) as file:
            views = mvh.Views({name: file[name] for name in ("fou", "fac", "kar", "pix", "zer", "mor")})
            labels = file["label"].astype(int)
    test = np.arange(len(labels)) % 4 == 3
    return (views[~test], labels[~test]), (views[test], labels[test])


def ours(cls: type, train: Labelled, test: Labelled, seed: int) -> common.Outcome:
    """NaN marks a row with no label."""
    model = cls(target="label", families={"label": "categorical"}, random_state=seed).fit(*train)
    return judged(model.predict_proba(test[0]), model.classes_, test[1])


def rival(model: Any, train: Labelled, test: Labelled) -> common.Outcome:
    """On the views that the test rows have, standardised and side by side. -1 marks a row with no label."""
    seen, unseen = (np.hstack([views[name] for name in test[0]]) for views, _ in (train, test))
    pipeline = make_pipeline(StandardScaler(), model).fit(seen, train[1])
    return judged(pipeline.predict_proba(unseen), pipeline.classes_, test[1])


def judged(chances: np.ndarray, classes: np.ndarray, truth: np.ndarray) -> common.Outcome:
    """Accuracy, cross-entropy in nats, and the mean chance given to the answer, which should be near the accuracy."""
    chances = chances / chances.sum(axis=1, keepdims=True, dtype=float)
    return {
        "accuracy": np.mean(classes[chances.argmax(axis=1)] == truth),
        "log_loss": log_loss(truth, chances, labels=classes),
        "confidence": chances.max(axis=1).mean(),
    }


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("labels", __doc__, models=False), argv, seeds=5)
    if args.quick:
        common.say("The data is generated: three clusters. The figures say nothing about tumours or digits.")
    breast, (train, test) = tumours(args), digits(args)
    results = common.Results(args, *breast[0][0].values(), *train[0].values())
    logistic = LogisticRegression(max_iter=1000)

    run = functools.partial(results.run, data="breast_tcga")
    run(functools.partial(rival, logistic, *breast), model="logistic regression", seed=args.seed)
    for cls in (zoo.MultiViewHarmonium, zoo.RDBN):
        run(functools.partial(ours, cls, *breast, args.seed), model=cls.__name__, seed=args.seed)

    views, labels = train
    for seed in args.seeds:
        rng, known = np.random.default_rng(seed), np.zeros(len(labels), bool)
        for label in np.unique(labels):
            known[rng.choice(np.flatnonzero(labels == label), LABELS_OF_EACH_CLASS, replace=False)] = True
        alone, spreading = (views[known], labels[known]), LabelSpreading("knn", n_neighbors=10, alpha=0.9, max_iter=200)
        rows = {
            "logistic regression": functools.partial(rival, logistic, alone, test),
            "LabelSpreading": functools.partial(rival, spreading, (views, np.where(known, labels, -1)), test),
            "MultiViewHarmonium, labelled rows": functools.partial(ours, zoo.MultiViewHarmonium, alone, test, seed),
            "MultiViewHarmonium, all rows": functools.partial(
                ours, zoo.MultiViewHarmonium, (views, np.where(known, labels, np.nan)), test, seed
            ),
        }
        for name, measure in rows.items():
            results.run(measure, data="mfeat", model=name, seed=seed)
    print(results.summary("data", "model"))


if __name__ == "__main__":
    main()
