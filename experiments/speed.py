"""Time derived code beside hand-written code and other libraries, in one run. Use a quiet machine.

Training is timed through `fit`: float32, batches of 100, one sweep, SGD. A figure is the slope between a short run and
a long one, so it leaves out compilation and set-up. Contenders take turns, and the median over the rounds is kept.
"""

import functools
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import common
import jax
import numpy as np
import pandas as pd
import speed_rivals as rivals
from flax import nnx
from speed_rivals import BATCH, RATE, Job, Tables

import mvh

Entrants = Mapping[str, Callable[[], Job]]


def seconds(job: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def warm_seconds(job: Job, size: int) -> float:
    """Without the first run, which may compile."""
    job(size)
    return seconds(job, size)


def race(entrants: Entrants, steps_each: int, rounds: int, duration: float) -> dict[str, float]:
    """Name -> milliseconds a step. One unit of a job is `steps_each` steps; a long run takes about `duration`."""
    jobs = {}
    for name, prepare in entrants.items():
        try:
            job = prepare()
        except ImportError as error:
            common.say(f"Leaving out {name}: {error}. The `speed` extra installs it.")
            continue
        extra, fixed = 1, warm_seconds(job, 1)
        while warm_seconds(job, 1 + extra) - fixed < duration / 2:
            extra *= 3
        jobs[name] = job, extra
    slopes: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, (job, extra) in jobs.items():
            time.sleep(duration / 4)  # The last contender's threads spin for a while.
            slopes[name].append((seconds(job, 1 + extra) - seconds(job, 1)) / (extra * steps_each))
    return {name: 1000 * float(np.median(found)) for name, found in slopes.items()}


def fitting(model: Any, views: Tables, trainer: Any) -> Job:
    model.set_params(trainer=trainer, optimizer="sgd", learning_rate=RATE, batch_size=BATCH, random_state=0)
    return lambda epochs: model.set_params(epochs=epochs, progress=False).fit(views)


def rbm(rows: int, columns: int, hidden: int) -> Entrants:
    x = (np.random.default_rng(0).random((rows, columns)) < 0.2).astype(np.float32)
    plain = functools.partial(rivals.plain_jax, {"x": x}, {"x": "bernoulli"}, hidden, 0, "bernoulli")
    return {
        "mvh, CD": lambda: fitting(mvh.zoo.RBM(hidden), {"x": x}, mvh.CD()),
        "mvh, PCD": lambda: fitting(mvh.zoo.RBM(hidden), {"x": x}, mvh.PCD()),
        "five products": lambda: rivals.numpy_products(x, hidden),
        "five products in JAX": lambda: rivals.jax_products(x, hidden),
        "PyTorch": lambda: rivals.pytorch(x, hidden),
        "JAX": lambda: plain("threefry2x32"),
        "JAX, Philox": lambda: plain("philox4x32"),
        "scikit-learn": lambda: rivals.scikit_learn(x, hidden),
        "learnergy": lambda: rivals.learnergy(x, hidden),
    }


def harmonium(rows: int, columns: int, shared: int, private: int, counts: bool) -> Entrants:
    """Two views: the paper's units; or one Poisson view, with binary hidden units."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, rows, columns), np.float32)
    views = {"a": a, "b": rng.poisson(rng.gamma(1, 2, columns) + 0.1, b.shape).astype(np.float32) if counts else b}
    kinds, hidden = {"a": "gaussian", "b": "poisson" if counts else "gaussian"}, "bernoulli" if counts else "noisy_relu"
    unit = mvh.Gaussian(columns, learn_variance=False)
    families = {name: unit if kind == "gaussian" else kind for name, kind in kinds.items()}
    model = mvh.zoo.MultiViewHarmonium(shared, private, hidden_family=hidden, families=families)
    plain = functools.partial(rivals.plain_jax, views, kinds, shared, private, hidden)
    entrants = {"mvh, CD": lambda: fitting(model, views, mvh.CD()), "JAX": lambda: plain("threefry2x32")}
    return entrants if counts else entrants | {"JAX, Philox": lambda: plain("philox4x32")}  # It draws no Poissons.


def sweeps(columns: int, hidden: int, slow: bool) -> Entrants:
    """Gibbs sweeps of one RBM, for as many chains as a batch has rows."""
    energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(columns)}, rngs=nnx.Rngs(0), n_hidden=hidden)
    (w,) = (np.asarray(x) for x in jax.tree.leaves(energy) if x.ndim == 2)
    state = mvh.init_state(jax.random.key(0), energy, BATCH)

    def ours(generator: str) -> Job:
        key = jax.random.key(0, impl=generator)
        return lambda steps: jax.block_until_ready(mvh.gibbs(key, energy, state, steps=steps))

    entrants = {"mvh": lambda: ours("threefry2x32"), "mvh, Philox key": lambda: ours("philox4x32")}
    entrants |= {"PyTorch": lambda: rivals.pytorch_gibbs(w, BATCH), "THRML": lambda: rivals.thrml(w, BATCH)}
    return entrants | ({"NumPyro": lambda: rivals.numpyro_gibbs(w, BATCH)} if slow else {})


def commands(quick: bool) -> dict[str, float]:
    """Seconds for a whole process: with an empty compilation cache, and then with the cache that this left."""
    found: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:

        def run(cache: str, *words: str) -> None:
            env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
            env["XDG_CACHE_HOME"] = str(Path(folder, cache))
            subprocess.run([sys.executable, "-m", "mvh", *words], cwd=folder, env=env, check=True, capture_output=True)

        lines = {"help": ["--help"]}
        if not quick:
            views, _ = mvh.datasets.load_digit_halves()
            for name, x in views.items():
                pd.DataFrame(x).add_prefix("pixel").rename_axis("id").to_csv(Path(folder, f"{name}.csv"))
            given, wanted = list(views)[:2]
            run("fit", "fit", f"{given}={given}.csv", f"{wanted}={wanted}.csv", "-o", "model.mvh")
            lines["predict"] = ["predict", "model.mvh", f"{given}={given}.csv", "--view", wanted, "-o", "-"]
            lines["demo"] = ["demo"]
        for name, words in lines.items():
            found |= {f"{name}, {state}": seconds(run, name, *words) for state in ("cold", "warm")}
    return found


def main(argv: list[str] | None = None) -> None:
    options = common.parser("speed", __doc__, models=False)
    options.add_argument("--rounds", type=int, default=7, metavar="N", help="turns for each contender (default: 7)")
    args = common.parse(options, argv)
    results, rows = common.Results(args), 200 if args.quick else 6000
    common.say(f"{platform.machine()}, {os.cpu_count()} cores, JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    timed = functools.partial(race, rounds=1 if args.quick else args.rounds, duration=0.01 if args.quick else 0.6)

    def training(entrants: Callable[[], Entrants]) -> dict[str, float]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mvh.FitWarning)  # The data is noise.
            return timed(entrants(), rows // BATCH)

    cases: dict[str, Callable[[], dict[str, float]]] = {
        "RBM 784 x 500": lambda: training(lambda: rbm(rows, 784, 500)),
        "RBM 64 x 32": lambda: training(lambda: rbm(rows, 64, 32)),
        "harmonium, smallNORB size": lambda: training(lambda: harmonium(rows, 1024, 800, 200, False)),
        "harmonium, Poisson view": lambda: training(lambda: harmonium(rows, 1024, 800, 200, True)),
        "Gibbs 784 x 500": lambda: timed(sweeps(784, 500, False), 1),
        "Gibbs 64 x 32": lambda: timed(sweeps(64, 32, True), 1),
    }
    if args.quick:
        cases = {"RBM 8 x 4": lambda: training(lambda: rbm(rows, 8, 4))}
    for name, measure in (cases | {"commands": lambda: commands(args.quick)}).items():
        results.run(measure, case=name)
    print("Milliseconds a step or sweep; seconds for commands.")
    print(results.table.set_index(["case", "metric"])["value"].round(3).to_string())


if __name__ == "__main__":
    main()
