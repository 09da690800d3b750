"""Saving and loading fitted models, as `.mvh` files that hold no code.

There are two layers, and checkpoints use both:

- `pack` turns a Python value, such as a fitted model, into JSON and named arrays. None, booleans, integers, text,
  finite floats and lists stand for themselves. Anything else is a JSON object with one key, which names its type.
- `write_archive` stores those in a safetensors file, whose metadata is one versioned and checksummed JSON document.

A class is stored by name. That name is only ever looked up among mvh's public classes, the registered models and the
classes that the caller passes, so a file can't choose what is imported.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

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
from mvh.energies.base import Blocks, Energy, inputs_of, total_penalty
from mvh.estimators.loadings import loadings_to_store
from mvh.estimators.registry import Model, check_packages, model_class, model_names, packages_behind, registered_name
from mvh.estimators.settings import NotSaved, unsaved_arguments
from mvh.estimators.trained import origin_of
from mvh.families import Family, names
from mvh.schema.encoding import Encoding
from mvh.schema.floors import Floors
from mvh.schema.levels import Levels
from mvh.schema.limits import check_memory
from mvh.schema.schema import Schema
from mvh.training.sharding import portable

FORMAT = 2
"""The version of the file format that is written, and the newest that can be read."""

Arrays = dict[str, np.ndarray]

Fallback = Callable[[Any], Any]
"""A function that gives what to store in place of a value that can't be stored, or raises an error."""


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, atomically."""
    write_archive(path, *pack(model))


def load(path: str | os.PathLike[str], *, energy: type | Energy | Sequence[type | Energy] | None = None) -> Any:
    """Read a model that `model.save` or `mvh fit` wrote. Nothing in the file is run or imported.

    Args:
        path: The file.
        energy: Your own `Energy` class if the model was built from one, or a list of them for a stack. Your own
            subclass of a model or of `Family` goes here too. If the model was given an instance of an energy and
            not its `options`, pass an instance that was constructed in the same way; it is not changed.

    Returns:
        The fitted model.

    Raises:
        ValueError: If the file is damaged, isn't a model, is in a newer format, or needs a class that isn't available.
    """
    classes: list[Any] = []
    if energy is not None:
        classes = list(energy) if isinstance(energy, list | tuple) else [energy]
    if not all(isinstance(cls, type | Energy) for cls in classes):
        raise ValueError(f"energy must be a class or a list of classes, or an instance of an energy; got {energy!r}.")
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
    if not _is_fitted_model(model):
        raise ValueError(f"{problem} It holds no fitted model. If it is a checkpoint, pass it to fit as checkpoint=.")
    return model


def _is_fitted_model(value: Any) -> bool:
    return issubclass(type(value), Model) and value.__sklearn_is_fitted__()


# Python values as JSON and arrays.

_ENCODING_FIELDS = ("name", "shape", "blocks", "positions", "offset", "scale", "modelled", "constant")


def pack(value: Any) -> tuple[Any, Arrays]:
    """Convert a value to JSON and the arrays that the JSON refers to.

    A fitted model keeps what it learned. A constructor argument that is code becomes a `NotSaved`.

    Args:
        value: Any nesting of plain values, arrays, families, schemas, classes, trainers and models.

    Returns:
        A value that `json.dumps` accepts, and the arrays by name.

    >>> content, arrays = pack({"shape": (2, 3), "bias": np.zeros(2)})
    >>> content
    {'dict': [['shape', {'tuple': [2, 3]}], ['bias', {'array': '0'}]]}
    >>> unpack(content, arrays)
    {'shape': (2, 3), 'bias': array([0., 0.])}
    """
    packer = _Packer()
    return packer.pack(value, _refuse), packer.arrays


def unpack(content: Any, arrays: Arrays, classes: Sequence[type | Energy] = ()) -> Any:
    """Rebuild the value that `pack` was given.

    Args:
        content: The JSON part of its result.
        arrays: The arrays of its result.
        classes: The unregistered energies, families and models that the value needs, or instances of the energies.

    Returns:
        The value.
    """
    if isinstance(content, list):
        return [unpack(item, arrays, classes) for item in content]
    if not isinstance(content, dict):
        return content
    ((kind, body),) = content.items()
    match kind:
        case "array":
            return arrays[body]
        case "class":
            return _resolve_class(body, [x if isinstance(x, type) else type(x) for x in classes])
        case "energy":
            return _StoredEnergy(*unpack(body, arrays, classes)).rebuild(classes)
        case "family":
            return names.from_json(body)
        case "own_family":
            cls, shape, options = unpack(body, arrays, classes)
            return cls(shape[0] if len(shape) == 1 else shape, **options)
        case "object" | "schema":
            fields = {key: unpack(item, arrays, classes) for key, item in body.items()}
            return _build_object(**fields) if kind == "object" else _build_schema(**fields)
        case "family_class":
            return names.FAMILIES[body]
    builders: dict[str, Callable[[Any], Any]] = {"float": float, "tuple": tuple, "dict": dict, "not_saved": NotSaved}
    return builders[kind](unpack(body, arrays, classes))


class _Packer:
    """Converts values to JSON, and collects the arrays that it meets under the names "0", "1", and so on."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}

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
        if type(value) is tuple:  # Subclasses are excluded, because an Optax transformation is a named tuple.
            return {"tuple": [self.pack(item, fallback) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [self.pack(list(pair), fallback) for pair in value.items()]}
        if _is_numeric_array(value):
            name = str(len(self.arrays))
            # In a checkpoint of several processes an array may be sharded across them. Each then writes its own part.
            self.arrays[name] = np.asarray(value) if getattr(value, "is_fully_addressable", True) else value
            return {"array": name}
        if isinstance(value, Family) and type(value) in names.FAMILIES.values():
            return {"family": names.to_json(value)}
        if isinstance(value, Family):
            return {"own_family": self.pack([type(value), value.unit_shape, value.options], _refuse)}
        if isinstance(value, Schema):
            return {"schema": self._pack_schema(value)}
        if isinstance(value, _StoredEnergy):
            return {"energy": self.pack(list(value), _not_saved)}
        if isinstance(value, NotSaved):
            return {"not_saved": value.what}
        if isinstance(value, type):
            for name, cls in names.FAMILIES.items():
                if cls is value:
                    return {"family_class": name}
            if reference := _class_reference(value):
                return {"class": reference}
        elif hasattr(value, "get_params") and (reference := _class_reference(type(value))):
            return {"object": self._pack_object(value, reference)}
        return self.pack(fallback(value), _refuse)

    def _pack_object(self, value: Any, reference: dict[str, str]) -> dict[str, Any]:
        """Pack a model or a trainer: its class, its arguments and, for a fitted model, what it learned."""
        params = value.get_params(deep=False)
        if isinstance(params.get("energy"), Energy):
            origin = origin_of(params["energy"])
            options = origin.options if origin else getattr(value, "options_", params.get("options"))
            params["energy"] = _StoredEnergy.of(params["energy"], options)
        body = {"cls": {"class": reference}, "params": self.pack(params, _not_saved)}
        if _is_fitted_model(value):
            meta, arrays = value._state()
            fitted = {
                "schema": value.schema_,
                "notes": value.notes_,
                "seed": value.seed_,
                "meta": meta,
                "arrays": arrays,
                "loadings": loadings_to_store(value),
            }
            body["fitted"] = self.pack(fitted, _refuse)
        return body

    def _pack_schema(self, schema: Schema) -> dict[str, Any]:
        views = []
        for view in schema.views.values():
            columns = None if view.columns is None else (list(view.columns), list(view.columns.names))
            # Labels that can't be stored, such as dates, become text. That is harmless, as they are matched as text.
            labels = self.pack({"columns": columns, "classes": view.classes} | _if_set(view, "categories"), str)
            required = {name: getattr(view, name) for name in _ENCODING_FIELDS}
            optional = _if_set(view, "limits") | _if_set(view, "logged") | _if_set(view, "separated")
            if view.levels is not None:
                optional["levels"] = {position: dataclasses.asdict(x) for position, x in view.levels.items()}
            if view.floors is not None:
                optional["floors"] = dataclasses.asdict(view.floors)
            fields = self.pack(required | optional, _refuse)
            views.append({"dict": fields["dict"] + labels["dict"]})
        rest = {"stems": schema.stems, "means": schema.means, "target": schema.target}
        rest |= {"covariates": schema.covariates} if schema.covariates else {}
        return {"views": views} | {key: self.pack(item, _refuse) for key, item in rest.items()}


def _if_set(view: Encoding, field: str) -> dict[str, Any]:
    """Return an optional field as a dict, which is empty if the field is None, so that the file leaves it out."""
    return {} if getattr(view, field) is None else {field: getattr(view, field)}


def _is_numeric_array(value: Any) -> bool:
    """Whether this is an array of booleans or real numbers. An array of JAX's random keys is not."""
    if not isinstance(value, np.ndarray | jax.Array) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return False
    return np.dtype(value.dtype).kind in "biuf"


def _refuse(value: Any) -> NoReturn:
    raise ValueError(f"A model file can't hold {value!r}. It holds numbers, text, arrays and families.")


def _not_saved(value: Any) -> NotSaved:
    return NotSaved(getattr(value, "__name__", type(value).__name__))


def _build_object(cls: type, params: dict[str, Any], fitted: dict[str, Any] | None = None) -> Any:
    """Construct a model or a trainer. Arguments that are newer than the file take their defaults."""
    model = cls(**params)
    if fitted is not None:
        model.schema_ = fitted["schema"]
        model.seed_ = fitted["seed"]
        model.notes_ = list(dict.fromkeys([*fitted["notes"], *unsaved_arguments(model)]))
        model._restore(fitted["meta"], fitted["arrays"])
        model._loadings_ = fitted.get("loadings")
    return model


def _build_schema(views: list[dict[str, Any]], **rest: Any) -> Schema:
    for view in views:
        if view["columns"] is not None:
            view["columns"] = _build_columns(*view["columns"])
        if "levels" in view:
            view["levels"] = {position: Levels(**fields) for position, fields in view["levels"].items()}
        if "floors" in view:
            view["floors"] = Floors(**view["floors"])
    return Schema({view["name"]: Encoding(**view) for view in views}, **rest)


def _build_columns(labels: list[Any], level_names: list[Any]) -> pd.Index:
    if len(level_names) > 1:
        return pd.MultiIndex.from_tuples(labels, names=level_names)
    return pd.Index(labels, name=level_names[0], tupleize_cols=False)


class _StoredEnergy(NamedTuple):
    """What a file holds of an energy instance that is a model's argument. Its `options` may be unknown."""

    cls: type
    views: Mapping[str, Family]
    hidden: str
    options: Mapping[str, Any]
    arrays: Arrays
    values: np.ndarray
    """The result of `probe_values`, which tells whether a rebuilt energy is the same function."""

    @classmethod
    def of(cls, energy: Energy, options: Mapping[str, Any] | None) -> "_StoredEnergy":
        views = inputs_of(energy) | energy.visible
        return cls(type(energy), views, repr(energy.hidden), options or {}, named_arrays(energy), probe_values(energy))

    def rebuild(self, given: Sequence[type | Energy]) -> Energy:
        """Put the arrays into a copy of one of the given instances, or else into a new instance of the class."""
        templates: list[Any] = [nnx.clone(x) for x in given if type(x) is self.cls]
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # It may need other arguments.
            templates.append(self.cls(Blocks(self.views), rngs=nnx.Rngs(0), **self.options))
        for energy in templates:
            if self.fill(energy):
                return energy
        name = self.cls.__name__
        raise ValueError(
            f"The model was given an instance of {name}, and a saved model holds no code. Construct one with the same"
            f" arguments, trained or not, and pass it: mvh.load(path, energy={name}(...))."
        )

    def fill(self, energy: Any) -> bool:
        """Put the arrays into an energy, and return whether it has become the stored one."""
        shapes = [{name: x.shape for name, x in arrays.items()} for arrays in (self.arrays, named_arrays(energy))]
        if shapes[0] != shapes[1] or dict(inputs_of(energy) | energy.visible) != dict(self.views):
            return False
        set_arrays(energy, self.arrays)
        return repr(energy.hidden) == self.hidden and np.allclose(probe_values(energy), self.values, 1e-4, 1e-4, True)


def is_built_with(energy: Energy, options: Mapping[str, Any]) -> bool:
    """Whether an energy's class gives this energy from these options, apart from the values of its arrays."""
    stored = _StoredEnergy.of(energy, options)
    return stored.fill(stored.cls(stored.views, rngs=nnx.Rngs(0), **options))


def probe_values(energy: Energy) -> np.ndarray:
    """The energy at two fixed states, and its penalty. Files hold the result, so the states must not change."""
    blocks = inputs_of(energy) | energy.blocks

    def state(phase: int) -> dict[str, jax.Array]:
        waves = {name: np.sin(phase + len(name) + np.arange(f.size)).reshape(f.shape) for name, f in blocks.items()}
        return {name: jnp.asarray(0.5 + 0.4 * wave) for name, wave in waves.items()}

    with jax.default_matmul_precision("highest"):
        return np.array([energy.energy(state(0)), energy.energy(state(2)), total_penalty(energy)], float)


# Classes by name.


def _class_reference(cls: type) -> dict[str, str] | None:
    """Name a class as `{kind: name}`, or return None for one that a file can't refer to, such as a user's trainer.

    The kind is "public" for mvh's own models and trainers, "model" for a registered class, "energy_of" for the `Energy`
    of a registered model, and "own" for any other model, family or Flax module, which must be passed to `load`.
    """
    if _is_public(cls.__name__) and getattr(mvh, cls.__name__) is cls:
        return {"public": cls.__name__}
    if issubclass(cls, Model | Energy):
        registered = registered_name(cls)
        if registered:
            return {"model": registered}
    if issubclass(cls, Energy):
        for name in model_names():
            with contextlib.suppress(ImportError):  # A broken installation of another model mustn't stop a save.
                if getattr(model_class(name), "Energy", None) is cls:
                    return {"energy_of": name}
    return {"own": cls.__qualname__} if issubclass(cls, Model | Family | nnx.Module) else None


def _resolve_class(reference: Mapping[str, str], own: Sequence[type]) -> Any:
    """Find the class that `_class_reference` named. One of the kind "own" must be among `own`."""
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
    matches = {cls for cls in own if cls.__qualname__ == name} or {cls for cls in own if cls.__name__ == short}
    if len(matches) != 1:
        given = f" (got {', '.join(cls.__qualname__ for cls in own)})" if own else ""
        raise ValueError(
            f"The model was built from the class {short}, and a saved model holds no code. Import the class and pass"
            f" it{given}: mvh.load(path, energy={short}), or a list if there are several."
        )
    return matches.pop()


def _is_public(name: str) -> bool:
    """Whether `mvh.<name>` is a model class or a trainer class."""
    return name in mvh.__all__ and name[0].isupper() and hasattr(getattr(mvh, name), "get_params")


# The file.

_METADATA_KEY = "mvh"
_SIGNATURE = b'{"__metadata__":{"mvh":'
"""What follows the eight-byte length of the header. It tells a damaged mvh file from a file of another kind."""


def write_archive(path: str | os.PathLike[str], content: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Write the result of `pack` to one file, atomically.

    Args:
        path: The file.
        content: A value that `json.dumps` accepts.
        arrays: Arrays by name.
    """
    # safetensors copies an array's buffer without regard to its strides or its byte order.
    arrays = {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    document = {"format": FORMAT, "mvh": mvh.__version__, "sha256": _checksum(content, arrays), "content": content}
    if packages := packages_behind(content):
        document["packages"] = packages
    with atomic_write(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, {_METADATA_KEY: json.dumps(document, allow_nan=False)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Can't write {os.fspath(path)!r}: {error}") from error


def read_archive(path: str | os.PathLike[str]) -> tuple[Any, Arrays]:
    """Read and verify a file that `write_archive` wrote.

    Args:
        path: The file.

    Returns:
        Its JSON content and its arrays, to be passed to `unpack`.

    Raises:
        ValueError: If it is damaged, of another kind or in a newer format, or if a package that it needs is absent.
    """
    name = repr(os.fspath(path))
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{name} is a folder, not a saved model.")
    with path.open("rb") as file:
        signature = file.read(8 + len(_SIGNATURE))[8:]
    damaged = f"{name} is truncated or damaged. Copy it again from its source, or fit the model again."
    foreign = f"{name} is not an mvh model file. Those are written by `model.save` and `mvh fit`."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise ValueError(foreign)
            document = json.loads(text)
            if document["format"] > FORMAT:
                raise ValueError(
                    f"{name} is in format {document['format']}, written by the newer mvh {document.get('mvh')}. This is"
                    f" mvh {mvh.__version__}, which reads formats up to {FORMAT}. Upgrade mvh to load it."
                )
            arrays = {key: np.array(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        intact = document["sha256"] == _checksum(document["content"], arrays)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
        if not signature:
            raise ValueError(f"{name} is empty or truncated, and is not an mvh model file.") from error
        raise ValueError(damaged if _SIGNATURE.startswith(signature) else foreign) from error
    packages = document.get("packages", {})  # The checksum doesn't cover this entry.
    well_formed = isinstance(packages, dict) and all(isinstance(package, str) for package in packages.values())
    if not (intact and well_formed):
        raise ValueError(damaged)
    check_packages(packages, name)
    return document["content"], arrays


def _checksum(content: Any, arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the content, and each array's name, dtype, shape and bytes."""
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([content, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


# The arrays of a Flax module.


def named_arrays(module: nnx.Module) -> Arrays:
    """Return a module's arrays by their attribute paths, such as "wings/a/weight".

    The state of random-number streams is left out, since an energy never draws from one.
    """
    return {name: np.asarray(x[...]) for name, x in _variables(nnx.state(module)).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Put the result of `named_arrays` into a module, in place. The module must have exactly these names and shapes."""
    state = nnx.state(module)
    variables = _variables(state)
    for name in sorted(variables.keys() | arrays.keys()):
        in_file = tuple(arrays[name].shape) if name in arrays else "absent"
        in_module = tuple(variables[name].shape) if name in variables else "absent"
        if in_file != in_module:
            raise ValueError(
                f"The array {name} is {in_file} in the file and {in_module} in {type(module).__name__}. Load it with"
                " the version of that class that saved it."
            )
    paths = [path for path, _ in nnx.to_flat_state(state) if _path_name(path) in variables]
    values = {path: jnp.asarray(arrays[_path_name(path)]) for path in paths}
    nnx.update(module, nnx.traversals.unflatten_mapping(values))


def _variables(state: nnx.State) -> dict[str, jax.Array]:
    return {_path_name(path): x for path, x in nnx.to_flat_state(state) if not isinstance(x, nnx.RngState)}


def _path_name(path: tuple) -> str:
    return "/".join(map(str, path))


_COPIES_IN_TRAINING = 8
"""The parameters, their gradient, Adam's two moments, their running average, the best so far, and room to work."""

_last_size: dict[Hashable, int] = {}
"""The size of the last model. Tracing a constructor takes as long as hundreds of small training steps, and a search
fits the same architecture many times."""


def check_model_size(title: str, build: Callable[[], nnx.Module], key: Hashable) -> None:
    """Raise an error if a module is too large to train in memory. Its arrays are sized without being allocated.

    Args:
        title: The model's name, for the message.
        build: A function that constructs the module.
        key: What determines its size. Calls with equal keys must build modules of equal size.
    """
    size = _last_size.get(key)
    if size is None:
        shapes = []
        with contextlib.suppress(jax.errors.JAXTypeError):  # A constructor that needs concrete values can't be traced.
            shapes = jax.eval_shape(lambda: jax.tree.leaves(build()))
        size = sum(x.size * x.dtype.itemsize for x in shapes)
        _last_size.clear()
        _last_size[key] = size
    check_memory(_COPIES_IN_TRAINING * size, f"Training this {title}", "Use fewer hidden units or columns.")
