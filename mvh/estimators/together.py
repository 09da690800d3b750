"""One `fit` across the processes of a job. Each gives its own rows, and all must give the same kind of data."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mvh.data.containers import Name, Table
from mvh.errors import FitWarning
from mvh.estimators.fingerprints import describe_settings
from mvh.training import peers
from mvh.training.devices import chosen_devices, portable, spans_processes

_ROWS_TO_COMPARE = 64


@contextlib.contextmanager
def fitting_together(model: Any) -> Iterator[None]:
    """Around a fit: join the other processes if the model's `devices` include theirs, and check that all agree."""
    asked = getattr(model, "devices", None)
    if asked is None and "devices" in vars(model) and jax.distributed.is_initialized() and jax.process_count() > 1:
        warnings.warn(
            f"This is one of {jax.process_count()} processes, and it fits a model of its own rows alone. For one model"
            " of all the rows pass devices='all'; or, if this is meant, devices=jax.local_devices().",
            FitWarning,
            stacklevel=4,
        )
    devices = chosen_devices(asked)
    with peers.together(spans_processes(devices)):
        if not peers.alone():
            facts = {"JAX's version": jax.__version__, "jax_enable_x64": jax.config.read("jax_enable_x64")}
            facts |= {"devices": portable(devices), "checkpoint": str(model.checkpoint)}
            peers.agree(describe_settings(model) | facts, "Give all the same settings and software.")
        yield


def check_alike(tables: Mapping[Name, Table]) -> None:
    """Refuse views or columns that differ between the processes, and warn of rows that don't."""
    if peers.alone():
        return
    peers.agree({"their views": list(tables)}, "Give all the same views in the same order, with NaN for a missing one.")
    for name, table in tables.items():
        remedy = "Give all the same columns in the same order, with NaN for a missing one."
        peers.agree({f"the shape of a row of view {name!r}": table.shape}, remedy)
        columns = [] if table.columns is None else map(repr, map(table.column, range(table.width)))
        peers.agree({f"column {i} of view {name!r}": column for i, column in enumerate(columns)}, remedy)
        peers.agree(_types(table), "A family is inferred from it. Convert the view to the same types in all.")
    samples = [sample for sample in peers.gather(_sample(tables), "a comparison of rows") if sample]
    if len(set(samples)) < len(samples):
        warnings.warn(
            "Some processes seem to have been given the same rows, which then count several times, and flatter the"
            " held-out score. Give each only its own.",
            FitWarning,
            stacklevel=4,
        )


def _types(table: Table) -> dict[str, Any]:
    """What the choice of families reads from the types, rather than from the values."""
    kinds = np.array([dtype.kind for dtype in table.dtypes])
    flags = [table.column(i) for i in np.flatnonzero(kinds == "b")]
    numeric = table.columns is not None or table.width == 1 or kinds[0] in "biuf"
    return {f"the boolean columns of view {table.name!r}": flags, f"whether view {table.name!r} is numeric": numeric}


def _sample(tables: Mapping[Name, Table]) -> str:
    """A digest of the number of rows and of some cells; empty if there are too few for a match to mean anything."""
    rows = len(next(iter(tables.values())))
    if rows < 8:
        return ""
    chosen = np.linspace(0, rows - 1, _ROWS_TO_COMPARE).astype(int)
    cells = [t.take(chosen).labels(np.arange(0, t.width, -(-t.width // 256))).tolist() for t in tables.values()]
    return hashlib.sha256(repr((rows, cells)).encode()).hexdigest()
