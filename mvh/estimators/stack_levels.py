"""The levels of a stack: which hidden blocks feed the next one, and greedy training from the bottom."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from sklearn.base import clone

from mvh.data.containers import Name
from mvh.energies.structure import structure
from mvh.errors import DivergenceError, FitWarning
from mvh.estimators.arguments import as_seed
from mvh.estimators.checkpoints import Checkpoint
from mvh.estimators.detection import claim
from mvh.estimators.encoding import Data, Encoding
from mvh.estimators.energy_model import EnergyModel
from mvh.estimators.recipes import check_settings
from mvh.estimators.schema import Schema
from mvh.families.base import Family
from mvh.inference import tower_rows
from mvh.inference.tower import Link, Part, Tower

Level = list[EnergyModel]
"""One fitted model of all the views, or one of each view."""

Plan = Sequence[EnergyModel | Callable[[Schema], EnergyModel]]
"""For each level, a model of all its views; or a function from one view's schema to a model of that view."""

_SWEEPS = 20


def links_of(model: EnergyModel, stems: dict[Name, str]) -> dict[Name, Link]:
    """View -> its hidden blocks that touch no other view. Above, a lone one has the view's name, so none can clash."""
    near, links, taken = structure(model.energy_).neighbours, {}, set(stems.values())
    for view, blocks in model.schema_.groups.items():
        touched = {name: near[name].intersection(model.schema_.blocks) for name in model._feature_sizes()}
        if private := tuple(name for name, found in touched.items() if found and found <= set(blocks)):
            names = [stems[view]] if len(private) == 1 else [claim(f"{stems[view]}_{name}", taken) for name in private]
            links[view] = Link(blocks, private, tuple(names))
    return links


def tower_of(levels: Sequence[Level], stems: dict[Name, str], *, open_top: bool = False) -> Tower:
    """The levels' energies, linked, with full trust. The top's private blocks lead nowhere unless it is `open_top`."""
    parts = []
    for i, level in enumerate(levels):
        for model in level:
            links = list(links_of(model, stems).values()) if open_top or i < len(levels) - 1 else []
            parts.append(Part(model.energy_, i, links, model.schema_.means, joint=len(model.schema_.groups) > 1))
    return Tower(parts)


def train_greedily(
    plan: Plan, schema: Schema, data: Data, seed: int, checkpoint: Checkpoint, progress: bool | None
) -> tuple[list[Level], list[tuple[int, str]]]:
    """Fit each level to one draw of the private units below it. Also returns each warning, with its level."""
    levels: list[Level] = []
    stems, doubts = schema.stems, []
    for i, template in enumerate(plan):
        if i:
            schema, data = _above(levels[-1], i, schema, stems, data, jax.random.fold_in(jax.random.key(seed), i))
        levels.append([])
        for j, (model, part) in enumerate(_models(template, schema)):
            own = seed if not i + j else as_seed(np.random.default_rng([seed, i, j]))
            fixed = isinstance(model.random_state, int | np.integer)
            model.schema_, model.notes_, model.seed_ = part, [], as_seed(model.random_state) if fixed else own
            model.progress = progress if model.progress is None else model.progress
            with warnings.catch_warnings(record=True) as caught, naming_layer(i):
                warnings.simplefilter("always", FitWarning)
                check_settings(model)
                model._train({name: data[name] for name in part.blocks}, checkpoint.within(f"layer {i}.{j}"))
            for found in caught:
                if found.category is FitWarning:
                    doubts.append((i, f"Layer {i + 1}: {found.message}"))
                else:
                    warnings.warn_explicit(found.message, found.category, found.filename, found.lineno)
            levels[-1].append(model)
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


def _above(
    level: Level, number: int, schema: Schema, stems: dict[Name, str], data: Data, key: jax.Array
) -> tuple[Schema, Data]:
    """The schema and the training rows of the level above this one."""
    views: dict[Name, dict[str, Family]] = {
        view: {upper: model.energy_.hidden[name] for name, upper in zip(link.private, link.upper, strict=True)}
        for model in level
        for view, link in links_of(model, stems).items()
    }
    if not views:
        raise ValueError(
            f"Layer {number} has no private hidden units, so there is nothing for layer {number + 1} to model. A block"
            " is private if it is coupled to exactly one view: set n_private, or make this layer the last."
        )
    upper = tower_rows.upper_views(key, tower_of([level], stems, open_top=True), data, _SWEEPS)
    flat = Schema.of_blocks({name: f for blocks in views.values() for name, f in blocks.items()}, upper)
    encodings = {view: _joined(view, [flat.views[name] for name in blocks]) for view, blocks in views.items()}
    target = schema.target if schema.target in views else None
    return Schema(encodings, {view: stems[view] for view in views}, flat.means, target), upper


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
        *(np.concatenate([getattr(p, field) for p in parts]) for field in ("offset", "scale", "modelled", "constant")),
    )
