"""Store pickles of the installed mvh's models in a new folder: `python -m tests.saved.make_pickles FOLDER`.

It stores the cases that no folder beside it has. Never regenerate an existing folder.
"""

import contextlib
import json
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import optax
import pandas as pd
from sklearn.base import clone

import mvh
from mvh import zoo
from tests.saved.answers import N_ROWS, answer, training_views
from tests.saved.own_energy import Wings

BRIEFLY = {"epochs": 150, "learning_rate": 0.02}
FACTORS = {"n_shared": 2, "n_private": 1}
EXACT = ("mean", "std", "features", "log_likelihood")
MEANS = ("mean", "features")
"""Deviations outside the exact case come from sampling, and would differ with the random numbers."""
WITH_STD = ("mean", "std")


def cases():
    """Name -> a model, its training views, and the questions that it is asked."""
    plain = training_views()
    a, b = plain["a"], plain["b"]
    kinds = pd.Series(np.array(["low", "middle", "high"])[np.digitize(a["p"], [2.7, 3.3])], name="kind")
    counts = pd.DataFrame({"m": (2 * a["p"]).round().astype(int), "n": (2 * a["q"]).round().astype(int)})
    mixed = {"a": a, "b": b.assign(flag=a["q"] > 3, kind=kinds), "n": counts}
    image = np.hstack([a, b, a, b, a, b, a])[:, :16].reshape(N_ROWS, 4, 4)
    layer = mvh.EnergyModel(zoo.MultiViewHarmonium.Energy, options={"n_shared": 1, "n_private": 1}, epochs=0)
    filters = {"n_filters": 1, "filter_size": 2, "stride": 2, "n_shared": 2}
    records = {"a": a, "b": b.assign(s=b["s"].round(), kind=kinds)}
    return {
        "continuous-mixture": (zoo.ContinuousMixture(2, n_points=16, layers=[4], **BRIEFLY), records, EXACT),
        "structure-adapting-harmonium": (zoo.StructureAdaptingHarmonium(3), plain, EXACT),
        "boosted-trees-baseline": (zoo.BoostedTreesBaseline(), plain, WITH_STD),
        "logistic-baseline": (zoo.LogisticBaseline(), records, WITH_STD),
        "named-columns": (
            zoo.MultiViewHarmonium(**FACTORS, families={"s": "ordinal", "t": "lognormal"}),
            records,
            ("mean", "std", "features"),
        ),
        "negative-binomial": (
            zoo.MultiViewHarmonium(**FACTORS, families={"b": "negative_binomial"}),
            {"a": a, "b": counts**2},
            MEANS,
        ),
        "covariates": (zoo.MultiViewHarmonium(**FACTORS, covariates=["r"]), plain, EXACT),
        "multi-view-harmonium": (zoo.MultiViewHarmonium(**FACTORS), plain, EXACT),
        "multi-wing-harmonium": (zoo.MultiWingHarmonium(2, hidden_family="gaussian"), plain, EXACT),
        "harmonium": (zoo.Harmonium(2, hidden_family="gaussian"), plain, EXACT),
        "rbm": (zoo.RBM(2, trainer=mvh.CD(k=2), **BRIEFLY), plain, (*MEANS, "log_likelihood")),
        "rdbn": (zoo.RDBN(n_shared=(2, 2), n_private=1, hidden_family="gaussian", fine_tune=5), plain, MEANS),
        "deep-multi-wing-harmonium": (zoo.DeepMultiWingHarmonium(n_hidden=(2, 2), fine_tune=False), plain, MEANS),
        "conditional-rdbn": (
            zoo.ConditionalRDBN(n_shared=(2, 2), n_private=2, n_landmarks=8, epochs=0, fine_tune=False),
            plain,
            MEANS,
        ),
        "temporal-harmonium": (zoo.TemporalHarmonium(lags=1, **FACTORS), plain, MEANS),
        "multimodal-dbm": (
            zoo.MultimodalDBM(n_shared=2, n_private=2, trainer=mvh.MultiPrediction(sweeps=3), **BRIEFLY),
            plain,
            (*MEANS, "log_likelihood"),
        ),
        "gated-harmonium": (zoo.GatedHarmonium(n_hidden=2, n_factors=2, trainer=mvh.PCD(), **BRIEFLY), plain, MEANS),
        "spike-slab-harmonium": (zoo.SpikeSlabHarmonium(n_hidden=2, trainer=mvh.CD(), **BRIEFLY), plain, MEANS),
        "convolutional-harmonium": (
            zoo.ConvolutionalHarmonium(trainer=mvh.CD(), **filters, **BRIEFLY),
            plain | {"image": image},
            MEANS,
        ),
        "cca": (zoo.CCA(n_components=1), plain, EXACT),
        "linear-gaussian": (zoo.LinearGaussian(n_shared=1, n_private=1), plain, EXACT),
        "shared-gplvm": (zoo.SharedGPLVM(n_components=1, steps=20), plain, MEANS),
        "fols-gplvm": (zoo.FOLSGPLVM(n_shared=1, n_private=1, steps=20), plain, MEANS),
        "group-nmf": (zoo.GroupNMF(**FACTORS), plain, MEANS),
        "mean-baseline": (zoo.MeanBaseline(), plain, WITH_STD),
        "ridge-baseline": (zoo.RidgeBaseline(), plain, WITH_STD),
        "neighbors-baseline": (zoo.NeighborsBaseline(), plain, WITH_STD),
        "kernel-ridge-baseline": (zoo.KernelRidgeBaseline(), plain, WITH_STD),
        "random-baseline": (zoo.RandomBaseline(), plain, WITH_STD),
        "energy-model": (
            mvh.EnergyModel(Wings, trainer=mvh.ParallelTempering(temperatures=2), **BRIEFLY),
            plain,
            MEANS,
        ),
        "stack": (mvh.Stack([layer, clone(layer)]), plain, MEANS),
        "mixed-columns": (zoo.MultiViewHarmonium(n_shared=2, families={"n": "poisson"}), mixed, MEANS),
        "class-target": (
            zoo.MultiViewHarmonium(n_shared=1, n_private={"a": 1, "b": 1}, target="kind"),
            plain | {"kind": kinds},
            ("mean", "probabilities"),
        ),
        "other-families": (
            zoo.MultiWingHarmonium(1, hidden_family="double_relu", families={"b": mvh.Spin(2)}, epochs=0),
            {"a": a, "b": np.sign(b - 3.001)},
            ("mean",),
        ),
        "posterior-draws": (zoo.LinearGaussian(n_shared=1, n_private=1, inference="svi", n_draws=4), plain, WITH_STD),
        "not-saved": (zoo.RBM(2, trainer=mvh.CD(k=2), optimizer=optax.adam(0.02), epochs=150), plain, MEANS),
    }


