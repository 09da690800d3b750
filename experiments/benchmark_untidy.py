"""The benchmark's parts whose columns are not plain numbers: mixed tables, raw counts, and binary density estimation.

`benchmark.py` runs them, and puts their rows in its table.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import common
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from mvh import zoo

Cells = dict[str, np.ndarray]
"""`rna` and `adt` counts, with NaN for an assay that a cell lacks, and the cells' `cell_type` and `batch`."""

Z90 = 1.645
"""A nominal 90% interval reaches this many standard deviations to each side of the mean."""
NEIGHBOURS = 15
ABSENT = ("cd14", "cd19", "cd4.1", "cd8")
"""The antibodies that are removed from one batch: the markers of the four commonest lineages."""
COUNTS = {"rna": "negative_binomial", "adt": "negative_binomial"}


# Mixed tables


def mixed_tables(args: argparse.Namespace) -> Iterator[tuple[str, pd.DataFrame]]:
    if args.quick:
        x = np.random.default_rng(0).normal(size=(80, 2))
        yield "generated table", pd.DataFrame({"x": x[:, 0], "y": x.sum(axis=1), "sign": np.where(x[:, 0] > 0, *"+-")})
        return
    yield "credit", pd.read_csv(common.find_data(args, "credit.csv"), index_col=0).sample(2500, random_state=0)
    yield "bfi", pd.read_csv(common.find_data(args, "bfi.csv"), index_col=0)


def imputation(model: Any, table: pd.DataFrame) -> dict[str, float]:
    """Hide a fifth of the cells, fit on the rest, and fill them in. Each measure is a mean over columns."""
    hidden = np.random.default_rng(0).random(table.shape) < 0.2
    given, scored = {"table": table.mask(hidden)}, hidden & table.notna()
    filled, std = (part["table"] for part in model.fit(given).impute(given, return_std=True))
    numbers, classes = table.select_dtypes("number").columns, table.select_dtypes(exclude="number").columns
    errors = (filled[numbers].astype(float) - table[numbers])[scored]
    coverage = (errors.abs() <= Z90 * std[numbers]).astype(float)[scored].mean()
    found = {"numbers, RMSE": ((errors**2).mean() ** 0.5 / table[numbers].std()).mean(), "coverage": coverage.mean()}
    found |= {"lowest coverage of a column": coverage.min(), "highest coverage of a column": coverage.max()}
    if len(classes):
        wrong = filled[classes].astype(object) != table[classes].astype(object)
        found["classes, error rate"] = wrong.astype(float)[scored].mean().mean()
    return found


def run_mixed(args: argparse.Namespace, results: common.Results) -> None:
    for name, table in mixed_tables(args):
        trees = functools.partial(imputation, zoo.BoostedTreesBaseline(random_state=args.seed), table)
        results.run(trees, data=name, model="boosted trees", seed=args.seed)
        for seed in args.seeds:
            for label, model in (
                {"Harmonium": zoo.Harmonium(random_state=seed)} | common.user_models(args, seed)
            ).items():
                results.run(functools.partial(imputation, model, table), data=name, model=label, seed=seed)


# Counts


def generated_cells() -> Cells:
    """Two cell types in two batches, at uneven depths."""
    rng, kind, batch = np.random.default_rng(0), np.arange(120) % 2, np.arange(120) // 60
    depth = rng.lognormal(3, 0.3, (120, 1))
    counts = {name: 1.0 * rng.poisson(depth * rng.gamma(2, size=(2, n))[kind]) for name, n in (("rna", 12), ("adt", 6))}
    return counts | {"cell_type": kind, "batch": batch.astype(str), "adt_names": np.array([*ABSENT, "a", "b"])}


def log_normalised(counts: np.ndarray) -> np.ndarray:
    return np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True).clip(1))


def components(train: np.ndarray, counts: np.ndarray, n: int) -> np.ndarray:
    """The leading `n` principal components of log-normalised counts."""
    return PCA(min(n, train.shape[1]), random_state=0).fit(log_normalised(train)).transform(log_normalised(counts))


def ridge_on_components(train: list[np.ndarray], targets: np.ndarray, test: list[np.ndarray]) -> np.ndarray:
    """Counts predicted on the log scale, from 50 components and the log total of each assay that is given."""

    def inputs(assays: list[np.ndarray]) -> np.ndarray:
        return np.hstack(
            [np.c_[components(a, x, 50), np.log1p(x.sum(axis=1))] for a, x in zip(train, assays, strict=True)]
        )

    return np.expm1(RidgeCV(np.logspace(-2, 5, 15)).fit(inputs(train), np.log1p(targets)).predict(inputs(test)))


def count_scores(truth: np.ndarray, mean: np.ndarray, std: np.ndarray | None = None) -> dict[str, float]:
    """The mean over columns of the correlation of log1p values, and the coverage of 90% intervals."""
    correlations = pd.DataFrame(np.log1p(mean.clip(0))).corrwith(pd.DataFrame(np.log1p(truth)))
    coverage = {} if std is None else {"coverage": float(np.mean(np.abs(mean - truth) <= Z90 * std))}
    return {"correlation": correlations.mean()} | coverage


