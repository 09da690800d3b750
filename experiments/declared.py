"""Energies as a user declares them, fitted by `mvh.EnergyModel` with no settings, beside ridge regression.

  harmonium    the paper's model with binary units, on mfeat's five tasks and on generated nonlinear data
  network      an energy with a perceptron on each view, on two views of mfeat
  enumeration  `predict` of a small model beside a sum over its hidden states, for each trainer
  terms        a mixture of factor analysers from public terms, beside the zoo's default

Choose among them with --only. docs/explanation/results.md has the figures.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Mapping
from typing import Any

import benchmark
import common
import jax
import numpy as np
from flax import nnx
from peers import Tables
from scipy.special import softmax

import mvh
from mvh.zoo.terms import FactorMixture

VIEWS = ("fou", "pix", "zer", "mor")
TRAINERS = {
    "CD": mvh.CD(),
    "PCD": mvh.PCD(),
    "ParallelTempering": mvh.ParallelTempering(),
    "ExactLikelihood": mvh.ExactLikelihood(),
    "ScoreMatching": mvh.ScoreMatching(),
    "PseudoLikelihood": mvh.PseudoLikelihood(),
}
Families = Mapping[str, mvh.Family]


class Harmonium(mvh.Energy):
    """The multi-view harmonium."""

    def __init__(self, views: Families, *, rngs: nnx.Rngs, n_shared: int = 64, n_private: int = 16) -> None:
        private = {f"private_{view}": mvh.Bernoulli(n_private) for view in views if n_private}
        self.visible, self.hidden = views, {"shared": mvh.Bernoulli(n_shared), **private}
        self.edges = tuple((v, h) for v in views for h in ("shared", f"private_{v}") if h in self.hidden)
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.links = nnx.List([mvh.Coupling(views[v], self.hidden[h], rngs=rngs) for v, h in self.edges])

    def energy(self, s: Any) -> Any:
        own = sum(term(s[name]) for name, term in self.own.items())
        return own + sum(link(s[v], s[h]) for link, (v, h) in zip(self.links, self.edges, strict=True))


class Networks(mvh.Energy):
    """Each view passes through a perceptron into the same 16 binary units."""

    def __init__(self, views: Families, *, rngs: nnx.Rngs) -> None:
        self.visible, self.hidden = views, {"h": mvh.Bernoulli(16)}
        self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        self.first = nnx.Dict({name: nnx.Linear(family.size, 64, rngs=rngs) for name, family in views.items()})
        self.second = nnx.Dict({name: nnx.Linear(64, 16, rngs=rngs) for name in views})

    def energy(self, s: Any) -> Any:
        field = sum(self.second[name](jax.nn.tanh(self.first[name](s[name]))) for name in self.visible)
        return sum(term(s[name]) for name, term in self.own.items()) - field @ s["h"]


class Factors(mvh.Energy):
    """A mixture of factor analysers. Its sizes are upper limits, within which its initialiser chooses."""

    def __init__(self, views: Families, *, rngs: nnx.Rngs) -> None:
        own = {name: f"{name}_only" for name in views}
        hidden = {"z": mvh.Gaussian(128), "k": mvh.Categorical(1, classes=2000)}
        self.visible = views
        self.hidden = hidden | {own[name]: mvh.Gaussian(min(f.size, 128)) for name, f in views.items()}
        self.term = FactorMixture(views, self.hidden, shared="z", private=own, indicator="k", rngs=rngs)

    def energy(self, s: Any) -> Any:
        return self.term(s)


def mfeat(args: argparse.Namespace, names: tuple[str, ...]) -> tuple[Tables, Tables]:
    """Training and test rows, standardised."""
    if args.quick:
        views = benchmark.factor_data(80, dict.fromkeys(names, 3), np.ones(2), 0)
    else:
        found = np.load(common.find_data(args, "mfeat.npz"))
        views = {name: found[name] for name in names}
    return benchmark.standardised(*benchmark.quarter(views, 3))


def nonlinear(rows: int, seed: int) -> tuple[Tables, Tables]:
    """Three views, each a random one-layer network of the same three factors, with noise."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(rows, 3))
    views = {}
    for name, width in (("a", 20), ("b", 12), ("c", 8)):
        layer = np.sin(0.8 * factors @ rng.normal(size=(3, 10)) + rng.uniform(0, 6, 10))
        views[name] = layer @ rng.normal(size=(10, width)) + 0.5 * rng.normal(size=(rows, width))
    return benchmark.standardised(*benchmark.quarter(views, 3))


