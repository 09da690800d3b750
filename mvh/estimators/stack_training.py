"""The parts of a stack's training: greedy pretraining of one level after another, and the settings of fine-tuning.

A level is fitted to one draw of the private hidden units of the level below.
"""

import contextlib
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from sklearn.base import clone

from mvh._encoded import Data, Encoded
from mvh._streams import as_stream
from mvh.data.containers import Name
from mvh.energies.base import Blocks, inputs_of
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.arguments import as_seed
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.covariates import design_of
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.train_config import TrainConfig, quick_steps_from_estimate
from mvh.families import Family, Gaussian
from mvh.inference import stacked as tower_rows
from mvh.inference.stacked import Link, StackedEnergy, StackLayer
from mvh.schema import limits
from mvh.schema.detection import claim_block_name
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema, in_memory
from mvh.training.initializers import Quality, n_parameters
from mvh.training.multihost import pooled, share
from mvh.training.optimizers import decayed_adam
from mvh.training.prediction import StackedPrediction

_SWEEPS = 20
_MOST_CELLS_IN_MEMORY = 2**23


def upper_rows(key: jax.Array, level: StackedEnergy, blocks: Mapping[str, Family], data: Data) -> Data:
    """These blocks of the level above, drawn a chunk at a time. Large ones are kept in a file that has no name."""
    names = [*level.visible, *level.inputs]
    n = len(data[names[0]])
    size = sum(family.size for family in blocks.values())
    own, most = share(n)  # Across processes, each draws and keeps a part. All must read equally often.
    mapped = len(own) * size > _MOST_CELLS_IN_MEMORY
    tables = {name: _table((len(own), *f.shape), mapped=mapped) for name, f in blocks.items()}
    for rows in limits.chunks(most, size + sum(math.prod(data[name].shape[1:]) for name in names)):
        part = own[rows]
        below = {name: data[name][part.start : part.stop] for name in names}
        for name, x in (tower_rows.upper_views(key, level, below, _SWEEPS, part.start) if part else {}).items():
            if name in tables:
                tables[name][rows] = x
    return pooled({name: as_stream(table) for name, table in tables.items()})


def upper_schema(views: Mapping[Name, Mapping[str, Family]], rows: Data, bottom: Schema) -> Schema:
    """The schema of these views, each of some blocks of `rows`."""
    flat = Schema.of_blocks({name: f for blocks in views.values() for name, f in blocks.items()}, rows)
    encodings = {view: _joined(view, [flat.views[name] for name in blocks]) for view, blocks in views.items()}
    target = bottom.target if bottom.target in views else None
    return Schema(encodings, {view: bottom.stems[view] for view in views}, flat.means, target)


def with_inputs(schema: Schema, bottom: Schema, inputs: tuple[Name, ...]) -> Schema:
    """An upper level's schema and these views of the `bottom` one, all in that one's order."""
    sources = {view: bottom if view in inputs else schema for view in bottom.views if view in (*inputs, *schema.views)}
    views = {view: source.views[view] for view, source in sources.items()}
    means = {block: source.means[block] for view, source in sources.items() for block in source.groups[view]}
    return Schema(views, {view: bottom.stems[view] for view in views}, means, schema.target)


def _table(shape: tuple[int, ...], *, mapped: bool) -> np.ndarray:
    if not mapped:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile() as file:  # The mapping keeps it for as long as it is needed.
        return np.memmap(file, np.float32, "w+", shape=shape)


def _joined(name: Name, parts: list[Encoding]) -> Encoding:
    """Encodings of one block each, side by side as one view."""
    starts = np.cumsum([0, *(math.prod(part.shape) for part in parts)]).tolist()
    placed = list(zip(parts, starts, strict=False))
    return Encoding(
        name,
        parts[0].shape if len(parts) == 1 else (starts[-1],),
        None,
        {block: family for part in parts for block, family in part.blocks.items()},
        {block: at + start for part, start in placed for block, at in part.positions.items()},
        {at + start: labels for part, start in placed for at, labels in part.classes.items()},
        offset=np.concatenate([part.offset for part in parts]),
        scale=np.concatenate([part.scale for part in parts]),
        modelled=np.concatenate([part.modelled for part in parts]),
        constant=np.concatenate([part.constant for part in parts]),
    )