def plain_arguments(model):
    """The arguments, however deep, that JSON holds as they are."""
    return {name: x for name, x in model.get_params().items() if x is None or isinstance(x, int | float | str)}


def store_model(folder, name, model, views, questions):
    """Pickle a model at each stage of its life, and return the record of it."""
    (folder / f"{name}.unfitted.pickle").write_bytes(pickle.dumps(model.set_params(random_state=0)))
    model.fit(views)
    if name == "not-saved":
        model.save("model.mvh")
        model = mvh.load("model.mvh")
    fitted = pickle.dumps(model)
    (folder / f"{name}.fitted.pickle").write_bytes(fitted)
    answers = {question: np.round(answer(model, question), 5).tolist() for question in questions}
    if (used := pickle.dumps(model)) != fitted:
        (folder / f"{name}.used.pickle").write_bytes(used)
    attributes = [key for key in dir(model) if key.endswith("_") and key[0] != "_" and hasattr(model, key)]
    return {"arguments": plain_arguments(model), "attributes": attributes, "answers": answers}


def main(folder):
    stored = {name for path in folder.parent.glob("pickles-*/expected.json") for name in json.loads(path.read_text())}
    new = {name: case for name, case in cases().items() if name not in stored}
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        records = [f"{json.dumps(name)}: {json.dumps(store_model(folder, name, *c))}" for name, c in new.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(records) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mvh.FitWarning)
    main(Path(sys.argv[1]).resolve())
