"""Multinomial and Poisson views on held-out CITE-seq cells: each assay's counts, predicted from the other's.

No model is told a held-out cell's depth, so each prediction is turned into shares. The measure is the mean over cells
of minus the log share of a counted molecule, in nats. "Thinned" keeps a tenth of the molecules of the assay that is
given, as a shallower run would. Writes results.csv.
"""

import functools
from pathlib import Path
from typing import Any

import common
import numpy as np

from mvh import zoo

FILE = "citeseq.npz"
GENES = 500
"""The most abundant in the training cells."""

Counts = dict[str, np.ndarray]


def cells(path: Path | None, seed: int) -> tuple[Counts, Counts]:
    """Three quarters to train on, and the rest. With no file, two kinds of cell at depths from 30 to 30,000."""
    rng = np.random.default_rng(seed)
    if path is None:
        kind, depths = rng.integers(2, size=120), np.geomspace(30, 30_000, 120).astype(int)
        views = {
            n: rng.multinomial(rng.permutation(depths), rng.dirichlet(np.ones(8), 2)[kind]) for n in ("rna", "adt")
        }
    else:
        with np.load(path) as found:
            views = {name: found[name].astype(int) for name in ("rna", "adt")}
    test, train = np.split(rng.permutation(len(views["rna"])), [len(views["rna"]) // 4])
    views["rna"] = views["rna"][:, np.argsort(-views["rna"][train].sum(axis=0), kind="stable")[:GENES]]
    return {name: x[train] for name, x in views.items()}, {name: x[test] for name, x in views.items()}


def models(seed: int) -> dict[str, Any]:
    """Every setting but the family is the default."""
    found: dict[str, Any] = {"independent columns": zoo.MeanBaseline(families="poisson")}
    for family in ("poisson", "multinomial"):
        found[f"harmonium, {family}"] = zoo.MultiViewHarmonium(families=family, random_state=seed)
    return found | {"replicated softmax": zoo.RBM(families="multinomial", random_state=seed)}


def surprise(counts: np.ndarray, predicted: np.ndarray) -> float:
    """Nats per molecule, averaged over the cells that have any."""
    shares, totals = np.maximum(predicted / predicted.sum(axis=1, keepdims=True), 1e-9), counts.sum(axis=1)
    return float(np.mean(-np.sum(counts * np.log(shares), axis=1)[totals > 0] / totals[totals > 0]))


def measure(model: Any, train: Counts, test: Counts, seed: int) -> dict[str, float]:
    """Fit, and predict each assay from the other."""
    model.fit(train)
    rng, found = np.random.default_rng(seed), {}
    for target, given in ("adt", "rna"), ("rna", "adt"):
        for suffix, x in ("", test[given]), (", thinned", rng.binomial(test[given], 0.1)):
            found[target + suffix] = surprise(test[target], model.predict({given: x}, target))
    return found


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("counts", __doc__), argv, seeds=3)
    path = None if args.quick else common.find_data(args, FILE)
    results = common.Results(args, *cells(path, 0)[0].values())
    for seed in args.seeds:
        for name, model in (models(seed) | common.user_models(args, seed, families="multinomial")).items():
            if args.quick and isinstance(model, zoo.RBM):
                model.set_params(n_hidden=4, epochs=50)
            results.run(functools.partial(measure, model, *cells(path, seed), seed), model=name, seed=seed)
    print(results.summary("model"))


if __name__ == "__main__":
    main()
