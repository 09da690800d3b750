"""The schema and the training rows of a stack's upper level: one draw of the private units below it.

The levels of a stack: which hidden blocks feed the next one, and greedy training from the bottom.

Fine-tuning a stack: greedy training gives the start, and the whole tower is then trained through its inference.
"""

import contextlib
import dataclasses
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from sklearn.base import clone

from mvh._encoded import Data, Encoded
from mvh._streams import as_stream, without
from mvh.data.containers import Name
from mvh.energies.base import Blocks, inputs_of
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.arguments import as_seed
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.fitting import (
    NO_SPLIT,
    Fitting,
    History,
    TrainConfig,
    check_settings,
    decayed_adam,
    validation_split,
)
from mvh.families import Family, Gaussian
from mvh.inference import stacked as tower_rows
from mvh.inference.stacked import Link, StackedEnergy, StackLayer
from mvh.schema import limits
from mvh.schema.detection import claim
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema
from mvh.training.multihost import pooled, share
from mvh.training.prediction import StackedPrediction

_SWEEPS = 20
_MOST_CELLS_IN_MEMORY = 2**23


def upper_rows(key: jax.Array, level: StackedEnergy, blocks: Mapping[str, Family], data: Data) -> Data:
    """These blocks of the level above, drawn a chunk at a time. Large ones are kept in a file that has no name."""
    names = [*level.visible, *level.inputs]
    n, size = len(data[names[0]]), sum(family.size for family in blocks.values())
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
    """View -> its hidden blocks that touch no other view. Above, a lone one has the view's name, so none can clash."""
    near, links, taken = structure(model.energy_).neighbours, {}, set(stems.values())
    # An energy with inputs may have one view only, and then names the blocks that it shares with the inputs.
    hidden = [name for name in model._feature_sizes() if name not in getattr(model.energy_, "_shared_blocks", ())]
    touched = {name: near[name].intersection(model.schema_.blocks) for name in hidden}
    for view, blocks in model.schema_.groups.items():
        if private := tuple(name for name, found in touched.items() if found and found <= set(blocks)):
            names = [stems[view]] if len(private) == 1 else [claim(f"{stems[view]}_{name}", taken) for name in private]
            links[view] = Link(blocks, private, tuple(names))
    return links


def stacked_energy(
    levels: Sequence[Level], stems: dict[Name, str], trust: float = 1.0, *, open_top: bool = False
) -> StackedEnergy:
    """The levels' energies, linked. The top's private blocks lead nowhere unless it is `open_top`.

    A model of several views gives the level above this `trust`, except for a view that it `_knows_best`.
    """
    parts = []
    for i, level in enumerate(levels):
        for model in level:
            links = list(links_of(model, stems).values()) if open_top or i < len(levels) - 1 else []
            parts.append(StackLayer(model.energy_, i, links, model.schema_.means, joint=len(model.schema_.groups) > 1))
            if len(model.schema_.groups) > 1:
                weights = [0.0 if _knows_best(model, link) else trust for link in links]
                parts[-1].trust[...] = jnp.asarray(np.array(weights, parts[-1].trust.dtype))
    return StackedEnergy(parts)


def _knows_best(model: EnergyModel, link: Link) -> bool:
    """Whether a view has yes/no or class units with Gaussian private units.

    The model's own inference sums those out. Their mean from the level above would all but dictate one class.
    """
    energy, near = model.energy_, structure(model.energy_).neighbours
    gaussian = (name for name in link.private if isinstance(energy.hidden[name], Gaussian))
    return any(energy.visible[name]._midpoint is not None for own in gaussian for name in near[own] & set(link.view))


def train_greedily(
    plan: LayerTemplates,
    bottom: Schema,
    data: Data,
    seed: int,
    checkpoint: Checkpoint,
    progress: bool | None,
    devices: Any,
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
                found = _train(
                    model, Encoded(rows, Encoded(data).grouping), checkpoint.within(f"layer {i}.{j}"), devices
                )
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
    rows = upper_rows(key, stacked_energy([level], bottom.stems, open_top=True), blocks, data)
    return upper_schema(views, rows, bottom), rows


def _inputs_taken(model: EnergyModel, schema: Schema, bottom: Schema, offered: tuple[Name, ...]) -> tuple[Name, ...]:
    """Those of the bottom layer's inputs that an upper layer takes as inputs too. It isn't shown the others."""
    if not offered or not model._takes_inputs:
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
        model._train(Encoded({name: data[name] for name in model.schema_.blocks}, Encoded(data).grouping), checkpoint)
        model.devices = None
    for found in caught:
        if found.category is not FitWarning:
            warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)
    return [str(found.message) for found in caught if found.category is FitWarning]