Level = list[EnergyModel]
"""One fitted model of all the views, or one of each view."""

LayerTemplates = Sequence[EnergyModel | Callable[[Schema], EnergyModel]]
"""For each level, a model of all its views; or a function from one view's schema to a model of that view."""


def links_of(model: EnergyModel, stems: dict[Name, str]) -> dict[Name, Link]:
    """View -> its private blocks, which touch no other view, and the names that they have in the level above.

    A lone private block takes the view's name there, so that no two names can clash.
    """
    near = structure(model.energy_).neighbours
    taken = set(stems.values())
    links = {}
    hidden = [name for name in model._feature_sizes() if name not in model.energy_._shared_blocks]
    touched = {name: near[name].intersection(model.schema_.blocks) for name in hidden}
    for view, blocks in model.schema_.groups.items():
        if private := tuple(name for name, found in touched.items() if found and found <= set(blocks)):
            names = (
                [stems[view]]
                if len(private) == 1
                else [claim_block_name(f"{stems[view]}_{name}", taken) for name in private]
            )
            links[view] = Link(blocks, private, tuple(names))
    return links


def stacked_energy(
    levels: Sequence[Level], stems: dict[Name, str], trust: float = 1.0, *, open_top: bool = False
) -> StackedEnergy:
    """The levels' energies, linked. The top's private blocks lead nowhere unless it is `open_top`.

    A model of several views gives the level above the weight `trust`, except for a view that `_ignores_level_above`.
    """
    parts = []
    for i, level in enumerate(levels):
        for model in level:
            links = list(links_of(model, stems).values()) if open_top or i < len(levels) - 1 else []
            parts.append(StackLayer(model.energy_, i, links, model.schema_.means, joint=len(model.schema_.groups) > 1))
            if len(model.schema_.groups) > 1:
                weights = [0.0 if _ignores_level_above(model, link) else trust for link in links]
                parts[-1].trust[...] = jnp.asarray(np.array(weights, parts[-1].trust.dtype))
    return StackedEnergy(parts)


def _ignores_level_above(model: EnergyModel, link: Link) -> bool:
    """Whether a view has yes/no or class units with Gaussian private units.

    The model's own inference sums those out. Their mean from the level above would all but dictate one class.
    """
    energy, near = model.energy_, structure(model.energy_).neighbours
    gaussian = (name for name in link.private if isinstance(energy.hidden[name], Gaussian))
    return any(
        energy.visible[name]._binary_midpoint is not None for own in gaussian for name in near[own] & set(link.view)
    )


class Pretrained(NamedTuple):
    """The result of greedy training."""

    levels: list[Level]
    warnings: list[tuple[int, str]]
    """The message of each `FitWarning` that a layer gave, with the index of its level."""
    quality: Quality
    """That of the bottom layer's initialiser."""


