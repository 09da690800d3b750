"""The exact test log-likelihood of a default RBM with 23 hidden units, and AIS beside the exact log Z.

Larochelle and Murray (2011) give -15.15 on mushrooms and -277.37 on nips for an RBM of this size. Writes results.csv.
"""

import functools
import time
from pathlib import Path

import common
import jax
import numpy as np

import mvh
from mvh import zoo

FILE = "binary_density.npz"
NAMES = ("mushrooms", "nips")


def splits(data_dir: Path | str | None, quick: bool) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Name -> its training and test rows. The quick run's are noisy copies of three patterns."""
    if quick or data_dir is None:
        rng = np.random.default_rng(0)
        rows = (rng.random((3, 12)) < 0.5)[rng.integers(3, size=300)] ^ (rng.random((300, 12)) < 0.1)
        return {"generated": (rows[:200], rows[200:])}
    with np.load(Path(data_dir).expanduser() / FILE) as found:
        return {name: (found[f"{name}_train"], found[f"{name}_test"]) for name in NAMES}


def measure(train: np.ndarray, test: np.ndarray, seed: int, quick: bool) -> dict[str, float]:
    """Fit, and score every column of the test rows."""
    start = time.process_time()
    model = zoo.RBM(3, trainer=mvh.CD(), epochs=100) if quick else zoo.RBM(23)
    energy = model.set_params(random_state=seed).fit({"v": train}).energy_
    seconds, key = time.process_time() - start, jax.random.key(seed)
    exact = mvh.log_partition(key, energy, method="exact").value
    annealed = mvh.log_partition(key, energy, method="ais", data={"v": train}, steps=100 if quick else None)
    return {
        "test log-likelihood": -np.asarray(mvh.free_energy(energy, {"v": test}), float).mean() - exact,
        "exact log Z": exact,
        "AIS log Z": annealed.value,
        "AIS standard error": annealed.stderr,
        "AIS effective sample size": annealed.ess or np.nan,
        "AIS in reverse": annealed.reverse or np.nan,
        "fit seconds": seconds,
    }


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("likelihood", __doc__, models=False), argv, seeds=3)
    data = splits(None if args.quick else common.find_data(args, FILE).parent, args.quick)
    results = common.Results(args, *(x for pair in data.values() for x in pair))
    for seed in args.seeds:
        for name, (train, test) in data.items():
            results.run(functools.partial(measure, train, test, seed, args.quick), data=name, seed=seed)
    print(results.summary("data"))


if __name__ == "__main__":
    main()
