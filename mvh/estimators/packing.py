"""Python values, models among them, as JSON and named arrays.

None, booleans, integers, text, finite floats and lists stand for themselves. Anything else is an object with one
key, which names its type.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from mvh.data.messages import plain
from mvh.estimators.base import Estimator
from mvh.estimators.classes import look_up, refer
from mvh.estimators.encoding import Encoding
from mvh.estimators.schema import Schema
from mvh.estimators.unsaved import NotSaved, unsaved_arguments
from mvh.families import Family, names
from mvh.training.devices import portable

Arrays = dict[str, np.ndarray]
Fallback = Callable[[Any], Any]
"""What to store in place of a value that can't be stored."""

_ENCODING_FIELDS = ("name", "shape", "blocks", "positions", "offset", "scale", "modelled", "constant")


def pack(value: Any) -> tuple[Any, Arrays]:
    """A value as JSON and the arrays that it refers to. Fitted models keep what they learned."""
    packer = _Packer()
    return packer.pack(value, _refuse), packer.arrays


def unpack(content: Any, arrays: Arrays, classes: Sequence[type] = ()) -> Any:
    """The inverse of `pack`. `classes` are the unregistered energies and models that the value needs."""
    if isinstance(content, list):
        return [unpack(item, arrays, classes) for item in content]
    if not isinstance(content, dict):
        return content
    ((kind, body),) = content.items()
    match kind:
        case "array":
            return arrays[body]
        case "class":
            return look_up(body, classes)
        case "family":
            return names.from_json(body)
        case "own_family":
            cls, shape, options = unpack(body, arrays, classes)
            return cls(shape[0] if len(shape) == 1 else shape, **options)
        case "object" | "schema":
            fields = {key: unpack(item, arrays, classes) for key, item in body.items()}
            return _build(**fields) if kind == "object" else _schema(**fields)
        case "family_class":
            return names.FAMILIES[body]
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "not_saved": NotSaved,
    }
    return builders[kind](unpack(body, arrays, classes))


class _Packer:
    def __init__(self) -> None:
        self.arrays: Arrays = {}

    def pack(self, value: Any, fallback: Fallback) -> Any:
        value = plain(value)
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, jax.Device):
            return portable(value)
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, list | range):
            return [self.pack(item, fallback) for item in value]
        if type(value) is tuple:  # Not its subclasses: an Optax transformation is one.
            return {"tuple": [self.pack(item, fallback) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [self.pack(list(pair), fallback) for pair in value.items()]}
        if isinstance(value, np.ndarray | jax.Array) and np.dtype(_dtype(value)).kind in "biuf":
            spread = not getattr(value, "is_fully_addressable", True)  # Only in the checkpoint of several processes.
            self.arrays[key := str(len(self.arrays))] = value if spread else np.asarray(value)  # type: ignore[assignment]
            return {"array": key}
        if isinstance(value, Family) and type(value) in names.FAMILIES.values():
            return {"family": names.to_json(value)}
        if isinstance(value, Family):
            return {"own_family": self.pack([type(value), value.unit_shape, value.options], _refuse)}
        if isinstance(value, Schema):
            return {"schema": self._schema(value)}
        if isinstance(value, NotSaved):
            return {"not_saved": value.what}
        if isinstance(value, type):
            if name := next((name for name, cls in names.FAMILIES.items() if cls is value), None):
                return {"family_class": name}
            if reference := refer(value):
                return {"class": reference}
        elif hasattr(value, "get_params") and (reference := refer(type(value))):
            return {"object": self._object(value, reference)}
        return self.pack(fallback(value), _refuse)

    def _object(self, value: Any, reference: dict[str, str]) -> dict[str, Any]:
        body = {"cls": {"class": reference}, "params": self.pack(value.get_params(deep=False), _not_saved)}
        if isinstance(value, Estimator) and value.__sklearn_is_fitted__():
            meta, arrays = value._state()
            fitted = {
                "schema": value.schema_,
                "notes": value.notes_,
                "seed": value.seed_,
                "meta": meta,
                "arrays": arrays,
            }
            body["fitted"] = self.pack(fitted, _refuse)
        return body

    def _schema(self, schema: Schema) -> dict[str, Any]:
        views = []
        for view in schema.views.values():
            columns = None if view.columns is None else (list(view.columns), list(view.columns.names))
            # Labels that can't be stored, such as dates, become text; they are matched as text too.
            labels = self.pack({"columns": columns, "classes": view.classes} | _if_set(view, "categories"), str)
            fields = self.pack(
                {name: getattr(view, name) for name in _ENCODING_FIELDS} | _if_set(view, "limits"), _refuse
            )
            views.append({"dict": fields["dict"] + labels["dict"]})
        rest = {"stems": schema.stems, "means": schema.means, "target": schema.target}
        return {"views": views} | {key: self.pack(item, _refuse) for key, item in rest.items()}


def _if_set(view: Encoding, field: str) -> dict[str, Any]:
    """An optional field, which a file leaves out if it is None."""
    return {} if getattr(view, field) is None else {field: getattr(view, field)}


def _dtype(array: Any) -> Any:
    return object if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended) else array.dtype


def _refuse(value: Any) -> Any:
    raise ValueError(f"A model file can't hold {value!r}. It holds numbers, text, arrays and families.")


def _not_saved(value: Any) -> NotSaved:
    return NotSaved(getattr(value, "__name__", type(value).__name__))


def _build(cls: type, params: dict[str, Any], fitted: dict[str, Any] | None = None) -> Any:
    model = cls(**params)
    if fitted is not None:
        model.schema_, model.seed_ = fitted["schema"], fitted["seed"]
        model.notes_ = list(dict.fromkeys([*fitted["notes"], *unsaved_arguments(model)]))
        model._restore(fitted["meta"], fitted["arrays"])
    return model


def _schema(views: list[dict[str, Any]], **rest: Any) -> Schema:
    for view in views:
        view["columns"] = _columns(view["columns"])
    return Schema({view["name"]: Encoding(**view) for view in views}, **rest)


def _columns(saved: tuple[list[Any], list[Any]] | None) -> pd.Index | None:
    if saved is None:
        return None
    labels, level_names = saved
    if len(level_names) > 1:
        return pd.MultiIndex.from_tuples(labels, names=level_names)
    return pd.Index(labels, name=level_names[0], tupleize_cols=False)
