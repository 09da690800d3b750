"""One default fit against learners tuned for each task, and against other people's tools, as data sets by methods.

The parts are mfeat (five tasks, gaps, intervals, samples, time), each view from the others on more numeric sets, pure
noise, mixed tables, raw counts, and binary density. Choose among them with --only, which matches "DATA MODEL SEED".
docs/explanation/results.md has the figures.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import benchmark_untidy
import common
import likelihood
import numpy as np
import pandas as pd
import peers
from peers import Tables
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeCV
from sklearn.metrics import normalized_mutual_info_score

from mvh import zoo

MFEAT = ("fou", "fac", "kar", "pix", "zer", "mor")
TASKS = ((["pix"], "fou"), (["fou"], "pix"), (["zer"], "pix"), (["mor"], "pix"), (["fou", "zer", "mor"], "pix"))
FACTORS = 20
PEERS = {"MOFA+": peers.Mofa, "cca-zoo MCCA": peers.Mcca, "scikit-learn Ledoit-Wolf": peers.ShrunkGaussian}


def rows_of(views: Tables, rows: np.ndarray) -> Tables:
    return {name: x[rows] for name, x in views.items()}


def quarter(views: Tables, which: int) -> tuple[Tables, Tables]:
    """Training and test rows. The test rows have `index % 4 == which`."""
    test = np.arange(len(next(iter(views.values())))) % 4 == which % 4
    return rows_of(views, ~test), rows_of(views, test)


def standardised(train: Tables, test: Tables) -> tuple[Tables, Tables]:
    """Both in units of the training columns, without those that don't vary."""
    out: tuple[Tables, Tables] = {}, {}
    for name, x in train.items():
        with warnings.catch_warnings(action="ignore"):  # about empty columns
            mean, deviation = np.nanmean(x, axis=0, dtype=float), np.nanstd(x, axis=0, dtype=float)
        varies = deviation > 1e-12
        for part, values in zip(out, (x, test[name]), strict=True):
            part[name] = (values[:, varies] - mean[varies]) / deviation[varies]
    return out


def rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.nanmean(errors**2)))


