"""How time and memory grow with the rows and the columns, for memory-mapped and for sparse data.

Each case runs in a new process: `fit`, then `transform`, `predict` and `score_samples` on all the rows. Each of the
last three first runs on fewer rows. So does the RBM's fit, of one epoch, so that its figures are free of compilation.
The default harmonium takes its sizes from the data, so its fit includes compilation, with no cache.
The baselines are only timed, for a fit and one prediction.

Memory is the peak of the process's anonymous resident pages during the call, sampled every 5 ms, less what it held with
the data loaded before the fit, and less the call's result. Pages of a mapped file are not anonymous: they are the
system's cache, which it drops at need. It needs Linux.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import common
import jax
import numpy as np
from scipy import sparse

import mvh
from mvh import zoo

TALL, WIDE = [(100_000, 50), (1_000_000, 50)], [(1500, 2000), (1500, 20_000)]
QUICK_SIZES = [(200, 30)]
MODELS: dict[str, Callable[[int], Any]] = {
    "rbm": lambda seed: zoo.RBM(12, trainer=mvh.CD(), epochs=1, optimizer="adam", random_state=seed),
    "multi-view-harmonium": lambda seed: zoo.MultiViewHarmonium(random_state=seed),
}
BASELINES = "RidgeBaseline", "NeighborsBaseline", "KernelRidgeBaseline", "CCA", "LinearGaussian"
BASELINE_SIZES = [(100_000, 50), (1500, 20_000)]
FACTORS, PREDICTED_COLUMNS = 5, 10
WARM_UP_ROWS = 4200
"""More than a whole part of a table, so that the programs for both large and small parts get compiled."""
STATUS = Path("/proc/self/status")


def write_data(folder: Path, rows: int, columns: int, seed: int) -> None:
    """Two views of the same factors, of which a tenth of the values aren't zero: as .npy, and the same as CSR."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((rows, FACTORS), np.float32)
    for name, width in {"x": columns - PREDICTED_COLUMNS, "y": PREDICTED_COLUMNS}.items():
        loadings = rng.standard_normal((FACTORS, width), np.float32)
        loadings *= 0.9 / np.linalg.norm(loadings, axis=0)
        x, parts = np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, (rows, width)), []
        for start in range(0, rows, step := max(2**22 // width, 1)):
            signal = factors[start : start + step] @ loadings
            x[start : start + step] = np.maximum(
                signal + 0.44 * rng.standard_normal(signal.shape, np.float32) - 1.28, 0
            )
            parts.append(sparse.csr_array(x[start : start + step]))
        x.flush()
        sparse.save_npz(folder / f"{name}.npz", sparse.vstack(parts, "csr"), compressed=False)


def anonymous_mib() -> float:
    """The memory that this process has allocated and touched."""
    return int(re.findall(r"RssAnon:\s*(\d+)", STATUS.read_text())[0]) / 1024


def settled_mib() -> float:
    """The same, once freed memory has gone back to the system. Kept for reuse, it would blur one call into the next."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return anonymous_mib()


@contextlib.contextmanager
def watching_memory() -> Iterator[list[float]]:
    """A list of one number, which is the peak so far."""
    peak, done = [anonymous_mib()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], anonymous_mib())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def measure(model_name: str, kind: str, folder: Path, seed: int) -> tuple[dict[str, float], list[str]]:
    """One case's figures, and its warnings."""
    load: Any = functools.partial(np.load, mmap_mode="r") if kind == "memmap" else sparse.load_npz
    views = mvh.Views({name: load(folder / f"{name}.{'npy' if kind == 'memmap' else 'npz'}") for name in "xy"})
    model, figures = MODELS[model_name](seed), {}
    calls = {
        "fit": model.fit,
        "transform": model.transform,
        "predict": functools.partial(model.predict, view="y"),
        "score_samples": model.score_samples,
    }
    if model_name == "rbm":
        with warnings.catch_warnings(action="ignore"):
            for call in calls.values():
                call(views[:256])
    loaded = settled_mib()
    with warnings.catch_warnings(record=True) as caught:
        for name, call in calls.items():
            if name != "fit":
                call(views[:WARM_UP_ROWS])
                settled_mib()
            wall, processor = time.perf_counter(), time.process_time()
            with watching_memory() as peak:
                result = call(views)
            figures[f"{name}_seconds"] = time.perf_counter() - wall
            figures[f"{name}_cpu_seconds"] = time.process_time() - processor
            figures[f"{name}_mib"] = peak[0] - loaded - getattr(result, "nbytes", 0) / 2**20
            del result
        figures["score"] = model.score(views[:1000])
    # The cost of a row depends on the size that the model chose.
    if isinstance(model, mvh.EnergyModel):
        figures["hidden_units"] = sum(family.size for family in model.energy_.hidden.values())
    return figures, [str(warning.message) for warning in caught]


def baseline_seconds(model: Any, folder: Path) -> dict[str, float]:
    """The time of a fit to rows in memory, and of a prediction for 100 of them."""
    views, start = {name: np.load(folder / f"{name}.npy") for name in "xy"}, time.perf_counter()
    model.fit(views).predict({"x": views["x"][:100]}, "y")
    return {"wall seconds": time.perf_counter() - start}


def set_cache(folder: Path | None) -> None:
    """Keep compiled code in this folder, or nowhere."""
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(argv: list[str] | None = None) -> None:
    options = common.parser("size", __doc__, models=False)
    options.add_argument("--all", action="store_true", help="give the harmonium both kinds of data at every size")
    args = common.parse(options, argv)
    if not STATUS.exists():
        common.stop(f"This experiment reads {STATUS}, which only Linux has.")
    results = common.Results(args)

    def case(model: str, kind: str, folder: Path, size: tuple[int, int], seed: int) -> common.Outcome:
        if not any(folder.iterdir()):
            write_data(folder, *size, seed)
        if model not in MODELS:
            return baseline_seconds(getattr(zoo, model)(random_state=seed), folder)
        cache = results.file("", cache="compiled") if model == "rbm" else None  # It only shortens the unmeasured runs.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_cache, (cache,)) as process:
            figures, doubts = process.submit(measure, model, kind, folder, seed).result()
        for doubt in doubts:
            warnings.warn(doubt, mvh.FitWarning, stacklevel=1)
        return figures

    for seed in args.seeds:
        for rows, columns in QUICK_SIZES if args.quick else TALL + WIDE:
            with tempfile.TemporaryDirectory(dir=results.out) as folder:
                usual = "sparse" if (rows, columns) in WIDE else "memmap"
                cases = [(model, kind) for model in MODELS for kind in ("memmap", "sparse")]
                cases = [(model, kind) for model, kind in cases if args.all or model == "rbm" or kind == usual]
                cases += [(name, "dense") for name in BASELINES if (rows, columns) in BASELINE_SIZES]
                for model, kind in cases:
                    run = functools.partial(case, model, kind, Path(folder), (rows, columns), seed)
                    results.run(run, model=model, data=kind, rows=rows, columns=columns, seed=seed)
    print(results.summary("model", "data", "rows", "columns"))


if __name__ == "__main__":
    main()
