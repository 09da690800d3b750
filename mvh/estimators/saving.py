"""A Flax module's arrays: their size before they exist, and their names in a saved file.

How a saved model refers to a class. A name in a file is only ever looked up in a fixed list, never imported.

The file under every saved model: safetensors arrays, and one versioned, checksummed JSON document.

Python values, models among them, as JSON and named arrays.

None, booleans, integers, text, finite floats and lists stand for themselves. Anything else is an object with one
key, which names its type.

Saving and loading fitted models.
"""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
from flax import nnx

import mvh
from mvh.data.io.atomic import atomic_write
from mvh.data.messages import plain
from mvh.energies.base import Energy
from mvh.estimators.base import Estimator
from mvh.estimators.registry import check_packages, model_class, model_names, packages_behind, registered_name
from mvh.estimators.settings import NotSaved, unsaved_arguments
from mvh.families import Family, names
from mvh.schema.encoding import Encoding
from mvh.schema.limits import check_memory
from mvh.schema.schema import Schema
from mvh.training.sharding import portable

_COPIES_IN_TRAINING = 8
"""The parameters, their gradient, Adam's two moments, their average, the best so far, and room to work."""
_last_size: dict[Hashable, int] = {}
"""Tracing a constructor takes as long as hundreds of small steps, and searches fit one design many times."""


def check_model_size(title: str, build: Callable[[], nnx.Module], key: Hashable) -> None:
    """Refuse a model that can't be trained in memory, without making it. Models with equal keys are equally large."""
    if (size := _last_size.get(key)) is None:
        shapes = []
        with contextlib.suppress(jax.errors.JAXTypeError):  # A constructor that needs real values can't be sized.
            shapes = jax.eval_shape(lambda: jax.tree.leaves(build()))
        _last_size.clear()
        _last_size[key] = size = sum(x.size * x.dtype.itemsize for x in shapes)
    check_memory(_COPIES_IN_TRAINING * size, f"Training this {title}", "Use fewer hidden units or columns.")


def named_arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    """Path of attribute names -> array. Random-number streams are left out: an energy never draws from one."""
    return {name: np.asarray(x[...]) for name, x in _leaves(nnx.state(module)).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """The inverse of `named_arrays`. The module must have exactly these arrays."""
    state = nnx.state(module)
    leaves = _leaves(state)
    for name in sorted(leaves.keys() | arrays.keys()):
        shapes = [tuple(found[name].shape) if name in found else "absent" for found in (arrays, leaves)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"The array {name} is {shapes[0]} in the file and {shapes[1]} in {type(module).__name__}. Load it with"
                " the version of that class that saved it."
            )
    pairs = [(path, jnp.asarray(arrays[_name(path)])) for path, _ in nnx.to_flat_state(state) if _name(path) in leaves]
    nnx.update(module, nnx.traversals.unflatten_mapping(dict(pairs)))


def _leaves(state: nnx.State) -> dict[str, jax.Array]:
    return {_name(path): x for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.RngState)}


def _name(path: tuple) -> str:
    return "/".join(map(str, path))


def refer(cls: type) -> dict[str, str] | None:
    """A reference to a model, energy, network, family or built-in trainer class; None for any other class."""
    if _is_public(cls.__name__) and getattr(mvh, cls.__name__) is cls:
        return {"public": cls.__name__}
    if issubclass(cls, Estimator | Energy) and (name := registered_name(cls)):
        return {"model": name}
    if issubclass(cls, Energy):
        for name in model_names():
            with contextlib.suppress(ImportError):  # Another model's broken install mustn't stop a save.
                if getattr(model_class(name), "Energy", None) is cls:
                    return {"energy_of": name}
    return {"own": cls.__qualname__} if issubclass(cls, Estimator | Family | nnx.Module) else None


def look_up(reference: Mapping[str, str], own: Sequence[type]) -> Any:
    """The class that `refer` described. Unregistered ones must be among `own`."""
    ((kind, name),) = reference.items()
    if kind == "public" and _is_public(name):
        return getattr(mvh, name)
    if kind in ("model", "energy_of"):
        if name not in model_names():
            raise ValueError(
                f"The model {name!r} is not installed. Install the package that provides it, or upgrade mvh."
            )
        return model_class(name) if kind == "model" else model_class(name).Energy
    if kind != "own":
        raise ValueError(f"This version of mvh has no {name!r}. Upgrade mvh.")
    short = name.rpartition(".")[2]
    found = {cls for cls in own if cls.__qualname__ == name} or {cls for cls in own if cls.__name__ == short}
    if len(found) != 1:
        given = f" (got {', '.join(cls.__qualname__ for cls in own)})" if own else ""
        raise ValueError(
            f"The model was built from the class {short}, and a saved model holds no code. Import the class and pass"
            f" it{given}: mvh.load(path, energy={short}), or a list if there are several."
        )
    return found.pop()