def protein_from_rna(model: Any, cells: Cells) -> dict[str, float]:
    """Test cells have `index % 4 == 3`. No model means ridge."""
    rna, adt, test = cells["rna"].astype(float), cells["adt"].astype(float), np.arange(len(cells["rna"])) % 4 == 3
    if model is None:
        return count_scores(adt[test], ridge_on_components([rna[~test]], adt[~test], [rna[test]]))
    model.fit({"rna": rna[~test], "adt": adt[~test]})
    return count_scores(adt[test], *model.predict({"rna": rna[test]}, "adt", return_std=True))


def views_of(cells: Cells, model: Any) -> Cells:
    return {name: cells[name] for name in (*COUNTS, *(getattr(model, "covariates", None) or ()))}


def neighbourhoods(model: Any, cells: Cells) -> dict[str, float]:
    """Among cells with RNA: cell types by their neighbours in the features, and neighbours from other batches.

    No model means 20 components of log-normalised RNA.
    """
    rows = ~np.isnan(cells["rna"]).all(axis=1)
    if model is None:
        features = components(cells["rna"][rows], cells["rna"][rows], 20)
    else:
        features = model.fit(views_of(cells, model)).transform(views_of(cells, model))[rows]
    batch, nearest = cells["batch"][rows], NearestNeighbors(n_neighbors=NEIGHBOURS).fit(features).kneighbors()[1]
    accuracy = cross_val_score(KNeighborsClassifier(NEIGHBOURS), features, cells["cell_type"][rows]).mean()
    return {"cell type accuracy": accuracy, "neighbours from other batches": np.mean(batch[nearest] != batch[:, None])}


def absent_antibodies(model: Any, cells: Cells) -> dict[str, float]:
    """Remove some antibodies from the last batch that has both assays, and impute them. No model means ridge."""
    rna, adt, absent = cells["rna"], cells["adt"], np.isin(cells["adt_names"], ABSENT)
    paired = ~np.isnan(rna).all(axis=1) & ~np.isnan(adt).all(axis=1)
    test = cells["batch"] == cells["batch"][paired][-1]
    truth = adt[test][:, absent]
    if model is None:
        known, new = ([rna[rows], adt[rows][:, ~absent]] for rows in (paired & ~test, test))
        return count_scores(truth, ridge_on_components(known, adt[paired & ~test][:, absent], new))
    views = views_of(cells | {"adt": np.where(np.outer(test, absent), np.nan, adt)}, model)
    return count_scores(truth, *(x["adt"][test][:, absent] for x in model.fit(views).impute(views, return_std=True)))


def run_counts(args: argparse.Namespace, results: common.Results) -> None:
    reap, mosaic = (
        generated_cells() if args.quick else dict(np.load(common.find_data(args, f"{name}.npz")))
        for name in ("reap_pbmc", "cite_mosaic")
    )
    tasks = {
        "reap_pbmc": (protein_from_rna, reap, "ridge"),
        "cite_mosaic": (neighbourhoods, mosaic, "PCA"),
        "cite_mosaic, absent antibodies": (absent_antibodies, mosaic, "ridge"),
    }
    for name, (measure, cells, peer) in tasks.items():
        results.run(functools.partial(measure, None, cells), data=name, model=peer, seed=args.seed)
        for seed in args.seeds:
            ours = functools.partial(zoo.MultiViewHarmonium, families=COUNTS, random_state=seed)
            models = {"MultiViewHarmonium": ours()} | common.user_models(args, seed, families=COUNTS)
            if measure is neighbourhoods:
                models["with covariates"] = ours(covariates=["batch"])
            for label, model in models.items():
                results.run(functools.partial(measure, model, cells), data=name, model=label, seed=seed)


# Density


def binary_sets(args: argparse.Namespace) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Name, training rows and test rows, in the standard splits."""
    if args.quick:
        rng = np.random.default_rng(0)
        rows = (rng.random((3, 12)) < 0.5)[rng.integers(3, size=300)] ^ (rng.random((300, 12)) < 0.1)
        yield "generated bits", rows[:200], rows[200:]
        return
    for name in ("plants", "jester", "dna", "mushrooms"):
        with np.load(common.find_data(args, f"binary_density{'_more' * (name != 'mushrooms')}.npz")) as found:
            yield name, found[f"{name}_train"], found[f"{name}_test"]


def log_likelihood(model: Any, train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    return {"test log-likelihood": model.fit({"v": train}).score_samples({"v": test}).mean()}


def run_density(args: argparse.Namespace, results: common.Results) -> None:
    for seed in args.seeds:
        for name, train, test in binary_sets(args):
            models = {"ContinuousMixture": zoo.ContinuousMixture(random_state=seed, epochs=5 if args.quick else None)}
            for label, model in (models | common.user_models(args, seed)).items():
                results.run(functools.partial(log_likelihood, model, train, test), data=name, model=label, seed=seed)
