"""Figure 4 of Kang and Choi (2011): do a model's three latent features recover one shared and two private signals?

The data is generated, anew for each seed. Writes results.csv and latents.png.
"""

import functools
from typing import Any

import common
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

import mvh
from mvh import datasets, zoo

SIGNALS = ("shared", "private_x", "private_y")


def models(quick: bool) -> dict[tuple[str, str], Any]:
    """(recipe, name) -> a model with three features."""
    units = {"families": mvh.Gaussian(20, learn_variance=False), "hidden_family": "noisy_relu"}
    paper = units | {"trainer": mvh.CD(1), "epochs": 1 if quick else 100}
    short: dict[str, Any] = {"epochs": 0} if quick else {}
    steps = 3 if quick else 200
    return {
        ("paper", "multi-view harmonium"): zoo.MultiViewHarmonium(1, 1, **paper),
        ("paper", "MWH"): zoo.MultiWingHarmonium(3, **paper),
        ("default", "multi-view harmonium"): zoo.MultiViewHarmonium(1, 1, hidden_family="gaussian", **short),
        ("default", "MWH"): zoo.MultiWingHarmonium(3, hidden_family="gaussian", **short),
        ("rival", "FOLS-GPLVM"): zoo.FOLSGPLVM(1, 1, steps=steps),
        ("rival", "shared GPLVM"): zoo.SharedGPLVM(3, steps=steps),
        ("baseline", "CCA"): zoo.CCA(3),
        ("baseline", "linear-Gaussian"): zoo.LinearGaussian(1, 1),
    }


def match(features: np.ndarray, names: list[str], signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each signal's feature, and their correlation.

    A model with private units must have each signal in the unit that is named for it. The others get the best matching.
    """
    a, b = (x - x.mean(axis=0) for x in (signals, features))
    r = a.T @ b / np.maximum(np.outer(np.linalg.norm(a, axis=0), np.linalg.norm(b, axis=0)), 1e-12)
    named = [f"{signal}_0" for signal in SIGNALS]
    order = [names.index(n) for n in named] if set(named) <= set(names) else linear_sum_assignment(-abs(r))[1]
    return features[:, order], r[np.arange(len(SIGNALS)), order]


def measure(model: Any, seed: int, quick: bool) -> common.Outcome:
    """Absolute correlations on the test rows, and the curves for the figure."""
    n_train, n_test = (100, 50) if quick else (4000, 500)
    views, signals, t = datasets.make_synthetic(n_train + n_test, random_state=seed)
    features = model.set_params(random_state=seed).fit(views[:n_train]).transform(views[n_train:])
    features, r = match(features, list(model.get_feature_names_out()), signals[n_train:])
    curves = {"t": t[n_train:], "signals": signals[n_train:], "features": features * np.where(r < 0, -1, 1)}
    return dict(zip(SIGNALS, abs(r), strict=True)) | curves


def draw(results: common.Results, keys: list[tuple[str, str]], seed: int) -> None:
    """The true signals as lines and the features as dots, all centred and scaled to at most 1, as in the paper."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    for ax, (recipe, name) in zip(figure.subplots(2, 4, sharex=True, sharey=True).T.flat, keys, strict=True):
        ax.set(title=f"{name} ({recipe})", xlabel="t")
        ax.label_outer()
        if found := results.arrays(recipe=recipe, model=name, seed=seed):
            order = np.argsort(found["t"])
            for kind, style in (("signals", "-"), ("features", ".")):
                x = found[kind][order] - found[kind].mean(axis=0)
                ax.set_prop_cycle(color=["tab:blue", "tab:green", "tab:red"])
                lines = ax.plot(found["t"][order], x / np.maximum(abs(x).max(axis=0), 1e-12), style, lw=0.8, ms=2)
                if kind == "signals" and not figure.legends:
                    figure.legend(lines, SIGNALS, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(results.out / "latents.png", dpi=80)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("synthetic", __doc__), argv, seeds=5)
    results = common.Results(args)
    for seed in args.seeds:
        own = {("yours", name): model for name, model in common.user_models(args, seed).items()}
        for (recipe, name), model in (own | models(args.quick)).items():
            results.run(functools.partial(measure, model, seed, args.quick), recipe=recipe, model=name, seed=seed)
    draw(results, list(models(args.quick)), args.seed)
    print(results.summary("recipe", "model"))


if __name__ == "__main__":
    main()