TRUSTS = (0.5, 0.0, 0.25, 0.75, 1.0)
"""Where trust may start. The first is for when no rows are held out to choose on."""

_LONGEST_RUN = 16
"""Of held-out rows in a series."""
_WORK = 3e9
"""About the most steps times weights that fine-tuning spends when its length is left to it."""


@dataclasses.dataclass
class FineTuning:
    """One stack's training on encoded data.

    Rows that are held out to stop it early are kept from greedy training too, or they would flatter the start.
    """

    schema: Schema
    data: Data
    greedy: Callable[[Data, Checkpoint], list[Level]]
    recipe: Callable[[StackedEnergy], TrainConfig]
    validate: Callable[[StackedEnergy, Data], float]
    checkpoint: Checkpoint
    devices: Any
    review: Callable[[StackedEnergy, Data], None]
    """Is shown the tower that early stopping chose, and the held-out rows."""

    def run(self, stops_early: bool, seed: int, progress: bool | None) -> tuple[list[Level], StackedEnergy, History]:
        """The levels, which hold the trained tower's energies; the tower; and its history."""
        split = validation_split(self.schema, self.data, seed, _LONGEST_RUN) if stops_early else NO_SPLIT
        trust, held, seen = TRUSTS[0], split.held, self.data
        if len(held):
            seen = Encoded({name: without(x, held) for name, x in seen.items()}, Encoded(seen).grouping.without(held))
        levels = self.greedy(seen, self.checkpoint.within("first"))
        if obstacle := (first := self._tower(levels, trust)).obstacle():
            raise ValueError(
                f"Fine-tuning differentiates through mean field, which needs a closed form. {obstacle}. Set"
                " fine_tune=False."
            )
        if len(held) and len(levels) > 1:
            unseen = {name: x[split.scored] for name, x in self.data.items()}
            trust = max(TRUSTS, key=lambda trust: self.validate(self._tower(levels, trust), unseen))

        def start(rows: np.ndarray | None) -> StackedEnergy:
            nonlocal levels
            if rows is None and len(held):
                levels = self.greedy(self.data, self.checkpoint.within("again"))
            return self._tower(levels, trust)

        recipe, checkpoint = self.recipe(first), self.checkpoint.within("fine-tuning")
        fitting = Fitting(
            self.schema,
            self.data,
            recipe,
            seed,
            checkpoint,
            progress,
            start,
            self.validate,
            self.review,
            split,
            self.devices,
        )
        tower, history = fitting.run()
        for model, part in zip((model for level in levels for model in level), tower.parts, strict=True):
            model.energy_ = part.energy
        return levels, tower, history

    def _tower(self, levels: list[Level], trust: float) -> StackedEnergy:
        return stacked_energy(levels, self.schema.stems, trust)


def tuning_recipe(tower: StackedEnergy, sweeps: int, epochs: float | None) -> TrainConfig:
    """Factors that were started from the data need small steps, if any. Other units need noise and weight decay."""
    started = hasattr(tower.parts[0].energy, "factors")
    gaussian = all(isinstance(family, Gaussian) for family in tower.visible.values())
    weights = sum(x.size for x in jax.tree.leaves(nnx.state(tower, nnx.Param)))
    return TrainConfig(
        StackedPrediction(sweeps=sweeps, entries=0.25 if started else 0.1, noise=0.0 if started else 0.3),
        decayed_adam(0.0 if started else 0.1),
        rate=(1e-4 if gaussian else 1e-3) if started else 1e-2,
        average=True,
        batch_size=100,
        epochs=epochs,
        least_steps=50 if started else 300,
        most_steps=int(np.clip(_WORK / weights / (6 if started else 1), 300, 20_000)),
    )
