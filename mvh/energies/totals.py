"""The totals of multinomial views. A model is conditional on them, as it is on its inputs."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mvh.energies.base import Energy, inputs_of
from mvh.energies.given import input_rows
from mvh.families import Multinomial


def counted(energy: Energy) -> dict[str, Multinomial]:
    """The multinomial views."""
    return {name: family for name, family in energy.visible.items() if isinstance(family, Multinomial)}


def conditions(
    energy: Energy, inputs: Mapping[str, ArrayLike] | None, totals: Mapping[str, ArrayLike] | None
) -> tuple[dict[str, np.ndarray], bool]:
    """All that Z depends on, as a batch in which a view's total is a column; and whether it came with no batch axis."""
    rows, single = input_rows(energy, inputs) if inputs is not None or inputs_of(energy) else ({}, True)
    views, asked = counted(energy), {} if totals is None else totals
    if not isinstance(asked, Mapping) or not asked.keys() <= views.keys():
        raise ValueError(f"`totals` must map some of the multinomial views {list(views)} to numbers; got {totals!r}.")
    for name, family in views.items():
        if (total := asked.get(name, family.total)) is None:
            raise ValueError(f"log Z depends on the total of {name!r}. Give it, as in totals={{{name!r}: 100}}.")
        x = np.asarray(total, jnp.result_type(float))
        if x.ndim > 1 or not x.size or not np.all(np.isfinite(x) & (x >= 0) & (x == x.round())):
            raise ValueError(f"totals[{name!r}] must be a whole number, 0 or more, or a vector of them; got {total!r}.")
        rows[name], single = x.reshape(-1, 1), single and not x.ndim
    if len(lengths := {len(x) for x in rows.values()} - {1} or {1}) > 1:
        raise ValueError(f"`totals` and `inputs` must agree on the number of rows; got {sorted(lengths)}.")
    return {name: np.broadcast_to(x, (*lengths, *x.shape[1:])) for name, x in rows.items()}, single
