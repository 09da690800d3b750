"""Each of five more models, with no settings, on a task that suits it and beside the baselines.

  tags    MultimodalDBM ranks the tags of a Corel5k photo, on the split of annotation.py
  moves   GatedHarmonium says how a digit moved between two pictures
  gaps    SpikeSlabHarmonium fills gaps in Corel5k's colour autocorrelograms
  digits  ConvolutionalHarmonium reads mfeat's 16 x 15 pictures, on the split of benchmark.py
  wings   MultiWingHarmonium predicts mfeat's pix and fou from each other, on that split

Choose among them with --only. docs/explanation/results.md has the figures.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import annotation
import benchmark
import common
import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits

import mvh
from mvh import zoo

MOVES = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1)]
COPIES = 5
"""How many pairs of pictures are made from each digit."""
PER_TASK = zoo.MeanBaseline(), zoo.RidgeBaseline(), zoo.NeighborsBaseline(), zoo.KernelRidgeBaseline()


class Task(NamedTuple):
    """Training and test rows, and how to judge a fitted model on the latter."""

    train: Any
    test: Any
    measure: Callable[[Any, Any], common.Outcome]
    target: str | None = None


def accuracy(model: Any, test: Any) -> common.Outcome:
    return {"accuracy": np.mean(model.predict(test) == test[model.target])}


def tags(args: argparse.Namespace) -> Task:
    def measure(model: Any, test: mvh.Views) -> common.Outcome:
        return {"average_precision": annotation.measure(model, test)["average_precision"]}

    return Task(*annotation.load(args), measure)


def moves(args: argparse.Namespace) -> Task:
    """Each digit starts anywhere on a torus and moves by at most a pixel, so neither picture alone says how."""
    rng, digits = np.random.default_rng(0), load_digits().images[: 200 if args.quick else None]

    def pairs(pictures: np.ndarray) -> dict[str, np.ndarray]:
        before = np.stack([np.roll(x, rng.integers(8, size=2), (0, 1)) for x in pictures])
        chosen = rng.integers(len(MOVES), size=len(pictures))
        after = np.stack([np.roll(x, MOVES[i], (0, 1)) for x, i in zip(before, chosen, strict=True)])
        return {"before": before, "after": after, "move": np.array([f"{d:+}{r:+}" for d, r in MOVES])[chosen]}

    train, test = (np.tile(part["digit"], (COPIES, 1, 1)) for part in benchmark.quarter({"digit": digits}, 3))
    return Task(pairs(train), pairs(test), accuracy, "move")


def gaps(args: argparse.Namespace) -> Task:
    """The error is in training deviations, over 30% of the test entries."""
    train, test = benchmark.standardised(*({"image": part["image"]} for part in annotation.load(args)))
    mask = {"image": np.random.default_rng(0).random(test["image"].shape) < 0.3}

    def measure(model: Any, test: Any) -> common.Outcome:
        return {"rmse": benchmark.rmse(benchmark.gap_errors(model.impute(benchmark.hidden(test, mask)), test, mask))}

    return Task(train, test, measure)


def digits(args: argparse.Namespace) -> Task:
    if args.quick:
        pictures, labels = (part[:200] for part in load_digits(return_X_y=True))
    else:
        with np.load(common.find_data(args, "mfeat.npz")) as file:
            pictures, labels = file["pix"].astype(float), file["label"]
    views = {"picture": pictures.reshape(-1, *(8, 8) if args.quick else (16, 15)), "digit": labels.astype(str)}
    return Task(*benchmark.quarter(views, 3), accuracy, "digit")


def wings(args: argparse.Namespace) -> Task:
    """The error is in training deviations, and is the mean of the two directions."""
    if args.quick:
        views = benchmark.factor_data(80, {"pix": 4, "fou": 3}, np.ones(2), 0)
    else:
        with np.load(common.find_data(args, "mfeat.npz")) as file:
            views = {name: file[name] for name in ("pix", "fou")}

    def measure(model: Any, test: Any) -> common.Outcome:
        errors = [model.predict({a: test[a]}, b) - test[b] for a, b in itertools.permutations(test)]
        return {"rmse": np.mean(list(map(benchmark.rmse, errors)))}

    return Task(*benchmark.standardised(*benchmark.quarter(views, 3)), measure)


MODELS = {
    tags: (zoo.MultimodalDBM(), *PER_TASK),
    moves: (zoo.GatedHarmonium(), *PER_TASK),
    gaps: (zoo.SpikeSlabHarmonium(), zoo.MeanBaseline(), zoo.LinearGaussian(), zoo.NeighborsBaseline()),
    digits: (zoo.ConvolutionalHarmonium(), *PER_TASK),
    wings: (zoo.MultiWingHarmonium(), *PER_TASK),
}


def outcome(model: Any, task: Task, seed: int, quick: bool, checkpoint: Path) -> common.Outcome:
    model = clone(model).set_params(target=task.target, random_state=seed)
    if isinstance(model, mvh.EnergyModel):
        brief = {"trainer": mvh.MultiPrediction(sweeps=4), "epochs": 60} if quick else {}
        model.set_params(checkpoint=checkpoint, **brief)
    return task.measure(model.fit(task.train), task.test)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("variants", __doc__, models=False), argv)
    tasks = {make: make(args) for make in MODELS}
    results = common.Results(args, *tasks[tags].train.values(), tasks[digits].train["picture"])
    for seed in args.seeds:
        for make, task in tasks.items():
            for model in MODELS[make]:
                key = {"task": make.__name__, "model": type(model).__name__, "seed": seed}
                checkpoint = results.file(".checkpoint", **key)
                results.run(functools.partial(outcome, model, task, seed, args.quick, checkpoint), **key)
    print(results.summary("task", "model"))


if __name__ == "__main__":
    main()
