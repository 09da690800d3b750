"""What each process of the job in test_processes.py runs."""

import contextlib
import dataclasses
import os
import pickle
import signal
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx

import mvh
from mvh.estimators import checkpoints
from mvh.estimators.saving import named_arrays
from mvh.training import multihost
from mvh.training.loop import TrainLoop
from tests.training.helpers import DataEnergy, Squares, two_views

SHARES = (slice(0, 71), slice(71, 120))
SQUARES = {"trainer": DataEnergy(noise=1.0), "optimizer": optax.sgd(0.1), "steps": 15, "batch_size": 9}


def views():
    """What no process could tell from its own rows: a class, a gap, a scale, and that a column isn't 0/1."""
    data = two_views(120)
    x = pd.DataFrame(data["x"], columns=list("abcd"))
    x.loc[:70, "c"], x.loc[100:, "d"] = data["y"][:71, 0], np.nan
    kind = np.where(data["y"][:, 0], "on", "off").astype(object)
    kind[110:] = "late"
    return {"x": x, "kind": pd.DataFrame({"kind": kind})}


class Fields(mvh.Energy):
    """Independent units that start far from the data, and are quick to compile."""

    def __init__(self, views, *, rngs):
        self.visible = views
        self.fields = nnx.Dict({name: nnx.Param(jnp.ones(family.shape)) for name, family in views.items()})

    def energy(self, s):
        return sum(jnp.sum(0.5 * s[name] ** 2 - self.fields[name][...] * s[name]) for name in self.visible)


class Brief(mvh.EnergyModel):
    """It stops early, after 50 steps at most."""

    def _train_config(self, default, energy):
        return dataclasses.replace(default, most_steps=50)


def chained(**changes):
    settings = {"trainer": mvh.PCD(chains=8), "batch_size": 15, "learning_rate": 0.01}
    return Brief(Fields, **settings | changes)


def harmonium(**changes):
    return mvh.zoo.MultiViewHarmonium(**changes)


def outcome(model):
    arrays = named_arrays(model.energy_)
    return {"arrays": arrays, "history": model.history_, "seed": model.seed_, "families": model.families_}


def points():
    return np.random.default_rng(0).normal(3, 1, (120, 2)).astype(np.float32)


def train(rows, key=0, **changes):
    energy, _ = mvh.train(jax.random.key(key), Squares({"x": mvh.Gaussian(2)}), {"x": rows}, **SQUARES | changes)
    return np.asarray(nnx.state(energy)["mean"][...])


def failure(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def mistakes(process, own):
    """Each is made by process 1 alone."""
    x = own["x"]

    def fit(data=own, **changes):
        return lambda: chained(devices="all", **changes if process else {}).fit(data if process else own)

    def unreadable():
        failing = mock.patch.object(multihost, "_fetch", side_effect=OSError("The disk is gone."))
        with failing if process else contextlib.nullcontext():
            train(sound, devices="all")

    sound = points()[SHARES[process]]
    return {
        "views": failure(fit({"x": x})),
        "columns": failure(fit(own | {"x": x[list("abdc")]})),
        "value": failure(fit(own | {"x": x.assign(a=np.inf)})),
        "setting": failure(fit(batch_size=16)),
        "key": failure(lambda: train(sound, key=process, devices="all")),
        "reading": failure(unreadable),
        "count": failure(lambda: chained(devices=3).fit(own)),
        "same rows": failure(lambda: chained(devices="all").fit(views())),
        "no devices": failure(lambda: chained().fit(own)),
    }


def first_run(process, own, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Some processes seem|This is one of")
        results = {"mistakes": mistakes(process, own)}
    with mock.patch.object(multihost, "_fetch", wraps=multihost._fetch) as fetch:
        results["train"] = train(points()[SHARES[process]], devices="all")
    results["fetched"] = max(len(call.args[-1]) for call in fetch.call_args_list)
    results["harmonium"] = outcome(harmonium(devices="all").fit(own))
    seed = results["harmonium"]["seed"]
    results["no rows"] = outcome(
        harmonium(devices=4, random_state=seed).fit({name: x[: 120 * process] for name, x in views().items()})
    )
    with mock.patch.object(multihost, "_MAX_ROUND_BYTES", 2**13):
        results["long"] = multihost.all_to_all([bytes([process]) * 9001, b""])
    results["chained"] = outcome(chained(devices="all", random_state=0).fit(own))
    (folder / f"first {process}").write_bytes(pickle.dumps(results))
    watch(lambda steps: process == 1 and steps > 0 and os.kill(os.getpid(), signal.SIGKILL))
    checkpoints.SECONDS_BETWEEN_WRITES = 0
    chained(devices="all", random_state=0, checkpoint=folder / "fit").fit(own)


def second_run(process, own, folder):
    taken = watch(lambda steps: None)
    model = chained(devices="all", random_state=0, checkpoint=folder / "fit")
    results = {"chained": outcome(model.fit(own)), "starts": taken}
    results["other data"] = failure(lambda: model.fit(own | {"x": own["x"] + process}))
    (folder / f"second {process}").write_bytes(pickle.dumps(results))


def watch(action):
    """Call `action(step)` before each stretch of training. Returns the steps at which they start."""
    advance, starts = TrainLoop.advance, []

    def watched(self, progress, start, stop):
        starts.append(start)
        action(start)
        return advance(self, progress, start, stop)

    TrainLoop.advance = watched
    return starts


def main(part, folder):
    process = jax.process_index()
    own = {name: frame.iloc[SHARES[process]] for name, frame in views().items()}
    {"first": first_run, "second": second_run}[part](process, own, Path(folder))