def pretrain(
    templates: LayerTemplates,
    bottom: Schema,
    data: Encoded,
    seed: int,
    checkpoint: Checkpoint,
    progress: bool | None,
    devices: Any,
    validation: Data | None = None,
) -> Pretrained:
    """Fit each level in turn, from the bottom one, whose schema, rows and validation rows are given."""
    levels: list[Level] = []
    messages: list[tuple[int, str]] = []
    qualities: list[Quality] = []
    inputs: tuple[Name, ...] = ()
    schema, rows, held_out = bottom, data, validation
    for i, template in enumerate(templates):
        if i:
            key = jax.random.fold_in(jax.random.key(seed), i)
            schema, drawn = _above(levels[-1], i, bottom, rows, key)
            given = [block for view in inputs for block in bottom.groups[view]]
            rows = Encoded(drawn | {block: data[block] for block in given}, data.grouping)
            if held_out is not None:
                _, drawn = _above(levels[-1], i, bottom, held_out, jax.random.fold_in(key, 2**31 - 1))
                held_out = in_memory(drawn) | {block: held_out[block] for block in given}
        levels.append([])
        for j, (model, own_schema) in enumerate(_models(template, schema)):
            if isinstance(model.random_state, int | np.integer):
                own_seed = as_seed(model.random_state)
            else:
                own_seed = as_seed(np.random.default_rng([seed, i, j])) if i + j else seed
            if model.progress is None:
                model.progress = progress
            with naming_layer(i), _collecting_fit_warnings() as caught:
                taken = _inputs_taken(model, own_schema, bottom, inputs)
                own_schema = with_inputs(own_schema, bottom, taken) if taken else own_schema
                section = checkpoint.within(f"layer {i}.{j}")
                qualities.append(model._fit_layer(own_schema, rows, own_seed, section, devices, held_out))
                strangers = [view for view in model._input_views() if view not in inputs]
                if i and strangers:
                    raise ValueError(
                        f"It takes {strangers[0]!r} as an input, but the layers below model that view, which may"
                        " therefore be missing. Make it an input of layer 1 too, or of no layer."
                    )
            messages += [(i, f"Layer {i + 1}: {message}") for message in caught]
            levels[-1].append(model)
        inputs = levels[0][0]._input_views()
    return Pretrained(levels, messages, qualities[0])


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
        means = {block: schema.means[block] for block in (*view.blocks, *design_of(schema))}
        part = Schema({name: view}, {name: schema.stems[name]}, means)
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
    rows = upper_rows(key, stacked_energy([level], bottom.stems, open_top=True), blocks, data)
    return upper_schema(views, rows, bottom), rows


def _inputs_taken(model: EnergyModel, schema: Schema, bottom: Schema, offered: tuple[Name, ...]) -> tuple[Name, ...]:
    """Those of the bottom layer's inputs that an upper layer takes as inputs too. It isn't shown the others."""
    if not offered or not model._takes_inputs:
        return ()
    views = Blocks(with_inputs(schema, bottom, offered).blocks)
    options = vars(model).get("options") or {}
    energy = model._instance()
    if energy is None:
        energy = model._energy_class()(views, rngs=nnx.Rngs(0), **options)  # type: ignore[call-arg]
    return tuple(view for view in offered if bottom.groups[view][0] in inputs_of(energy))


@contextlib.contextmanager
def _collecting_fit_warnings() -> Iterator[list[str]]:
    """A list that holds the messages of the block's `FitWarning`s once it ends. Other warnings are passed on."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        yield messages
    for found in caught:
        if found.category is FitWarning:
            messages.append(str(found.message))
        else:
            warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)


TOP_DOWN_WEIGHTS = (0.5, 0.0, 0.25, 0.75, 1.0)
"""The initial values that fine-tuning chooses among. The first is for when no rows are held out to choose on."""

_WORK = 3e9
"""About the most steps times weights that fine-tuning spends when its length is left to it."""


def fine_tuning_config(stacked: StackedEnergy, quality: Quality, sweeps: int, epochs: float | None) -> TrainConfig:
    """Small steps if the bottom layer was initialised from the data; otherwise input noise and weight decay."""
    if quality == "random":
        trainer = StackedPrediction(sweeps=sweeps, entries=0.1, noise=0.3)
        decay, rate, least_steps, work = 0.1, 1e-2, 300, _WORK
    else:
        trainer = StackedPrediction(sweeps=sweeps, entries=0.25, noise=0.0)
        gaussian = all(isinstance(family, Gaussian) for family in stacked.visible.values())
        decay, rate, least_steps, work = 0.0, 1e-4 if gaussian else 1e-3, 50, _WORK / 6
    return TrainConfig(
        trainer,
        decayed_adam(decay),
        rate=rate,
        average=True,
        batch_size=100,
        epochs=epochs,
        least_steps=least_steps,
        most_steps=int(np.clip(work / n_parameters(stacked), 300, 20_000)),
        quick_steps=0 if quality == "random" else quick_steps_from_estimate(stacked),
    )
