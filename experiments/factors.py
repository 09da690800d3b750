"""Readable factors: StructureAdaptingHarmonium beside MOFA+, on planted factors and on real studies.

The parts are planted factors, the same with shuffled views, three omics studies, a questionnaire, held-out prediction
with the time to fit, and the paper's synthetic signals. MOFA+ starts from 15 factors and drops those that explain under
2% of every view. It needs the benchmark extra. docs/explanation/results.md has the figures.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import benchmark
import common
import numpy as np
import pandas as pd
import peers
import synthetic
from peers import Tables
from scipy.optimize import linear_sum_assignment

from mvh import zoo

OURS = "StructureAdaptingHarmonium"
LEADING = 4
"""Stability is that of this many leading factors."""
WIDTHS = (400, 60, 15, 150, 30)

Fit = Callable[[Tables], Any]
"""Fits a model, which has `transform(views)`, to some views."""


def fits(args: argparse.Namespace, seed: int) -> dict[str, Fit]:
    found: dict[str, Fit] = {OURS: zoo.StructureAdaptingHarmonium(random_state=seed).fit}
    found |= {name: model.fit for name, model in common.user_models(args, seed).items()}
    if peers.has_mofa():
        found["MOFA+"] = lambda views: peers.Mofa(views, seed, 15, min_share=0.02)
    return found


def standardised(views: Tables) -> Tables:
    """Numbers in standard deviations. Yes/no columns stay as they are."""
    scaled = benchmark.standardised(views, views)[0]
    return {name: x if np.isin(x[~np.isnan(x)], (0, 1)).all() else scaled[name] for name, x in views.items()}


def correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The absolute correlation of each column of `a` with each of `b`, or 0 for a constant one."""
    a, b = ((x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-12) for x in (a, b))
    return np.abs(a.T @ b / len(a))


