"""Finding, loading and configuring the model that a command line names, and the `models` command that lists them."""

import ast
import importlib.util
import inspect
import sys
import traceback
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import mvh
from mvh.cli.console import note, print_table
from mvh.data.messages import listing, suggest
from mvh.energies.base import Energy
from mvh.estimators.base import Estimator
from mvh.estimators.registry import kebab, model_class, model_names, shadowed
from mvh.estimators.saving import load
from mvh.training.trainer import Trainer

_KEYWORDS = {"true": True, "false": False, "none": None}
_TRAINERS = (
    "CD",
    "PCD",
    "ParallelTempering",
    "MultiPrediction",
    "ExactLikelihood",
    "PseudoLikelihood",
    "ScoreMatching",
)


def models(args: Namespace) -> None:
    """List the models, or describe one and list its options."""
    if args.name:
        cls = find_class(args.name)
        print(f"{inspect.cleandoc(cls.__doc__ or cls.__name__)}\n\nOptions for --set, with their defaults:")
        print_table([(f"  {key}", repr(value)) for key, value in options_of(default_model(cls)).items()])
        return
    rows = []
    for name in model_names():
        try:
            rows.append((name, inspect.cleandoc(model_class(name).__doc__ or "").partition("\n")[0]))
        except ImportError as error:  # One broken plug-in mustn't hide the others.
            rows.append((name, f"(can't be loaded: {error})"))
    print_table(rows)
    for sentence in shadowed():
        note(sentence)


def find_class(name: str) -> type:
    """Return the model or energy class that --model names: a registered name, or "file.py:Class"."""
    file, _, attribute = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Say which class of the file to use, as in {name}:Wings.")
    if not file.endswith(".py"):
        for sentence in shadowed(name):
            note(sentence)
        return model_class(name)
    module = _run_file(Path(file).expanduser())
    classes = {key: cls for key, cls in vars(module).items() if inspect.isclass(cls)}
    usable = [key for key, cls in classes.items() if issubclass(cls, Energy | Estimator)]
    if attribute not in usable:
        has = f" It has {listing(usable)}." if usable else ""
        raise ValueError(f"{file} has no Energy or model class {attribute!r}.{suggest(attribute, usable)}{has}")
    return classes[attribute]


def _run_file(path: Path) -> ModuleType:
    """Run a user's Python file as a module. An error in it becomes a ValueError that gives its line."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    spec = importlib.util.spec_from_file_location(f"_mvh_user_{path.stem}", path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # As under `python file.py`, the file may import the modules beside it.
    try:
        # Importing through the spec's loader would leave a __pycache__ folder beside the file.
        exec(compile(path.read_bytes(), str(spec.origin), "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f", line {lines[-1]}" if lines else ""
        raise ValueError(f"{path}{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    return module


def load_model(path: str, own: str | None) -> Estimator:
    """Load a saved model. `own` is the user's "file.py:Class", if it was fitted with one."""
    if "=" in path and not Path(path).exists():
        raise ValueError(f"The model's file comes first, before {path!r}. 'mvh fit' writes one.")
    try:
        return load(path, energy=None if own is None else find_class(own))
    except ValueError as error:
        if "energy=" not in str(error):
            raise
        raise ValueError(f"{error} On the command line: --model FILE.py:CLASS.") from error


def default_model(cls: Any) -> Estimator:
    """Construct a model with default options. An energy class is wrapped in `EnergyModel`."""
    return mvh.EnergyModel(cls) if issubclass(cls, Energy) else cls()


def options_of(model: Estimator) -> dict[str, Any]:
    """Return what --set can change: the model's options with their values, and its energy's with their defaults."""
    options = {key: value for key, value in model.get_params().items() if key not in ("energy", "options")}
    return options | _energy_options(model)


def _energy_options(model: Estimator) -> dict[str, Any]:
    """Return the arguments of the energy class in an `EnergyModel`, with their defaults. Other models have none."""
    energy = model.get_params(deep=False).get("energy")
    if not inspect.isclass(energy):
        return {}
    own = list(inspect.signature(energy.__init__).parameters.values())[2:]  # The first two are self and the views.
    return {p.name: p.default for p in own if p.name != "rngs" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def has_option(model: Estimator, key: str) -> bool:
    """Whether `key`, or the part of it before "__", is one of the model's options."""
    return key.partition("__")[0] in options_of(model)


def configure(model: Estimator, name: str, settings: Mapping[str, Any]) -> None:
    """Change a model's options in place. An option such as `trainer` is set before its own, such as `trainer__k`.

    Args:
        model: The model.
        name: What error messages call it.
        settings: The result of `parse_settings`.
    """
    for key in sorted(settings, key=lambda key: key.count("__")):
        known = options_of(model)
        parent = key.rpartition("__")[0]
        if key in _energy_options(model):
            options = model.get_params(deep=False)["options"] or {}
            model.set_params(options={**options, key: settings[key]})
        elif key in known:
            model.set_params(**{key: settings[key]})
        elif parent == "trainer" and parent in known and known[parent] is None:
            raise ValueError(f"Say which trainer {key} is for, as in --set trainer=pcd --set {key}={settings[key]}.")
        else:
            raise ValueError(f"{name} has no option {key!r}.{suggest(key, known)} 'mvh models {name}' lists them.")


def parse_settings(pairs: list[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of --set.

    A value is a Python literal, true, false, none, the name of a trainer where one is expected, or else text.

    >>> parse_settings(["n-shared=8", "scale=false", "hidden_family=gaussian"])
    {'n_shared': 8, 'scale': False, 'hidden_family': 'gaussian'}
    """
    settings = {}
    for key, text in split_pairs(pairs, "--set", "n_shared=8"):
        prefix, dot, option = key.rpartition(".")
        key = prefix + dot + option.replace("-", "_")
        settings[key] = _trainer(text) if option in ("trainer", "trainer__likelihood") else _literal(text)
    return settings


def split_pairs(pairs: list[str], flag: str, example: str) -> list[tuple[str, str]]:
    """Split each "a=b" into `(a, b)`. The error for anything else shows `flag` with the value `example`."""
    for pair in pairs:
        if not all(part.strip() for part in pair.partition("=")):
            raise ValueError(f"{flag} needs the form {flag} {example}; got {pair!r}.")
    return [(pair.partition("=")[0].strip(), pair.partition("=")[2].strip()) for pair in pairs]


def _literal(text: str) -> Any:
    try:
        return _KEYWORDS[text.lower()] if text.lower() in _KEYWORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _trainer(text: str) -> Trainer | None:
    """Construct the trainer that has this name, such as "pcd". "none" leaves the choice to the model."""
    names = {kebab(name): name for name in _TRAINERS}
    if text.lower() == "none":
        return None
    if kebab(text) not in names:
        raise ValueError(f"Unknown trainer {text!r}.{suggest(text, names)} The trainers are {', '.join(names)}.")
    return getattr(mvh, names[kebab(text)])()