def factor_data(rows: int, widths: dict[str, int], strengths: np.ndarray, seed: int) -> Tables:
    """Shared factors of these strengths, four private ones a view, and uneven noise."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(rows, len(strengths))) * strengths
    latents = {name: np.hstack([shared, 0.7 * rng.normal(size=(rows, 4))]) for name in widths}
    return {
        name: latents[name] @ rng.normal(size=(len(strengths) + 4, n))
        + rng.normal(size=(rows, n)) * rng.uniform(1, 2, n)
        for name, n in widths.items()
    }


# mfeat


def mfeat_masks(test: Tables) -> dict[str, Tables]:
    """What each measure hides, view by view."""
    n, widths = len(test["fou"]), [x.shape[1] for x in test.values()]
    entries = np.split(np.random.default_rng(0).random((n, sum(widths))) < 0.3, np.cumsum(widths)[:-1], axis=1)
    views = np.random.default_rng(1).random((n, len(test))) < 0.5
    views[views.all(axis=1), 0] = False
    whole = [np.repeat(views[:, [i]], width, axis=1) for i, width in enumerate(widths)]
    return {"entries": dict(zip(test, entries, strict=True)), "views": dict(zip(test, whole, strict=True))}


def hidden(test: Tables, mask: Tables) -> Tables:
    return {name: np.where(mask[name], np.nan, x) for name, x in test.items()}


def task_errors(predict: Callable[[Tables, str], np.ndarray], test: Tables) -> dict[str, float]:
    out = {
        f"{','.join(given)} to {view}": rmse(predict({n: test[n] for n in given}, view) - test[view])
        for given, view in TASKS
    }
    return out | {"mean of five": float(np.mean(list(out.values())))}


def five_tasks(model: Any, train: Tables, test: Tables) -> dict[str, float]:
    return task_errors(model.fit(train).predict, test)


def gap_errors(filled: Tables, test: Tables, mask: Tables) -> np.ndarray:
    return np.concatenate([(filled[name] - x)[mask[name]] for name, x in test.items()])


def nmi(features: np.ndarray, labels: np.ndarray) -> float:
    clusters = KMeans(len(set(labels)), n_init=10, random_state=0).fit_predict(features)
    return normalized_mutual_info_score(labels, clusters)


def ours_on_mfeat(train: Tables, test: Tables, labels: np.ndarray, seed: int) -> dict[str, float]:
    start = time.perf_counter()
    model = zoo.MultiViewHarmonium(random_state=seed).fit(train)
    out = {"fit wall seconds": time.perf_counter() - start}
    model.predict(test, "pix")
    out["with first prediction"] = time.perf_counter() - start

    def errors() -> dict[str, float]:
        found = task_errors(model.predict, test)
        for name, mask in mfeat_masks(test).items():
            filled, std = model.impute(hidden(test, mask), return_std=True)
            error, spread = gap_errors(filled, test, mask), np.concatenate([std[view][mask[view]] for view in test])
            found |= {name: rmse(error), f"{name} coverage": float(np.mean(np.abs(error) <= 1.645 * spread))}
        return found

    out |= (usual := errors())
    shared = model.transform(test)[:, [name.startswith("shared") for name in model.get_feature_names_out()]]
    out |= {"NMI": nmi(shared[:, :FACTORS], labels), "NMI of all shared": nmi(shared, labels)}
    samples = np.hstack(list(model.sample(10_000).values()))
    out["largest error of a sample mean"] = np.abs(samples.mean(axis=0)).max()
    for q in (0, 50, 100):
        out[f"sample deviation, percentile {q}"] = np.percentile(samples.std(axis=0), q)
    model.set_params(sweeps=4 * model.sweeps)
    return out | {"change at 4x sweeps": max(abs(value - usual[name]) for name, value in errors().items())}


def peer_on_mfeat(peer: type, train: Tables, test: Tables, labels: np.ndarray, seed: int) -> dict[str, float]:
    start = time.perf_counter()
    model = peer(train, seed, FACTORS)
    out = {"fit wall seconds": time.perf_counter() - start}
    out |= task_errors(
        lambda given, view: model.predict({n: given.get(n, x * np.nan) for n, x in test.items()})[view], test
    )
    out |= {name: rmse(gap_errors(model.predict(hidden(test, m)), test, m)) for name, m in mfeat_masks(test).items()}
    return out | ({"NMI": nmi(model.transform(test), labels)} if hasattr(model, "transform") else {})


def sklearn_ridge(train: Tables) -> Callable[[Tables, str], np.ndarray]:
    """A `RidgeCV` for each task. Gaps count as the mean, and rows without the target are left out."""

    def predict(given: Tables, view: str) -> np.ndarray:
        inputs = [name for name in given if name != view]
        x, new = (np.nan_to_num(np.hstack([part[name] for name in inputs])) for part in (train, given))
        rows = ~np.isnan(train[view]).all(axis=1)
        return RidgeCV(np.logspace(-2, 7, 28)).fit(x[rows], np.nan_to_num(train[view][rows])).predict(new)

    return predict


def run_mfeat(args: argparse.Namespace, results: common.Results) -> None:
    if args.quick:
        views, labels = factor_data(80, dict.fromkeys(MFEAT, 3), np.ones(2), 0), np.arange(80) % 3
    else:
        found = np.load(common.find_data(args, "mfeat.npz"))
        views, labels = {name: found[name] for name in MFEAT}, found["label"]
    (train, test), labels = standardised(*quarter(views, 3)), labels[3::4]
    run = functools.partial(results.run, data="mfeat")
    for seed in args.seeds:
        run(functools.partial(ours_on_mfeat, train, test, labels, seed), model="MultiViewHarmonium", seed=seed)
        for label, model in common.user_models(args, seed).items():
            run(functools.partial(five_tasks, model, train, test), model=label, seed=seed)
    for name, peer in PEERS.items():
        try:
            run(functools.partial(peer_on_mfeat, peer, train, test, labels, args.seed), model=name, seed=args.seed)
        except ImportError as error:
            common.say(f"Leaving out {name}: {error}. Install the benchmark extra to include it.")
    run(lambda: task_errors(sklearn_ridge(train), test), model="scikit-learn RidgeCV", seed=args.seed)
    run(functools.partial(five_tasks, zoo.KernelRidgeBaseline(), train, test), model="kernel ridge", seed=args.seed)


# Each view from the others


def other_data(args: argparse.Namespace, seed: int) -> Iterator[tuple[str, Tables, Tables, str | None]]:
    """Name, training rows, test rows and family. Where a set has no test rows, the seed picks a quarter."""
    if args.quick:
        yield "generated", *quarter(factor_data(60, {"a": 30, "b": 8}, np.ones(2), seed), 3), None
        return
    found = np.load(common.find_data(args, "breast_tcga.npz"))
    yield (
        "breast_tcga",
        *quarter({name: found[f"train_{name}"] for name in ("mirna", "mrna", "protein")}, 3 + seed),
        None,
    )
    paths = {name: common.find_data(args, f"cll/cll_{name}.csv") for name in ("drugs", "mutations")}
    yield "CLL", *quarter({n: pd.read_csv(path, index_col=0).T.to_numpy() for n, path in paths.items()}, 3 + seed), None
    found = np.load(common.find_data(args, "pose.npz"))
    train, test = ({name: found[f"{part}_{name}"] for name in ("silhouette", "pose")} for part in ("train", "test"))
    yield "pose", train, test, None
    found = np.load(common.find_data(args, "mfeat.npz"))
    yield "mfeat, all views", *quarter({name: found[name] for name in MFEAT}, 3 + seed), None
    found = np.load(common.find_data(args, "brca_jive.npz"))
    yield "brca_jive", *quarter({name: found[name] for name in ("expression", "methylation", "mirna")}, 3 + seed), None
    found = np.load(common.find_data(args, "nutrimouse.npz"))
    yield "nutrimouse", *quarter({name: found[name] for name in ("gene", "lipid")}, 3 + seed), None
    found = np.load(common.find_data(args, "emotions.npz"))
    train, test = ({name: found[f"{part}_{name}"] for name in "xy"} for part in ("train", "test"))
    yield "emotions", train, test, None
    found = np.load(common.find_data(args, "multi_target.npz"))
    for name in ("enb", "wq", "atp1d", "oes10", "jura"):
        yield name, *quarter({view: found[f"{name}_{view}"] for view in "xy"}, 3 + seed), None
    found = np.load(common.find_data(args, "citeseq.npz"))
    yield "citeseq", *quarter({name: found[name] for name in ("rna", "adt", "hto")}, 3 + seed), "poisson"
    for name, strengths in (("few factors", np.ones(6)), ("many factors", np.arange(1, 101) ** -0.6)):
        views = factor_data(650, {"a": 1000, "b": 400, "c": 100}, strengths, 100 + seed)
        yield f"150 x 1500, {name}", rows_of(views, np.arange(150)), rows_of(views, np.arange(150, 650)), None


def one_out(model: Any, train: Tables, test: Tables, series: bool = False) -> dict[str, float]:
    """Each view's error from the others, in units of its training columns. No model means scikit-learn's ridge."""
    scaled_train, truth = standardised(train, test)
    if model is None:
        predicted = {view: sklearn_ridge(scaled_train)(truth, view) for view in test}
    else:
        model.fit(train, time=series)
        predicted = standardised(train, {view: model.predict(test, view) for view in test})[1]
    return {"each view from the others": float(np.mean([rmse(predicted[view] - truth[view]) for view in test]))}


def noise_score(seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    train, test = ({"a": rng.normal(size=(n, 30)), "b": rng.normal(size=(n, 20))} for n in (40, 1000))
    return {"score": zoo.MultiViewHarmonium(random_state=seed).fit(train).score(test)}


def run_others(args: argparse.Namespace, results: common.Results) -> None:
    for seed in args.seeds:
        for name, train, test, family in other_data(args, seed):
            models = {
                "MultiViewHarmonium": zoo.MultiViewHarmonium(families=family, random_state=seed),
                "kernel ridge": zoo.KernelRidgeBaseline(families=family),
                "scikit-learn RidgeCV": None,
                "mean": zoo.MeanBaseline(),
            } | common.user_models(args, seed, families=family)
            for label, model in models.items():
                measure = functools.partial(one_out, model, train, test, series=name == "pose")
                results.run(measure, data=name, model=label, seed=seed)
        results.run(functools.partial(noise_score, seed), data="noise", model="MultiViewHarmonium", seed=seed)


def run_likelihood(args: argparse.Namespace, results: common.Results) -> None:
    for name, train, test in benchmark_untidy.binary_sets(args):
        for seed in args.seeds if name not in ("plants", "jester") else ():
            measure = functools.partial(likelihood.measure, train, test, seed, args.quick)
            results.run(measure, data=name, model="RBM", seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("benchmark", __doc__), argv, seeds=3)
    if args.quick:
        common.say("The quick run uses generated stand-ins for every data set.")
    results = common.Results(args)
    untidy = benchmark_untidy.run_mixed, benchmark_untidy.run_counts, benchmark_untidy.run_density
    for part in (run_mfeat, run_others, *untidy, run_likelihood):
        part(args, results)
    if len(results.table):
        table = results.table.pivot_table("value", ["data", "metric"], "model", aggfunc="mean", sort=False)
        print(table.to_string(float_format="{:.4f}".format, na_rep=""))
    else:
        print("No rows have been run.")


if __name__ == "__main__":
    main()
