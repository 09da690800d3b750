"""Small data sets to try an estimator on, the most demanding first. All are driven by two factors, and have gaps."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import get_tags

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.families import Family
from mvh.testing.guessing import IMAGE, view_names

ROWS = 60
LABEL = "label"
_KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "real": lambda x: x + 8,
    "counts": lambda x: np.round(np.exp(x / 3)).clip(0, 4),
    "binary": lambda x: 1.0 * (x > 0),
    "signs": np.sign,
}
_WIDTH = (4,)


def stand_ins(estimator: Any, seed: int, wanted: Sequence[Name]) -> Iterator[dict[Name, Any]]:
    """Views that the estimator might take. `wanted` are the names of views that it was seen to ask for."""
    name = estimator.get_params(deep=False).get("sequences")
    for views in _measurements(estimator, seed, wanted):
        yield ({} if name is None else {name: np.arange(ROWS) // 25}) | views


def _measurements(estimator: Any, seed: int, wanted: Sequence[Name]) -> Iterator[dict[Name, Any]]:
    params, tags = estimator.get_params(deep=False), get_tags(estimator).input_tags
    families, target = params.get("families"), params.get("target")
    if not wanted and not families and tags.two_d_array:
        views = awkward(seed, odd_units=params.get("scale", True), image=IMAGE if tags.three_d_array else (2, 2))
        label = views.pop(LABEL)
        yield views | {LABEL if target is None else target: label}
    families = families if isinstance(families, Mapping) else dict.fromkeys([*wanted, "x", "y", target], families)
    named = [name for name in dict.fromkeys([*wanted, *_named_in(params)]) if name != target]
    shapes = [IMAGE] if tags.three_d_array else [_WIDTH, IMAGE]
    for shape, names, kind in itertools.product(shapes, view_names(named), _KINDS):
        names = list(dict.fromkeys([*names, *([] if target is None else [target])]))
        own = {name: f.unit_shape if isinstance(f := families.get(name), Family) else shape for name in names}
        yield _plain(own, kind, seed)


def awkward(seed: int, *, odd_units: bool = True, image: tuple[int, int] = (2, 2)) -> dict[Name, Any]:
    """Gaps, missing rows, shuffled ids, awkward names, odd units, constant and empty columns, an image and labels."""
    rng = np.random.default_rng(seed)
    z, ids = rng.normal(size=(ROWS, 2)), pd.Index([f"{i:03}" for i in range(ROWS)], name="id")

    def columns(loadings: Any) -> np.ndarray:
        return z @ loadings + 0.2 * rng.normal(size=(ROWS, len(loadings[0]))) + 12

    a = pd.DataFrame(columns([[1, 0, 1, -1], [0, 1, 1, 2]]), ids, ["a0", "a1", "a2", "a3"])
    a = a.assign(flat=2.5, blank=np.nan)
    a = a.assign(a0=1e7 * a["a0"], a1=1e9 + a["a1"]) if odd_units else a
    a.iloc[::7, 2] = np.nan
    b = pd.DataFrame(columns([[2, 1, -1], [1, -1, 0.5]]), ids, ["b0", "b1", 2]).assign(flag=z.sum(axis=1) > 0)
    pixels = columns(np.indices(image).reshape(2, -1) / (max(image) - 1) * 2 - 0.7)
    pixels[:, -1] = 1
    label = pd.DataFrame({"kind": np.where(z[:, 0] > 0, "high", "low")}, ids)
    label.iloc[3::10] = None
    b = b.iloc[::-1].drop(["005", "055"])
    return {**Views({"größe/a": a, 0: b}), "shared": pixels.reshape(ROWS, *image), LABEL: label}


def _plain(shapes: Mapping[Name, tuple[int, ...]], kind: str, seed: int) -> dict[Name, Any]:
    rng = np.random.default_rng(seed)
    z, views = rng.normal(size=(ROWS, 2)), {}
    for i, (name, shape) in enumerate(shapes.items()):
        signal = np.tensordot(z, rng.normal(size=(2, *shape)), 1)
        views[name] = _KINDS[kind](signal + 0.3 * rng.normal(size=signal.shape))
        views[name][i % 11 :: 11] = np.nan
    return views


def _named_in(params: Mapping[str, Any]) -> list[Name]:
    """The views that an estimator's arguments mention."""
    return [name for key in ("families", "n_private") if isinstance(params.get(key), Mapping) for name in params[key]]
