"""Table 1 of Kang and Choi (2011): given a picture of an airplane, draw the car at the same pose and lighting.

Reads smallnorb.npz, or the official smallNORB files. Writes results.csv and cars.png.
"""

import argparse
from pathlib import Path
from typing import Any

import common
import numpy as np
import optax
import rivals
from matplotlib.figure import Figure
from sklearn.base import clone

import mvh
from mvh import datasets, evaluation, zoo

PICTURES = 10
HOW = (
    "For the paper's own toys, give --data the dat, cat and info files of smallNORB's training split from"
    " https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/ and keep their names."
)


def load(args: argparse.Namespace) -> tuple[mvh.Views, mvh.Views]:
    """Training and test pairs, with pixels in [0, 1]."""
    if args.quick:
        common.say("The data is generated: blobs of two shapes. The figures say nothing about smallNORB.")
        views = blobs(160)
        return views[:120], views[120:]
    path = common.find_data(
        args, "smallnorb.npz", "**/smallnorb-*-training-dat.mat*", "**/smallnorb-*-dat.mat*", how=HOW
    )
    if path.suffix != ".npz":
        return split_originals(path)
    common.say(
        f"Read {path}, a prepared file: its toys may not be the paper's, which are the official training split's."
    )
    with np.load(path) as file:
        views = mvh.Views({name: file[name].reshape(len(file[name]), -1) / 255 for name in ("airplane", "car")})
        return views[file["train"]], views[file["test"]]


def split_originals(path: Path) -> tuple[mvh.Views, mvh.Views]:
    """The paper's 1,200 and 3,600 pairs at random; or a quarter and the rest, if there are fewer."""
    split = "training" if "-training-" in path.name else "testing"
    common.say(
        f"Read the official {split} split in {path.parent}." + " The paper used the other." * (split == "testing")
    )
    views = datasets.load_smallnorb(path.parent, split=split)[0]
    rows = np.random.default_rng(0).permutation(views.shape[0])[:4800]
    return views[rows[: len(rows) // 4]], views[rows[len(rows) // 4 :]]


def blobs(n: int) -> mvh.Views:
    """Pictures of 4 x 4 pixels: a wide blob and a tall one, in the same place and the same light."""
    rng = np.random.default_rng(0)
    x, y, light = rng.uniform([1, 1, 0.5], [2, 2, 1], (n, 3)).T[..., None]
    row, column = np.indices((4, 4)).reshape(2, -1)
    shapes = {"airplane": (4, 1), "car": (1, 3)}
    clean = {name: light * np.exp(-((column - x) ** 2) / a - (row - y) ** 2 / b) for name, (a, b) in shapes.items()}
    return mvh.Views({name: image + rng.normal(0, 0.02, image.shape) for name, image in clean.items()})


def warmed_up(rate: float) -> optax.GradientTransformation:
    """SGD whose rate rises from 0 over 120 steps. At the full rate from the start, about half of all seeds diverge."""
    return optax.sgd(optax.linear_schedule(0, rate, 120))


def paper_models(pixels: int, quick: bool) -> tuple[zoo.RDBN, dict[str, zoo.DeepMultiWingHarmonium]]:
    """The paper's deepest RDBN, and its MWH for each number of layers, counting the visible one."""
    shared, private = (8, 2) if quick else (800, 200)
    families = ("noisy_relu", "bernoulli", "bernoulli")[: 2 if quick else 3]
    recipe = rivals.paper_recipe(0.001, 2 if quick else 200, mvh.Gaussian(pixels, learn_variance=False))
    recipe |= {"optimizer": warmed_up(0.001), "learning_rate": None}
    wings = {
        f"{depth + 1}-layer MWH": zoo.DeepMultiWingHarmonium(shared + private, hidden_family=families[:depth], **recipe)
        for depth in range(1, len(families) + 1)
    }
    # At the paper's rate this one diverges.
    wings["2-layer MWH at half rate"] = clone(wings["2-layer MWH"]).set_params(optimizer=warmed_up(0.0005))
    return zoo.RDBN(shared, private, hidden_family=families, **recipe), wings


def measure(model: Any, test: mvh.Views) -> common.Outcome:
    """The paper's RMSE, and the first few cars."""
    cars = model.predict({"airplane": test["airplane"]}, "car")
    return {"rmse": np.sqrt(np.mean((cars - test["car"]) ** 2)), "cars": cars[:PICTURES]}


def draw(results: common.Results, test: mvh.Views, seed: int) -> None:
    """A row of pictures for the input, the truth and each model."""
    rows = {"input": test["airplane"], "truth": test["car"]}
    rows |= {label: arrays["cars"] for label, arrays in rivals.kept_arrays(results, seed).items()}
    figure = Figure(figsize=(10, 0.6 * len(rows)), layout="constrained")
    evaluation.plot_images(rows, n=PICTURES, ax=figure.subplots())
    figure.savefig(results.out / "cars.png", dpi=120)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("norb", __doc__), argv)
    train, test = load(args)
    results = common.Results(args, *train.values(), *test.values())
    for seed in args.seeds:
        runs = rivals.Runs(results, train, test, measure, seed, args.quick)
        runs.own(common.user_models(args, seed))
        runs.baselines()
        runs.paper(*paper_models(train["car"].shape[1], args.quick))
        runs.gplvms()
        runs.defaults()
    draw(results, test, args.seed)
    print(results.summary("recipe", "model"))


if __name__ == "__main__":
    main()
