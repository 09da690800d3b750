"""Check every model of the zoo on JAX's default device against the CPU. It needs no data.

Each model is fitted on both. The device's model is then loaded on the CPU, so that the two backends also answer from
the same parameters. On a machine without an accelerator both are the CPU. Last, training steps and Gibbs sweeps are
timed as in speed.py, beside the rivals that run on the same device. docs/how-to/devices.md says what has been run.
"""

import functools
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import common
import jax
import numpy as np
import speed

import mvh
from mvh import zoo

TRAINED = {"epochs": 40, "learning_rate": 0.01}
DRAWS, ROWS_TO_SCORE = 400, 4
ON_THE_DEVICE = ("mvh, CD", "mvh", "five products in JAX", "JAX", "PyTorch")


def models() -> dict[str, Any]:
    """Each kind of model and of trainer, at sizes whose likelihood can be computed in seconds."""
    return {
        "MultiViewHarmonium": zoo.MultiViewHarmonium(),
        "MultiViewHarmonium, PCD": zoo.MultiViewHarmonium(8, 4, hidden_family="gaussian", trainer=mvh.PCD(), epochs=20),
        "MultiWingHarmonium": zoo.MultiWingHarmonium(),
        "Harmonium": zoo.Harmonium(),
        "ContinuousMixture": zoo.ContinuousMixture(4, n_points=256, epochs=20),
        "StructureAdaptingHarmonium": zoo.StructureAdaptingHarmonium(),
        "RBM": zoo.RBM(12, trainer=mvh.PCD(), **TRAINED),
        "RDBN": zoo.RDBN(fine_tune=5),
        "DeepMultiWingHarmonium": zoo.DeepMultiWingHarmonium(fine_tune=5),
        "ConditionalRDBN": zoo.ConditionalRDBN(8, 4, fine_tune=5),
        "TemporalHarmonium": zoo.TemporalHarmonium(8, 4, lags=1),
        "MultimodalDBM": zoo.MultimodalDBM(n_shared=4, n_private=4, **TRAINED),
        "GatedHarmonium": zoo.GatedHarmonium(n_hidden=8, n_factors=8, **TRAINED),
        "SpikeSlabHarmonium": zoo.SpikeSlabHarmonium(n_hidden=8, **TRAINED),
        "ConvolutionalHarmonium": zoo.ConvolutionalHarmonium(n_filters=1, stride=2, n_shared=6, **TRAINED),
        "SharedGPLVM": zoo.SharedGPLVM(4, steps=100),
        "FOLSGPLVM": zoo.FOLSGPLVM(4, 2, steps=100),
        "GroupNMF": zoo.GroupNMF(6, 2),
    }


def generated(rows: int, seed: int) -> dict[str, np.ndarray]:
    """A small image, some numbers and a class, which all follow from four factors. GroupNMF needs them positive."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(rows, 4))
    image, numbers = (30 + factors @ rng.normal(size=(4, n)) + 0.3 * rng.normal(size=(rows, n)) for n in (16, 12))
    kind = np.array(["a", "b", "c"])[(factors[:, :3] + 0.5 * rng.gumbel(size=(rows, 3))).argmax(axis=1)]
    return {"image": image.reshape(rows, 4, 4), "numbers": numbers, "kind": kind}


def answers(model: Any, test: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the model can give of predictions, conditional draws and likelihoods."""
    given, few = {"image": test["image"]}, {name: x[:ROWS_TO_SCORE] for name, x in test.items()}
    found = {"prediction": model.predict(given, "numbers")}
    optional = {
        "draws": lambda: model.sample(DRAWS, given={"image": test["image"][:1]}, random_state=0)["numbers"],
        "likelihood": lambda: model.score_samples(few),
    }
    for name, call in optional.items():
        try:
            found[name] = call()
        except NotImplementedError:
            continue
    return found


def check(model: Any, rows: int, seed: int) -> dict[str, float]:
    """The two fits' scores and seconds, and how far the backends' answers from one model are apart."""
    views, cpu = generated(rows + 200, seed), jax.devices("cpu")[0]
    figures: dict[str, float] = {}
    train, test = ({name: x[part] for name, x in views.items()} for part in (slice(rows), slice(rows, None)))
    model.set_params(random_state=seed, progress=False)
    for name, device in (("CPU", cpu), ("device", jax.devices()[0])):
        with jax.default_device(device):
            start = time.perf_counter()
            model.fit(train)
            figures |= {f"fit seconds, {name}": time.perf_counter() - start, f"score, {name}": model.score(test)}
    ours = answers(model, test)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(cpu):
        model.save(Path(folder, "model.mvh"))
        theirs = answers(mvh.load(Path(folder, "model.mvh")), test)
    gaps = {name: ours[name] - theirs[name] for name in ours}
    figures["prediction, deviations apart"] = np.abs(gaps["prediction"] / train["numbers"].std(axis=0)).max()
    if "draws" in gaps:
        error = theirs["draws"].std(axis=0) * np.sqrt(2 / DRAWS)
        figures["draws, standard errors apart"] = np.abs(gaps["draws"].mean(axis=0) / error).max()
    if "likelihood" in gaps:
        figures["likelihood, nats apart"] = np.abs(gaps["likelihood"]).max()
    return figures


def milliseconds(gibbs: bool, rows: int, columns: int, hidden: int, duration: float) -> dict[str, float]:
    """The time of an RBM's Gibbs sweep or training step, by each contender that runs on the default device."""
    entrants = speed.sweeps(columns, hidden, slow=False) if gibbs else speed.rbm(rows, columns, hidden)
    chosen = {name: entrant for name, entrant in entrants.items() if name in ON_THE_DEVICE}
    with warnings.catch_warnings(action="ignore", category=mvh.FitWarning):  # The data is noise.
        return speed.race(chosen, 1 if gibbs else rows // speed.BATCH, rounds=3, duration=duration)


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("accelerator", __doc__), argv)
    results = common.Results(args)
    common.say(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    chosen = {"Harmonium": zoo.Harmonium(2)} if args.quick else models()
    for name, model in (chosen | common.user_models(args, args.seed)).items():
        results.run(functools.partial(check, model, 60 if args.quick else 500, args.seed), part="check", model=name)
    size, duration = ((200, 8, 4), 0.01) if args.quick else ((6000, 784, 500), 0.4)
    for name, gibbs in (("training step", False), ("Gibbs sweep", True)):
        results.run(functools.partial(milliseconds, gibbs, *size, duration), part="milliseconds", model=name)
    for part, rows in results.table.groupby("part") if len(results.table) else ():
        table = rows.pivot(index="model", columns="metric", values="value").rename_axis(index=None, columns=part)
        print(table.to_string(float_format="{:.3g}".format, na_rep=""), end="\n\n")


if __name__ == "__main__":
    main()
