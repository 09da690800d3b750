"""The levels of a stack: which hidden blocks feed the next one, and greedy training from the bottom."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from sklearn.base import clone

from mvh._folds import Grouped, grouping_of
from mvh.data.containers import Name
from mvh.energies.base import Blocks, inputs_of
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.arguments import as_seed
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.detection import claim
from mvh.estimators.encoding import Data
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.harmonium_model import HarmoniumModel
from mvh.estimators.recipes import check_settings
from mvh.estimators.schema import Schema
from mvh.estimators.stack_rows import upper_rows, upper_schema, with_inputs
from mvh.families import Family, Gaussian
from mvh.inference.tower import Link, Part, Tower

Level = list[EnergyModel]
"""One fitted model of all the views, or one of each view."""

Plan = Sequence[EnergyModel | Callable[[Schema], EnergyModel]]
"""For each level, a model of all its views; or a function from one view's schema to a model of that view."""


def links_of(model: EnergyModel, stems: dict[Name, str]) -> dict[Name, Link]:
    """View -> its hidden blocks that touch no other view. Above, a lone one has the view's name, so none can clash."""
    near, links, taken = structure(model.energy_).neighbours, {}, set(stems.values())
    # An energy with inputs may have one view only, and then names the blocks that it shares with the inputs.
    hidden = [name for name in model._feature_sizes() if name not in getattr(model.energy_, "_never_private", ())]
    touched = {name: near[name].intersection(model.schema_.blocks) for name in hidden}
    for view, blocks in model.schema_.groups.items():
        if private := tuple(name for name, found in touched.items() if found and found <= set(blocks)):
            names = [stems[view]] if len(private) == 1 else [claim(f"{stems[view]}_{name}", taken) for name in private]
            links[view] = Link(blocks, private, tuple(names))
    return links


def tower_of(levels: Sequence[Level], stems: dict[Name, str], trust: float = 1.0, *, open_top: bool = False) -> Tower:
    """The levels' energies, linked. The top's private blocks lead nowhere unless it is `open_top`.

    A model of several views gives the level above this `trust`, except for a view that it `_knows_best`.
    """
    parts = []
    for i, level in enumerate(levels):
        for model in level:
            links = list(links_of(model, stems).values()) if open_top or i < len(levels) - 1 else []
            parts.append(Part(model.energy_, i, links, model.schema_.means, joint=len(model.schema_.groups) > 1))
            if len(model.schema_.groups) > 1:
                weights = [0.0 if _knows_best(model, link) else trust for link in links]
                parts[-1].trust[...] = jnp.asarray(np.array(weights, parts[-1].trust.dtype))
    return Tower(parts)


def _knows_best(model: EnergyModel, link: Link) -> bool:
    """Whether a view has yes/no or class units with Gaussian private units.

    The model's own inference sums those out. Their mean from the level above would all but dictate one class.
    """
    energy, near = model.energy_, structure(model.energy_).neighbours
    gaussian = (name for name in link.private if isinstance(energy.hidden[name], Gaussian))
    return any(energy.visible[name]._midpoint is not None for own in gaussian for name in near[own] & set(link.view))


def train_greedily(
    plan: Plan, bottom: Schema, data: Data, seed: int, checkpoint: Checkpoint, progress: bool | None, devices: Any
) -> tuple[list[Level], list[tuple[int, str]]]:
    """Fit each level to one draw of the private units below it. Also returns each warning, with its level."""
    levels: list[Level] = []
    doubts: list[tuple[int, str]] = []
    inputs: tuple[Name, ...] = ()
    schema, rows = bottom, data
    for i, template in enumerate(plan):
        if i:
            schema, rows = _above(levels[-1], i, bottom, rows, jax.random.fold_in(jax.random.key(seed), i))
            rows |= {block: data[block] for view in inputs for block in bottom.groups[view]}
        levels.append([])
        for j, (model, part) in enumerate(_models(template, schema)):
            own = seed if not i + j else as_seed(np.random.default_rng([seed, i, j]))
            fixed = isinstance(model.random_state, int | np.integer)
            model.notes_, model.seed_ = [], as_seed(model.random_state) if fixed else own
            model.progress = progress if model.progress is None else model.progress
            with naming_layer(i):
                taken = _inputs_taken(model, part, bottom, inputs)
                model.schema_ = with_inputs(part, bottom, taken) if taken else part
                found = _train(model, Grouped(rows, grouping_of(data)), checkpoint.within(f"layer {i}.{j}"), devices)
                if i and (strangers := [view for view in model._input_views() if view not in inputs]):
                    raise ValueError(
                        f"It takes {strangers[0]!r} as an input, but the layers below model that view, which may"
                        " therefore be missing. Make it an input of layer 1 too, or of no layer."
                    )
            doubts += [(i, f"Layer {i + 1}: {message}") for message in found]
            levels[-1].append(model)
        inputs = levels[0][0]._input_views()
    return levels, doubts


@contextlib.contextmanager
def naming_layer(index: int) -> Iterator[None]:
    """Say which layer an error is about."""
    try:
        yield
    except (DivergenceError, ValueError) as error:
        if type(error) not in (DivergenceError, ValueError):
            raise
        raise type(error)(f"Layer {index + 1}: {error}") from error


def _models(
    template: EnergyModel | Callable[[Schema], EnergyModel], schema: Schema
) -> Iterator[tuple[EnergyModel, Schema]]:
    if isinstance(template, EnergyModel):
        yield clone(template), schema
        return
    for name, view in schema.views.items():
        part = Schema({name: view}, {name: schema.stems[name]}, {block: schema.means[block] for block in view.blocks})
        yield template(part), part


def _above(level: Level, number: int, bottom: Schema, data: Data, key: jax.Array) -> tuple[Schema, Data]:
    """The schema of the private units that the next level models, and their rows beside those of the inputs."""
    views: dict[Name, dict[str, Family]] = {
        view: {upper: model.energy_.hidden[name] for name, upper in zip(link.private, link.upper, strict=True)}
        for model in level
        for view, link in links_of(model, bottom.stems).items()
    }
    if not views:
        raise ValueError(
            f"Layer {number} has no private hidden units, so there is nothing for layer {number + 1} to model. A block"
            " is private if it is coupled to exactly one view: set n_private, or make this layer the last."
        )
    blocks = {name: family for found in views.values() for name, family in found.items()}
    rows = upper_rows(key, tower_of([level], bottom.stems, open_top=True), blocks, data)
    return upper_schema(views, rows, bottom), rows


def _inputs_taken(model: EnergyModel, schema: Schema, bottom: Schema, offered: tuple[Name, ...]) -> tuple[Name, ...]:
    """Those of the bottom layer's inputs that an upper layer takes as inputs too. It isn't shown the others."""
    if not offered or isinstance(model, HarmoniumModel):
        return ()
    views, options = Blocks(with_inputs(schema, bottom, offered).blocks), vars(model).get("options") or {}
    energy = model._energy_class()(views, rngs=nnx.Rngs(0), **options)  # type: ignore[call-arg]
    return tuple(view for view in offered if bottom.groups[view][0] in inputs_of(energy))


def _train(model: EnergyModel, data: Data, checkpoint: Checkpoint, devices: Any) -> list[str]:
    """Fit one model whose schema is set, and return its `FitWarning`s."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        check_settings(model)
        model.devices = devices
        model._train(Grouped({name: data[name] for name in model.schema_.blocks}, grouping_of(data)), checkpoint)
        model.devices = None
    for found in caught:
        if found.category is not FitWarning:
            warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)
    return [str(found.message) for found in caught if found.category is FitWarning]