def _is_public(name: str) -> bool:
    """Whether this is one of mvh's own models or trainers."""
    return name in mvh.__all__ and name[0].isupper() and hasattr(getattr(mvh, name), "get_params")


FORMAT = 1
_KEY = "mvh"
_OPENING = b'{"__metadata__":{"mvh":'
"""What follows the header's eight-byte length. It tells a damaged file of ours from somebody else's."""


def write_archive(path: str | os.PathLike[str], content: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Write JSON values and named arrays to one file, atomically."""
    # safetensors writes an array's buffer as it lies, whatever its strides.
    arrays = {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    document = {"format": FORMAT, "mvh": mvh.__version__, "sha256": _digest(content, arrays), "content": content}
    if packages := packages_behind(content):
        document["packages"] = packages
    with atomic_write(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, {_KEY: json.dumps(document, allow_nan=False)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Can't write {os.fspath(path)!r}: {error}") from error


def read_archive(path: str | os.PathLike[str]) -> tuple[Any, dict[str, np.ndarray]]:
    """What `write_archive` wrote. Any other file is a ValueError that says what is wrong with it."""
    name, path = repr(os.fspath(path)), Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{name} is a folder, not a saved model.")
    with path.open("rb") as file:
        opening = file.read(8 + len(_OPENING))[8:]
    damaged = f"{name} is truncated or damaged. Copy it again from its source, or fit the model again."
    foreign = f"{name} is not an mvh model file. Those are written by `model.save` and `mvh fit`."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(foreign)
            document = json.loads(text)
            if document["format"] > FORMAT:
                raise ValueError(
                    f"{name} is in format {document['format']}, written by the newer mvh {document.get('mvh')}. This is"
                    f" mvh {mvh.__version__}, which reads formats up to {FORMAT}. Upgrade mvh to load it."
                )
            arrays = {key: np.array(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        intact = document["sha256"] == _digest(document["content"], arrays)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        if not opening:
            raise ValueError(f"{name} is empty or truncated, and is not an mvh model file.") from error
        raise ValueError(damaged if _OPENING.startswith(opening) else foreign) from error
    packages = document.get("packages", {})  # The checksum doesn't cover this entry.
    well_formed = isinstance(packages, dict) and all(isinstance(package, str) for package in packages.values())
    if not (intact and well_formed):
        raise ValueError(damaged)
    check_packages(packages, name)
    return document["content"], arrays


def _digest(content: Any, arrays: Mapping[str, np.ndarray]) -> str:
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([content, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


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


def save(model: Estimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, atomically."""
    write_archive(path, *pack(model))


def load(path: str | os.PathLike[str], *, energy: type | Sequence[type] | None = None) -> Any:
    """Read a model that `save` wrote. Nothing in the file is run or imported.

    Args:
        path: the file.
        energy: your own `Energy` class, if the model was built from one, or a list of them for a stack. Your own
            subclass of a model or of `Family` goes here too.
    """
    classes: list[Any] = [] if energy is None else list(energy) if isinstance(energy, list | tuple) else [energy]
    if not all(isinstance(cls, type) for cls in classes):
        raise ValueError(f"energy must be a class or a list of classes; got {energy!r}.")
    content, arrays = read_archive(path)
    problem = f"Can't load {os.fspath(path)!r}."
    try:
        model = unpack(content, arrays, classes)
    except ValueError as error:
        raise ValueError(f"{problem} {error}") from error
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(
            f"{problem} Its contents don't fit the model's code ({type(error).__name__}: {error}). Use the versions of"
            " mvh and of your own classes that saved it."
        ) from error
    if not isinstance(model, Estimator) or not model.__sklearn_is_fitted__():
        raise ValueError(f"{problem} It holds no fitted model. If it is a checkpoint, pass it to fit as checkpoint=.")
    return model
