"""What a fit needs when it begins from a trained energy: a warm start, or an instance that is given to `EnergyModel`.

Parameters have meaning only in the units and the class order in which they were trained. So such a fit keeps the
earlier encoding wherever that is known, and warns where it may be changing it.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mvh._arrays import Rows
from mvh._encoded import Data, Encoded
from mvh._streams import Stream
from mvh.data.containers import Name, Table
from mvh.data.messages import listing
from mvh.data.views import Views
from mvh.energies.base import Energy, inputs_of
from mvh.estimators import checks
from mvh.families import Gaussian
from mvh.schema import limits
from mvh.schema.encoding import Encoding
from mvh.schema.schema import Schema, in_memory
from mvh.training.initializers import Quality
from mvh.training.multihost import pooled

_NEARLY_STANDARD = 0.1
"""A column whose mean and standard deviation are this near to 0 and 1 counts as standardised already."""


class Origin(NamedTuple):
    """What the model that fitted an energy knew of it."""

    schema: Schema
    options: dict[str, Any]
    quality: Quality | None
    is_naive: bool
    """Whether it answers by naive mean field, for which it may have been trained."""
    corrections: Mapping[str, np.ndarray]
    """Its initialiser's corrections to predicted variances."""


_origins: dict[int, Origin] = {}
"""By the id of each living `energy_`. An attribute of the energy would be part of the key of all compiled code."""


def record_origin(energy: Energy, origin: Origin) -> None:
    """Remember where this very object comes from, for as long as it lives."""
    if id(energy) not in _origins:
        weakref.finalize(energy, _origins.pop, id(energy))
    _origins[id(energy)] = origin


def origin_of(energy: Energy | None) -> Origin | None:
    """Where an energy comes from, if it is the `energy_` of a model. A copy of one has no known origin."""
    return _origins.get(id(energy))


def encode_as(schema: Schema, views: Views, remedy: str) -> Data:
    """Encode training rows with an existing schema, whose views and columns they must have.

    Args:
        schema: The schema of the earlier fit.
        views: The new training rows.
        remedy: The last sentence of the error for other views or columns.

    Returns:
        Block name -> values of shape (rows, *family.shape), which are streams if they are large.
    """
    if set(map(str, views)) != set(map(str, schema.views)):
        raise ValueError(
            f"The energy was trained on the views {listing(schema.views, 20)}, and these are"
            f" {listing(views._tables, 20)}. {remedy}"
        )
    tables, notes = schema.match(views)
    (n_rows,) = views.shape
    if notes or not n_rows:
        raise ValueError(f"{notes[0] if notes else 'The views have no rows.'} {remedy}")

    def read(view: Encoding, block: str, table: Table, rows: Rows) -> np.ndarray:
        return view.encode_block(block, table.take(rows))

    data = {
        block: Stream(functools.partial(read, view, block, tables[name]), (n_rows, *family.shape))
        for name, view in schema.views.items()
        for block, family in view.blocks.items()
    }
    return pooled(in_memory(data) if n_rows * schema.size <= limits.KEPT_CELLS else data)


def families_of(energy: Energy, views: Views) -> dict[Name, Any]:
    """View -> the energy's family for it, for each view that has the name of a visible block or an input."""
    blocks = inputs_of(energy) | energy.visible
    return {name: blocks[str(name)] for name in views if str(name) in blocks}


def check_blocks(energy: Energy, schema: Schema) -> None:
    """Raise ValueError unless the views are encoded as exactly the energy's visible blocks and inputs."""
    blocks = dict(inputs_of(energy) | energy.visible)
    if blocks != schema.blocks:
        raise ValueError(
            f"This {type(energy).__name__} has the blocks {blocks}, and the views give {schema.blocks}. Pass a view"
            " for each block, under its name and with its columns."
        )


def check_units(energy: Energy, schema: Schema, data: Encoded) -> None:
    """Warn if a Gaussian view may reach the energy in other units than those in which it was trained."""
    origin = origin_of(energy)
    earlier = {} if origin is None else {block: view for view in origin.schema.views.values() for block in view.blocks}
    means, variances = data.marginals()
    for name, view in schema.views.items():
        for block in (block for block, family in view.blocks.items() if type(family) is Gaussian):
            offset, scale = _scaling(view, block)
            before = _scaling(earlier[block], block) if block in earlier else (0, 1)
            if np.allclose(offset, before[0]) and np.allclose(scale, before[1]):
                continue
            mean, std = offset + scale * means[block].ravel(), scale * np.sqrt(variances[block].ravel())
            if max(np.abs(mean).max(), np.abs(std - 1).max()) < _NEARLY_STANDARD:
                continue
            if origin is None:
                checks.warn(
                    f"View {name!r} is standardised with these rows' means and deviations before the trained"
                    f" {type(energy).__name__} sees it. If that was trained in the units of X, pass scale=False. If it"
                    " comes from a fitted model, pass that model's energy_ itself, whose scaling is then kept."
                )
            else:
                checks.warn(
                    f"The trained {type(energy).__name__} comes from a model that scaled view {name!r} otherwise. To"
                    " keep that scaling, fit it in an EnergyModel of its own, with scale=True."
                )
            return


def _scaling(view: Encoding, block: str) -> tuple[np.ndarray, np.ndarray]:
    return view.offset[view.positions[block]], view.scale[view.positions[block]]