def matched(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of `a`, its correlation with its partner in `b` and that partner; or 0 and -1 if it has none."""
    r = correlations(a, b)
    rows, columns = linear_sum_assignment(-r)
    best, partners = np.zeros(a.shape[1]), np.full(a.shape[1], -1)
    best[rows], partners[rows] = r[rows, columns], columns
    return best, partners


def shares(factors: np.ndarray, views: Tables) -> np.ndarray:
    """(factors, views): the share of each view's variance that a regression on each factor alone explains."""
    by_view = []
    for x in views.values():
        seen = ~np.isnan(x)
        x = np.nan_to_num(x - np.nanmean(x, axis=0))
        variances = (factors**2).T @ seen - (factors.T @ seen) ** 2 / seen.sum(axis=0)
        by_view.append(np.sum((factors.T @ x) ** 2 / np.maximum(variances, 1e-12), axis=1) / np.sum(x**2))
    return np.transpose(by_view)


# Planted factors


def planted(n_views: int, seed: int, rows: int = 200) -> tuple[Tables, np.ndarray, np.ndarray]:
    """Views, their factors, and which views each touches: all, two pairs, and each alone. Half the loadings are 0."""
    rng = np.random.default_rng([seed, n_views])
    touches = np.vstack([np.ones(n_views), np.eye(n_views)[:2] + np.eye(n_views)[1:3], np.eye(n_views)]) > 0
    factors = rng.normal(size=(rows, len(touches)))
    views = {}
    for i, width in enumerate(WIDTHS[:n_views]):
        loadings = rng.normal(size=(len(touches), width)) * (rng.random((len(touches), width)) < 0.5)
        views[f"view {i}"] = factors @ (loadings * touches[:, [i]]) + 0.5 * rng.normal(size=(rows, width))
    return standardised(views), factors, touches


def recovery(fit: Fit, n_views: int, seed: int) -> dict[str, float]:
    views, truth, touches = planted(n_views, seed)
    factors = np.asarray(fit(views).transform(views))
    best, partners = matched(truth, factors)
    absent = shares(factors, views)[partners][~touches & (partners >= 0)[:, None]]
    rng = np.random.default_rng(seed)
    shuffled = {name: rng.permutation(x) for name, x in views.items()}
    model = fit(shuffled)
    links = shares(np.asarray(model.transform(shuffled)), shuffled) > 0.02
    return {
        "surplus factors": factors.shape[1] - truth.shape[1],
        "worst correlation": best.min(),
        "largest share where absent": absent.max(initial=0),
        "shared factors when shuffled": np.sum(np.asarray(getattr(model, "structure_", links)).sum(axis=1) > 1),
    }


# Real studies


def studies(args: argparse.Namespace) -> Iterator[tuple[str, Tables, np.ndarray | None]]:
    """Each study's name and views, and a yes/no trait: the mice's genotype, or the patients' IGHV status."""
    if args.quick:
        views, factors, _ = planted(3, 0, rows=40)
        yield "generated", views, 1.0 * (factors[:, 0] > 0)
        return
    found = np.load(common.find_data(args, "nutrimouse.npz"))
    yield "nutrimouse", {name: found[name] for name in ("gene", "lipid")}, pd.factorize(found["genotype"])[0]
    found = np.load(common.find_data(args, "brca_jive.npz"))
    yield "brca_jive", {name: found[name] for name in ("expression", "methylation", "mirna")}, None
    tables = {n: pd.read_csv(common.find_data(args, f"cll/cll_{n}.csv"), index_col=0).T for n in ("drugs", "mutations")}
    status = pd.read_csv(common.find_data(args, "cll/metadata.txt"), sep="\t", index_col=0)["IGHV"]
    trait = status[tables["drugs"].index].to_numpy(float)
    yield "CLL", {name: x.to_numpy(float) for name, x in tables.items()}, trait
    tables["mutations"] = tables["mutations"].drop(columns="IGHV")
    yield "CLL without its IGHV column", {name: x.to_numpy(float) for name, x in tables.items()}, trait


def readability(fit: Fit, views: Tables, trait: np.ndarray | None, seed: int) -> dict[str, float]:
    views = standardised(views)
    start = time.perf_counter()
    model = fit(views)
    out = {"fit wall seconds": time.perf_counter() - start}
    factors = np.asarray(model.transform(views))
    explained = shares(factors, views)
    out |= {"factors": factors.shape[1], "largest sum of shares": explained.sum(axis=0).max()}
    kept = np.random.default_rng(seed).permutation(len(factors))[: round(0.9 * len(factors))]
    leading = factors[:, np.argsort(-explained.sum(axis=1))[:LEADING]]
    out["stability"] = matched(leading, np.asarray(fit(benchmark.rows_of(views, kept)).transform(views)))[0].min()
    if trait is not None:
        out["trait"] = correlations(factors[~np.isnan(trait)], trait[~np.isnan(trait), None]).max()
    return out


def prediction(fit: Fit, views: Tables, seed: int) -> dict[str, float]:
    train, test = benchmark.standardised(*benchmark.quarter(views, 3 + seed))
    start = time.perf_counter()
    model = fit(train)
    seconds = time.perf_counter() - start

    def predict(view: str) -> np.ndarray:
        if isinstance(model, peers.Mofa):
            return model.predict(test | {view: test[view] * np.nan})[view]
        return model.predict(test, view)

    errors = [benchmark.rmse(predict(view) - x) for view, x in test.items()]
    return {"each view from the others": float(np.mean(errors)), "fit wall seconds": seconds}


def scales(fit: Fit, table: pd.DataFrame) -> dict[str, float]:
    """How many of the questionnaire's items have their largest correlation with the factor of their own scale."""
    items = table.filter(regex=r"^[ACENO]\d$")
    views = standardised({"items": items.to_numpy(float)})
    factors = np.asarray(fit(views).transform(views))
    strongest = correlations(np.nan_to_num(views["items"]), factors).argmax(axis=1)
    counts = pd.crosstab(items.columns.str[0], strongest).to_numpy()
    return {"factors": factors.shape[1], "items with their scale": counts[linear_sum_assignment(-counts)].sum()}


def signals(model: Any, seed: int, quick: bool) -> dict[str, float]:
    return {name: r for name, r in synthetic.measure(model, seed, quick).items() if name in synthetic.SIGNALS}


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("factors", __doc__), argv, seeds=3)
    results = common.Results(args)
    real = list(studies(args))
    to_predict = {name: views for name, views, _ in real[:3]}
    if not args.quick:
        found = np.load(common.find_data(args, "mfeat.npz"))
        to_predict["mfeat"] = {name: found[name] for name in benchmark.MFEAT}
    for seed in args.seeds:
        for label, fit in fits(args, seed).items():
            run = functools.partial(results.run, model=label, seed=seed)
            for n_views in (3,) if args.quick else (3, 4, 5):
                run(functools.partial(recovery, fit, n_views, seed), part="planted", data=f"{n_views} views")
            for name, views, trait in real:
                run(functools.partial(readability, fit, views, trait, seed), part="factors", data=name)
            for name, views in to_predict.items():
                run(functools.partial(prediction, fit, views, seed), part="prediction", data=name)
            if not args.quick and seed == args.seed:
                table = pd.read_csv(common.find_data(args, "bfi.csv"), index_col=0)
                run(functools.partial(scales, fit, table), part="scales", data="bfi")
    for seed in range(args.seed, args.seed + (1 if args.quick else 20)):
        model = synthetic.models(args.quick)["default", "multi-view harmonium"]
        measure = functools.partial(signals, model, seed, args.quick)
        results.run(measure, model="MultiViewHarmonium", seed=seed, part="signals", data="synthetic")
    for part in results.table.get("part", pd.Series()).unique():
        print(results.summary("data", "model", part=part), end="\n\n")


if __name__ == "__main__":
    main()
