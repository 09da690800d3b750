"""Class and yes/no columns from numbers, with no target, beside logistic regression and the class shares.

Each data set is split in half at random. docs/explanation/results.md has the figures.
"""

import argparse
import functools
from collections.abc import Iterator

import common
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from mvh import zoo


def tables(args: argparse.Namespace) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Name, complete numeric columns, and class columns."""
    if args.quick:
        numbers = np.random.default_rng(0).normal(size=(120, 4))
        yield "generated", pd.DataFrame(numbers[:, 1:]), pd.DataFrame(numbers[:, :3].argmax(axis=1))
        return
    credit = pd.read_csv(common.find_data(args, "credit.csv"), index_col=0).dropna()
    yield "credit", credit.select_dtypes("number"), credit.select_dtypes(exclude="number")
    bfi = pd.read_csv(common.find_data(args, "bfi.csv"), index_col=0).dropna()
    yield "bfi", bfi.drop(columns=["gender", "education"]), bfi[["gender", "education"]]
    found = np.load(common.find_data(args, "emotions.npz"))
    x, y = (pd.DataFrame(np.r_[found[f"train_{part}"], found[f"test_{part}"]]) for part in "xy")
    yield "emotions", x, y
    found = np.load(common.find_data(args, "mfeat.npz"))
    yield "mfeat", pd.DataFrame(np.c_[found["zer"], found["mor"]]), pd.DataFrame(found["label"])
    found = np.load(common.find_data(args, "breast_tcga.npz"))
    x, y = (pd.DataFrame(np.r_[found[f"train_{part}"], found[f"test_{part}"]]) for part in ("mrna", "subtype"))
    yield "breast_tcga", x, y


def measure(numbers: pd.DataFrame, classes: pd.DataFrame, seed: int) -> dict[str, float]:
    """The mean log-loss over the class columns, and our greatest excess over each peer in any one of them."""
    train = np.random.default_rng(seed).permutation(len(numbers)) < len(numbers) // 2
    classes, standard = classes.astype("category"), (numbers - numbers[train].mean()) / numbers[train].std()
    model = zoo.MultiViewHarmonium(random_state=seed).fit({"numbers": numbers[train], "classes": classes[train]})
    ours, losses = model.predict_proba({"numbers": numbers[~train]}, "classes"), []
    for name, column in classes.items():
        codes, labels = column.cat.codes, range(len(column.cat.categories))
        peer = LogisticRegression(max_iter=1000).fit(standard[train], codes[train])
        logistic = np.full((len(ours), len(labels)), 1 / len(codes))  # For a class that training lacks.
        logistic[:, peer.classes_] = peer.predict_proba(standard[~train])
        shares = np.tile(np.bincount(codes[train], minlength=len(labels)) + 0.5, (len(logistic), 1))
        guesses = np.asarray(ours if classes.shape[1] == 1 else ours[name]), logistic, shares
        losses.append([log_loss(codes[~train], p / p.sum(axis=1, keepdims=True), labels=labels) for p in guesses])
    table = pd.DataFrame(losses, columns=["ours", "logistic", "shares"])
    worst = {f"most over {peer}": (table["ours"] - table[peer]).max() for peer in ("logistic", "shares")}
    return table.mean().to_dict() | worst


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("classes", __doc__, models=False), argv, seeds=3)
    results = common.Results(args)
    for name, numbers, classes in tables(args):
        for seed in args.seeds:
            results.run(functools.partial(measure, numbers, classes, seed), data=name, seed=seed)
    print(results.summary("data"))


if __name__ == "__main__":
    main()
