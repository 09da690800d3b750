"""An energy at fixed inputs, which is an energy without any."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.checks import require_known


class Given(Energy):
    """`model` at one example of its inputs. They are arrays of the module, so other values compile nothing."""

    def __init__(self, model: Energy, example: Mapping[str, ArrayLike]) -> None:
        self.model, self.visible, self.hidden = model, model.visible, model.hidden
        self.example = nnx.Dict({name: nnx.Variable(jnp.asarray(example[name])) for name in inputs_of(model)})
        self.totals = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(example[name])) for name in self.visible if name in example}
        )
        """Of the multinomial views."""

    def energy(self, s: State) -> Array:
        return self.model.energy({**s, **{name: x[...] for name, x in self.example.items()}})


def input_rows(energy: Energy, inputs: Mapping[str, ArrayLike] | None) -> tuple[dict[str, np.ndarray], bool]:
    """A caller's `inputs` as a checked batch, and whether they were one example with no batch axis."""
    blocks, title = inputs_of(energy), type(energy).__name__
    if not blocks:
        raise ValueError(f"{title} has no input blocks. Leave `inputs` out.")
    if not isinstance(inputs, Mapping) or set(inputs) != set(blocks):
        got = list(inputs) if isinstance(inputs, Mapping) else inputs if inputs is None else type(inputs).__name__
        raise ValueError(
            f"The normaliser of {title} depends on its inputs: `inputs` must map each of {list(blocks)} to one example"
            f" or to a batch of them; got {got}."
        )
    rows = {name: np.asarray(inputs[name], jnp.result_type(float)) for name in blocks}
    single = all(rows[name].shape == family.shape for name, family in blocks.items())
    rows = {name: x[None] if single else x for name, x in rows.items()}
    n = next(iter(rows.values())).shape[:1]
    for name, family in blocks.items():
        if rows[name].shape != (*n, *family.shape) or not rows[name].size:
            raise ValueError(
                f"inputs[{name!r}] has shape {rows[name].shape}. Give every input as one example (here {family.shape}),"
                " or every input as a batch with the same number of rows, at least one."
            )
        require_known(rows[name], f"inputs[{name!r}]")
    return rows, single