def each_from_the_others(predict: Any, test: Tables) -> dict[str, float]:
    errors = {f"to {view}": benchmark.rmse(predict(test, view) - x) for view, x in test.items()}
    return errors | {"mean": float(np.mean(list(errors.values())))}


def fitted(model: Any, train: Tables, test: Tables) -> dict[str, float]:
    return each_from_the_others(model.fit(train).predict, test)


def harmonium_on_mfeat(model: Any, train: Tables, test: Tables) -> dict[str, float]:
    start = time.process_time()
    model.fit(train)
    out = {"fit processor seconds": time.process_time() - start} | benchmark.task_errors(model.predict, test)
    samples = np.hstack(list(model.sample(1000).values()))
    out["RMS error of sample means"] = benchmark.rmse(samples.mean(axis=0))
    out |= {f"sample deviation, percentile {q}": np.percentile(samples.std(axis=0), q) for q in (5, 50, 95)}
    model.set_params(sweeps=4 * model.sweeps)
    return out | {"with 4x sweeps": benchmark.task_errors(model.predict, test)["mean of five"]}


def against_enumeration(model: Any, train: Tables, test: Tables) -> dict[str, float]:
    """Predict zer from mor, and compare with a sum over the hidden states that reads only the energy's arrays."""
    energy = model.fit(train).energy_
    states = np.array(list(itertools.product([0.0, 1.0], repeat=energy.hidden["shared"].size)))
    links = {view: link for (view, _), link in zip(energy.edges, energy.links, strict=True)}
    fields = {v: (states - np.asarray(x.second_offset[...])) @ np.asarray(x.weight[...]).T for v, x in links.items()}
    own = energy.own["zer"]
    variance = np.exp(np.asarray(own.log_variance[...])) + np.asarray(own.least_variance[...])
    means = np.asarray(own.bias[...]) + variance * fields["zer"]
    prior = states @ np.asarray(energy.own["shared"].bias[...]) + 0.5 * np.sum(means**2 / variance, axis=1)
    prior -= fields["zer"] @ np.asarray(links["zer"].first_offset[...])
    evidence = (test["mor"] - np.asarray(links["mor"].first_offset[...])) @ fields["mor"].T
    exact = softmax(prior + evidence, axis=1) @ means
    predicted = model.predict(test, "zer")
    return {"largest gap": np.abs(predicted - exact).max(), "to zer": benchmark.rmse(predicted - test["zer"])}


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("declared", __doc__, models=False), argv, seeds=3)
    train, test = mfeat(args, VIEWS)
    all_views = mfeat(args, benchmark.MFEAT)
    pair = [{name: part[name] for name in ("mor", "zer")} for part in (train, test)]
    results = common.Results(args, *train.values())
    ridge = benchmark.sklearn_ridge
    trainers = {"default": None} if args.quick else {"default": None, **TRAINERS}

    def run(part: str, name: str, seed: int, measure: Any, *arguments: Any) -> None:
        results.run(functools.partial(measure, *arguments), part=part, model=name, seed=seed)

    run("harmonium, mfeat", "ridge", args.seed, benchmark.task_errors, ridge(train), test)
    run("network", "ridge", args.seed, each_from_the_others, ridge(pair[0]), pair[1])
    for seed in args.seeds:
        declared = functools.partial(mvh.EnergyModel, random_state=seed, epochs=1 if args.quick else None)
        run("harmonium, mfeat", "declared", seed, harmonium_on_mfeat, declared(Harmonium), train, test)
        curved = nonlinear(80 if args.quick else 2000, 100 + seed)
        run("harmonium, nonlinear", "declared", seed, fitted, declared(Harmonium), *curved)
        run("harmonium, nonlinear", "ridge", seed, each_from_the_others, ridge(curved[0]), curved[1])
        run("network", "declared", seed, fitted, declared(Networks), *pair)
        run("terms", "zoo", seed, benchmark.five_tasks, mvh.zoo.MultiViewHarmonium(random_state=seed), *all_views)
        run("terms", "declared", seed, benchmark.five_tasks, mvh.EnergyModel(Factors, random_state=seed), *all_views)
        for name, trainer in trainers.items():
            small = declared(Harmonium, options={"n_shared": 12, "n_private": 0}, trainer=trainer)
            run("enumeration", name, seed, against_enumeration, small, *pair)
    table = results.table.groupby(["part", "model", "metric"], sort=False)["value"] if len(results.table) else None
    print("No rows have been run." if table is None else table.agg(["mean", "min", "max"]).round(4).to_string())


if __name__ == "__main__":
    main()
