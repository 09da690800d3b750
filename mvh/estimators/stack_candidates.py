"""The unnormalised probability of a view in a stack's bottom layer: equation 31 of Kang and Choi (2011)."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name
from mvh.estimators import limits, scoring
from mvh.estimators.encoding import Data
from mvh.inference import tower_rows

if TYPE_CHECKING:
    from mvh.estimators.stack import Stack


def score_candidates(stack: "Stack", X: Any, view: Name | None) -> Any:
    """See `Stack.score_candidates`."""
    schema = stack._schema
    if (name := stack._wanted(view)) in stack._input_views():
        raise NotImplementedError(f"The view {name!r} is an input, so this stack has no law for it. An RDBN has.")
    blocks, source = schema.groups[name], stack._read(X)
    index, part = next((i, p) for i, p in enumerate(stack._tower.parts) if blocks[0] in p.energy.visible)
    clamped = next((link.private for link in part.links if link.view == blocks), ())
    summed = tuple(name for name in part.energy.hidden if name not in clamped)

    def of_chunk(data: Data) -> np.ndarray:
        state: dict[str, Any] = {}
        for name, encoding in schema.views.items():
            for block in encoding.blocks.keys() & part.fill.keys():
                gaps = np.isnan(data[block]).reshape(len(data[block]), len(encoding.positions[block]), -1)
                if gaps[:, encoding.modelled[encoding.positions[block]]].any():
                    raise ValueError(f"score_candidates needs complete rows, and view {name!r} has gaps. Impute them.")
                state[block] = np.where(np.isnan(data[block]), schema.means[block], data[block])
        if clamped:
            means = stack._means(scoring.hide(data, blocks))[index]
            state |= {name: means[name] for name in clamped}
        try:
            return stack._finite(np.asarray(tower_rows.log_weights(part.energy, summed, state), np.float64))
        except ValueError as error:
            raise ValueError(f"{error} Give the bottom layer Bernoulli hidden units.") from None

    values = limits.gathered(map(of_chunk, stack._parts(source)), source.n_rows)
    return values if source.ids is None else pd.Series(values, source.ids, name="log_weight")
