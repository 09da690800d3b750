"""What the experiments share: arguments, data, the user's models, and a table of results that lets a run resume."""

import argparse
import functools
import hashlib
import importlib.util
import os
import platform
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import jax
import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone

import mvh

Outcome = Mapping[str, Any]
"""Name -> a number, which goes into the table, or an array, which is kept for the figures."""


def parser(name: str, description: str | None, *, models: bool = True) -> argparse.ArgumentParser:
    """The arguments of every experiment. A script may add its own before calling `parse`.

    A script that measures particular models, and so has no place for a user's, passes `models=False`.
    """
    found = argparse.ArgumentParser(
        f"{name}.py", description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    found.add_argument("--quick", action="store_true", help="tiny models on generated data, to check that it runs")
    found.add_argument("--data", type=Path, metavar="DIR", help="read the data from this folder, and download nothing")
    found.add_argument("--out", type=Path, metavar="DIR", help=f"where to write (default: results/{name})")
    found.add_argument("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    found.add_argument("--seeds", type=int, metavar="N", help="how many seeds to run")
    found.add_argument("--only", default="", metavar="REGEX", help="run only the rows whose label matches")
    found.set_defaults(model=[])
    if models:
        about = "add your own Energy subclass, estimator class or instance to the table; may be repeated"
        found.add_argument("--model", action="append", metavar="FILE.py:NAME", help=about)
    return found


def parse(options: argparse.ArgumentParser, argv: list[str] | None = None, *, seeds: int = 1) -> argparse.Namespace:
    """The arguments with their defaults filled in. `seeds` becomes a range, and `only` a compiled pattern."""
    args = options.parse_args(argv)
    if args.seed < 0 or (args.seeds is not None and args.seeds < 1):
        options.error("--seed must be 0 or more, and --seeds 1 or more")
    try:
        args.only = re.compile(args.only)
    except re.error as error:
        options.error(f"--only must be a regular expression: {error}")
    args.seeds = range(args.seed, args.seed + (args.seeds or (1 if args.quick else seeds)))
    args.out = args.out or Path("results", Path(options.prog).stem + "-quick" * args.quick)
    try:
        user_models(args, args.seed)
    except UnusableModel as error:
        options.error(str(error))
    return args


class UnusableModel(Exception):
    """--model names nothing that can be fitted."""


def user_models(args: argparse.Namespace, seed: int, **settings: Any) -> dict[str, Any]:
    """Label -> a new, unfitted estimator for each --model.

    A label ends in a digest of the model's file, so that an edited model gets new rows where the old would be resumed.

    Args:
        args: The result of `parse`.
        seed: Each model's `random_state`.
        settings: Options that the task needs, such as `target`. A model takes those that it has and has left at None.
    """
    models = {}
    for spec in args.model:
        file, _, name = spec.rpartition(":")
        path = Path(file).expanduser().resolve()
        if path.suffix != ".py" or not name:
            raise UnusableModel(f"--model needs the form FILE.py:NAME, such as wings.py:Wings, not {spec!r}")
        if not path.is_file():
            raise UnusableModel(f"--model {spec}: there is no file {file}")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:6]
        model = _estimator(_run_file(path, digest), name, spec, args.quick)
        options = model.get_params(deep=False)
        changes = {key: value for key, value in settings.items() if key in options and options[key] is None}
        changes |= {"random_state": seed} if "random_state" in options else {}
        models[f"{name} [{digest}]"] = model.set_params(**changes)
    return models


@functools.cache
def _run_file(path: Path, digest: str) -> ModuleType:
    """Run a user's file once. As under `python file.py`, it may import the modules beside it."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digest}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _estimator(module: ModuleType, name: str, spec: str, quick: bool) -> Any:
    """A new estimator from what the module calls `name`. An energy is wrapped in `EnergyModel`."""
    kinds = {key: x if isinstance(x, type) else type(x) for key, x in vars(module).items()}
    usable = [key for key, cls in kinds.items() if issubclass(cls, mvh.Energy) or hasattr(cls, "get_params")]
    if name not in usable:
        raise UnusableModel(f"--model {spec}: no energy or estimator has that name. The file has {usable or 'none'}")
    found = getattr(module, name)
    if issubclass(kinds[name], mvh.Energy):
        return mvh.EnergyModel(found, epochs=1 if quick else None)
    return found() if isinstance(found, type) else clone(found)


def say(message: str) -> None:
    """Progress and notes go to standard error."""
    print(message, file=sys.stderr, flush=True)


def stop(message: str) -> NoReturn:
    """End on a user's mistake."""
    say(message)
    raise SystemExit(2)


def find_data(args: argparse.Namespace, *patterns: str, how: str = "") -> Path:
    """The first path that matches a pattern, in --data or else in $MVH_DATA.

    The first pattern is a file of `mvh.datasets.fetch`, such as "mfeat.npz" or "cll/metadata.txt". Without --data, it
    is downloaded if nothing matches. `how` tells the user of other ways to supply the data.
    """
    folder = args.data or os.environ.get("MVH_DATA")
    for pattern in patterns if folder else ():
        for path in sorted(Path(folder or "").expanduser().glob(pattern)):
            return path
    if args.data:
        stop(f"{str(args.data)!r} has no {' or '.join(patterns)}. Leave out --data to download it. {how}".rstrip())
    name, *inside = Path(patterns[0]).parts
    try:
        return mvh.datasets.fetch(Path(name).stem).joinpath(*inside)
    except (OSError, ValueError, ImportError) as error:
        stop(f"{error}\n--quick needs no data. {how}".rstrip())


def commit() -> str:
    """The commit that is checked out, with "+changes" if the code differs from it. "unknown" outside a clone."""
    git = functools.partial(subprocess.run, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    try:
        head = git(["git", "rev-parse", "--short=10", "HEAD"]).stdout.strip()
        changes = git(["git", "--no-optional-locks", "status", "--porcelain", "mvh", "zoo", "experiments/*.py"]).stdout
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return head + "+changes" * bool(changes)


def hardware() -> str:
    """The processor, how many of its cores this process may use, any accelerators, and JAX's version."""
    cpuinfo, cores, devices = Path("/proc/cpuinfo"), joblib.cpu_count(), jax.devices()
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    parts = [names[0].strip() if names else platform.machine(), f"{cores} core{'s' * (cores > 1)}"]
    if devices[0].platform != "cpu":
        parts.append(f"{len(devices)} x {devices[0].device_kind}")
    return ", ".join([*parts, f"JAX {jax.__version__}"])


def read_results(path: Path) -> pd.DataFrame:
    """A table that `Results` wrote. Only `value` may be missing, and a commit stays text even if it is all digits."""
    return pd.read_csv(path, keep_default_na=False, na_values={"value": [""]}, dtype={"commit": str})


class Results:
    """`results.csv`: the columns of each row's key, then metric, value, seconds, note, commit and hardware.

    If a key has no seed, the row records --seed.

    A row that is in the file is not run again. Delete its lines, or the folder, to repeat it.
    """

    def __init__(self, args: argparse.Namespace, *data: Any) -> None:
        """`data` are the arrays that the results depend on, so that two data sets never share a table."""
        self.out, self.only = Path(args.out).expanduser(), args.only
        self.path, self._work = self.out / "results.csv", self.out / "work"
        self._seed, self._origin = args.seed, {"commit": commit(), "hardware": hardware()}
        digest = hashlib.sha256(bytes([args.quick]))
        for array in data:
            digest.update(np.ascontiguousarray(array, np.float32).tobytes())
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            stamp = self._work / "data.sha256"
            if self.path.exists() and not (stamp.exists() and stamp.read_text() == digest.hexdigest()):
                stop(f"{self.path} is from a run on other data. Delete it, or give another --out.")
            stamp.write_text(digest.hexdigest())
        except OSError as error:
            stop(f"Can't write in {str(self.out)!r}: {error.strerror}. Give another --out.")
        if others := sorted(set(self.table.get("commit", ())) - {self._origin["commit"], ""}):
            say(f"Keeping the rows from commit {', '.join(others)} in {self.path}. Delete {self.out} to repeat them.")

    @property
    def table(self) -> pd.DataFrame:
        """Everything so far."""
        if not self.path.exists():
            return pd.DataFrame(columns=["metric", "value", "seconds", "note"])
        return read_results(self.path)

    def run(self, measure: Callable[[], Outcome], **key: Any) -> None:
        """Record `measure()` under a key such as `model="ridge", seed=0`. If it diverges, record that instead.

        Every row of a table has the same key names. `seconds` is processor time, compilation included.
        """
        label, table = " ".join(map(str, key.values())), self.table
        done = len(table) and (table[list(key)].astype(str) == [str(x) for x in key.values()]).all(axis=1).any()
        if done or not self.only.search(label):
            return
        start, notes = time.process_time(), []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", mvh.FitWarning)
            try:
                outcome = measure()
            except mvh.DivergenceError as error:
                outcome, notes = {"diverged": 1}, [str(error)]
        note = " ".join(dict.fromkeys([*notes, *(str(w.message) for w in caught if w.category is mvh.FitWarning)]))
        seconds = round(time.process_time() - start, 1)
        numbers = {name: float(x) for name, x in outcome.items() if not np.ndim(x)}
        if arrays := {name: x for name, x in outcome.items() if np.ndim(x)}:
            np.savez(self.file(".npz", **key), **arrays)
        row = key | {"seed": key.get("seed", self._seed)}
        record = {"seconds": seconds, "note": note, **self._origin}
        rows = pd.DataFrame([{**row, "metric": m, "value": x, **record} for m, x in numbers.items()])
        partial = self._work / f"results-{os.getpid()}.csv"
        (pd.concat([self.table, rows]) if self.path.exists() else rows).to_csv(partial, index=False)
        partial.replace(self.path)
        say(f"{label}: {', '.join(f'{name} {x:.4g}' for name, x in numbers.items())} ({seconds} s) {note}".rstrip())

    def file(self, suffix: str, **key: Any) -> Path:
        """A path for a row's own use, such as a checkpoint."""
        return self._work / (re.sub(r"\W+", "-", " ".join(map(str, key.values()))) + suffix)

    def arrays(self, **key: Any) -> dict[str, np.ndarray]:
        """The arrays that a row's `measure` returned; none if it hasn't run, or diverged."""
        if not (path := self.file(".npz", **key)).exists():
            return {}
        with np.load(path) as found:
            return dict(found)

    def summary(self, *by: str, **only: Any) -> str:
        """For each combination of these columns, each metric's median and range over the others, such as the seed.

        `only` keeps the rows that have some values, as in `part="planted"`.
        """

        def cell(x: pd.Series) -> str:
            if x.name[-1] == "diverged":  # type: ignore[index]
                return f"{len(x)} run{'s' * (len(x) > 1)}"
            return f"{x.median():.4f}" + (f" ({x.min():.4f} to {x.max():.4f})" if len(x) > 1 else "")

        if not len(table := self.table):
            return "No rows have been run."
        for name, value in only.items():
            table = table[table[name] == value]
        cells = table.groupby([*by, "metric"], sort=False)["value"].apply(cell).reset_index()
        wide = cells.pivot_table("value", list(by), "metric", aggfunc="first", fill_value="", sort=False)
        return str(wide.rename_axis(columns=None).to_string())
