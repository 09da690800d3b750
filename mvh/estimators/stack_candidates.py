"""The unnormalised probability of a view in a stack's bottom layer: equation 31 of Kang and Choi (2011)."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name
from mvh.estimators import scoring
from mvh.inference import tower_rows

if TYPE_CHECKING:
    from mvh.estimators.stack import Stack


def score_candidates(stack: "Stack", X: Any, view: Name | None) -> Any:
    """See `Stack.score_candidates`."""
    schema = stack._schema
    blocks, source = schema.groups[stack._wanted(view)], stack._read(X)
    index, part = next((i, p) for i, p in enumerate(stack._tower.parts) if blocks[0] in p.energy.visible)
    clamped = next((link.private for link in part.links if link.view == blocks), ())
    summed = tuple(name for name in part.energy.hidden if name not in clamped)
    scores = []
    for data in stack._parts(source):
        state = {}
        for name, encoding in schema.views.items():
            for block in encoding.blocks.keys() & part.energy.visible.keys():
                gaps = np.isnan(data[block]).reshape(len(data[block]), len(encoding.positions[block]), -1)
                if gaps[:, encoding.modelled[encoding.positions[block]]].any():
                    raise ValueError(f"score_candidates needs complete rows, and view {name!r} has gaps. Impute them.")
                state[block] = np.where(np.isnan(data[block]), schema.means[block], data[block])
        if clamped:
            means = stack._means(scoring.hide(data, blocks))[index]
            state |= {name: means[name] for name in clamped}
        try:
            scores.append(np.asarray(tower_rows.log_weights(part.energy, summed, state), np.float64))
        except ValueError as error:
            raise ValueError(f"{error} Give the bottom layer Bernoulli hidden units.") from None
    values = stack._finite(np.concatenate(scores))
    return values if source.ids is None else pd.Series(values, source.ids, name="log_weight")
