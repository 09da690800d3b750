"""An energy at fixed parameters, as a function of the state, and the conditionals' parameters by autodiff.

An energy at fixed inputs, which is an energy without any.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State, inputs_of, require_known
from mvh.energies.structure import Structure, analyse
from mvh.energies.tracing import FlatJaxpr, Step, run, trace
from mvh.families.base import Natural


@dataclasses.dataclass(frozen=True, eq=False)
class BoundEnergy:
    """The energy of one example. It closes over the parameters, so make and use it inside one `jit` or `grad`.

    The state that it is called on holds the `inputs` beside the blocks, unless they have been `given`.
    """

    function: Callable[[State], Array]
    visible: Blocks
    hidden: Blocks
    structure: Structure
    inputs: Blocks = dataclasses.field(default_factory=lambda: Blocks({}))
    bind: Callable[[State], Callable[[State], Array]] | None = None
    """Makes `function` for fixed inputs, if there is a better way than to add them to each state."""

    @property
    def blocks(self) -> Blocks:
        """The visible blocks, then the hidden ones."""
        return self.visible | self.hidden

    def __call__(self, state: State) -> Array:
        return self.function(state)

    def with_function(self, function: Callable[[State], Array]) -> "BoundEnergy":
        """Another energy, for which the caller vouches that this structure holds."""
        return dataclasses.replace(self, function=function, bind=None)

    def given(self, example: Mapping[str, Array]) -> "BoundEnergy":
        """The energy at one example's inputs, which then has none. What depends on them alone is evaluated once."""
        if not self.inputs:
            return self
        inputs = {name: example[name] for name in self.inputs}
        function = self.bind(inputs) if self.bind else lambda state: self({**state, **inputs})
        return dataclasses.replace(self, function=function, inputs=Blocks({}), bind=None)

    def natural(self, name: str, state: Mapping[str, Array]) -> Natural:
        """The natural parameters of an "independent" block, given one example of the other blocks."""
        family, form = self.blocks[name], self.structure.form[name]
        if form.kind != "independent":
            raise ValueError(f"The units of {name!r} have no independent closed form: {form.reason}.")
        natural = family._read(jax.grad(lambda x: -self({**state, name: x})))
        return family._given(natural, state[name]) if name in state else natural

    def quadratic(self, names: Sequence[str], state: Mapping[str, Array]) -> tuple[Array, Array]:
        """The field (d,) and precision (d, d) of blocks in which the energy is jointly quadratic, for one example.

        The blocks are flattened and concatenated. Under `vmap`, a precision that is the same for every example is
        computed once.
        """
        if self.structure.degree(names) > 2:
            raise ValueError(f"The energy is not jointly quadratic in {list(names)}.")
        families = [self.blocks[name] for name in names]
        ends = np.cumsum([family.size for family in families])

        def gradient(flat: Array) -> Array:
            parts = zip(names, families, jnp.split(flat, ends[:-1]), strict=True)
            point = {name: part.reshape(family.shape) for name, family, part in parts}
            slopes = jax.grad(lambda point: self({**state, **point}))(point)
            return jnp.concatenate([slopes[name].ravel() for name in names])

        slope, curvature = jax.linearize(gradient, jnp.zeros(ends[-1]))
        return -slope, jax.vmap(curvature)(jnp.eye(ends[-1]))


def bind(energy: Energy) -> BoundEnergy:
    """Evaluate, once, all that depends on the parameters alone. The matmul precision in force now is kept."""
    program = trace(energy)
    blocks = program.visible | program.hidden
    early, late = _split(program.steps, program.slots.values())
    fixed = run(early, program.constants | dict(zip(program.leaves, jax.tree.leaves(energy), strict=True)))
    network, late = _split(late, (program.slots[name] for name in blocks))

    def finish(known: dict[int, Any], state: State) -> Array:
        return jnp.asarray(run(late, known | _placed(program, blocks, state))[program.output])

    def bind(inputs: State) -> Callable[[State], Array]:
        return functools.partial(finish, run(network, fixed | _placed(program, program.inputs, inputs)))

    def function(state: State) -> Array:
        return bind(state)(state)

    return BoundEnergy(function, program.visible, program.hidden, analyse(program), program.inputs, bind)


def _split(steps: Iterable[Step], slots: Iterable[int]) -> tuple[list[Step], list[Step]]:
    """The steps that don't depend on these slots, and those that do."""
    varying, early, late = set(slots), [], []
    for step in steps:
        if varying.isdisjoint(step.inputs):
            early.append(step)
        else:
            late.append(step)
            varying.update(step.outputs)
    return early, late


def _placed(program: FlatJaxpr, names: Iterable[str], state: State) -> dict[int, Array]:
    """Slot -> value, for these blocks of one example."""
    values = {}
    for name in names:
        slot = program.slots[name]
        values[slot] = x = jnp.asarray(state[name], float)
        if x.shape != program.shapes[slot]:
            raise ValueError(f"One example of {name!r} has shape {program.shapes[slot]}; got {x.shape}.")
    return values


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
