"""Seconds to a first answer: a default fit and one prediction, each in a new process with no compilation cache.

Imports are not counted. The base is 380 rows and three views of 30 columns. It needs no data.
"""

import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import common
import declared
import jax
import numpy as np

import mvh
from mvh import zoo

MODELS: dict[str, Any] = {
    "default": zoo.MultiViewHarmonium,
    "RDBN": zoo.RDBN,
    "declared": functools.partial(mvh.EnergyModel, declared.Harmonium),
}
CASES: dict[str, dict[str, Any]] = {
    "base": {},
    "300 columns a view": {"columns": 300},
    "30 views": {"n_views": 30},
    "a class column": {"classes": 10},
    "a class column, 450 rows": {"classes": 10, "rows": 450},
    "RDBN": {"model": "RDBN"},
    "a declared energy": {"model": "declared"},
}


def generated(rows: int = 380, n_views: int = 3, columns: int = 30, classes: int = 0) -> dict[str, np.ndarray]:
    """Views of ten factors and noise, and perhaps the factor that is largest as a class."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(rows, 10))
    views = {f"v{i}": z @ rng.normal(size=(10, columns)) + 2 * rng.normal(size=(rows, columns)) for i in range(n_views)}
    return views | ({"kind": z[:, :classes].argmax(axis=1).astype(str)} if classes else {})


def first_answer(seed: int, model: str = "default", **shape: int) -> dict[str, float]:
    """Wall seconds in all, and those of them in which JAX traced, lowered or compiled."""
    jax.config.update("jax_enable_compilation_cache", False)
    spans: list[tuple[float, float]] = []

    def record(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(record)
    views, start = generated(**shape), time.perf_counter()
    MODELS[model](random_state=seed).fit(views).predict({"v0": views["v0"]}, "v1")
    seconds, compiling, reached = time.perf_counter() - start, 0.0, 0.0
    for first, last in sorted(spans):  # Spans nest, so each moment is counted once.
        compiling, reached = compiling + max(last - max(first, reached), 0), max(reached, last)
    return {"wall seconds": seconds, "compiling": compiling}


def in_a_new_process(seed: int, case: dict[str, Any]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_answer, seed, **case).result()


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("waiting", __doc__, models=False), argv, seeds=3)
    results = common.Results(args)
    for seed in args.seeds:
        for name, case in ({"small": {"rows": 60, "n_views": 2, "columns": 4}} if args.quick else CASES).items():
            results.run(functools.partial(in_a_new_process, seed, case), case=name, seed=seed)
    print(results.summary("case"))


if __name__ == "__main__":
    main()
