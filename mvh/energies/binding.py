"""Fixing an energy's parameters, or its inputs, so that it is a function of the state alone.

Inference evaluates an energy many times at the same parameters. `bind` evaluates what depends only on them once, and
the `BoundEnergy` that it returns finds each conditional's natural parameters by automatic differentiation.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from mvh.energies.base import Blocks, Energy, State, inputs_of, require_known
from mvh.energies.family_parameters import with_learned
from mvh.energies.flat_jaxpr import summands, without_dead_code
from mvh.energies.sampled import Sampler, sampler_of
from mvh.energies.structure import Structure, analyse
from mvh.energies.tracing import FlatJaxpr, Step, run, trace
from mvh.families.base import Family, Natural


@dataclasses.dataclass(frozen=True, eq=False)
class BoundEnergy:
    """The energy of one example, at fixed parameters.

    It closes over the parameters, so make and use it inside one `jit` or `grad`. The state that it is called on holds
    the inputs beside the blocks, unless they have been fixed by `given`.

    Attributes:
        function: block -> `shape` values of one example, to the scalar energy.
        visible: the visible blocks.
        hidden: the hidden blocks.
        structure: what is proved about the conditionals.
        inputs: the input blocks that are not yet fixed.
        bind: makes `function` for fixed inputs, if there is a cheaper way than to add them to every state.
        sampler: the user's kernels, which replace the derived ones in every sweep.
        compact: a one-hot unit, and a cheaper `function` that is right only at its classes. See `at_classes`.
        selects_terms: whether `function` takes a second argument, the blocks for `involving`.
    """

    function: Callable[..., Array]
    visible: Blocks
    hidden: Blocks
    structure: Structure
    inputs: Blocks = dataclasses.field(default_factory=lambda: Blocks({}))
    bind: Callable[[State], Callable[[State], Array]] | None = None
    sampler: Sampler = dataclasses.field(default_factory=dict)
    compact: tuple[str, Callable[[State], Array]] | None = None
    selects_terms: bool = False

    @property
    def blocks(self) -> Blocks:
        """The visible blocks, then the hidden ones."""
        return self.visible | self.hidden

    def __call__(self, state: State) -> Array:
        return self.function(state)

    def with_function(self, function: Callable[[State], Array]) -> "BoundEnergy":
        """The same blocks with another energy function. The caller must know that `structure` still holds for it."""
        return dataclasses.replace(self, function=function, bind=None, compact=None, selects_terms=False)

    def involving(self, names: Collection[str], state: State) -> Array:
        """The energy, up to terms of its sum that none of these blocks enters.

        Its derivatives in those blocks are the energy's. Without it, tracing a sweep would take time in proportion to
        the number of blocks times the number of terms.
        """
        return self.function(state, names) if self.selects_terms else self.function(state)

    def at_classes(self, names: Collection[str]) -> "BoundEnergy":
        """The cheapest form of the energy, if these blocks will hold only their own values and not be differentiated.

        To be linear in a one-hot unit, an energy may have to evaluate a term at every class. This form doesn't.
        """
        return self.with_function(self.compact[1]) if self.compact and self.compact[0] in names else self

    def given(self, example: Mapping[str, Array]) -> "BoundEnergy":
        """Fix the inputs, and evaluate once what depends on them alone.

        Args:
            example: one example of each input. Other entries are ignored.

        Returns:
            An energy that has no inputs.
        """
        if not self.inputs:
            return self
        inputs = {name: example[name] for name in self.inputs}
        function = self.bind(inputs) if self.bind else lambda state: self({**state, **inputs})
        compact = self.compact
        if compact:
            unit, at_class = compact
            compact = unit, lambda state: at_class({**state, **inputs})
        return dataclasses.replace(self, function=function, inputs=Blocks({}), bind=None, compact=compact)

    def natural(self, name: str, state: Mapping[str, Array]) -> Natural:
        """The natural parameters of a block whose conditional has the form "independent".

        Args:
            name: the block.
            state: one example of every other block and input. The block's own values, if present, give only its total.

        Returns:
            Parameters in the block's `shape`.
        """
        family = self.blocks[name]
        form = self.structure.form[name]
        if form.kind != "independent":
            raise ValueError(f"The units of {name!r} have no independent closed form: {form.reason}.")
        natural = family._natural_from_gradient(jax.grad(lambda x: -self.involving([name], {**state, name: x})))
        return family._condition_on(natural, state[name]) if name in state else natural

    def naturals(self, names: Sequence[str], state: Mapping[str, Array]) -> dict[str, Natural]:
        """`natural` of several blocks that don't interact, from one gradient, which compiles much faster than many."""
        plain = Family._natural_from_gradient
        joint = [name for name in names if type(self.blocks[name])._natural_from_gradient is plain]
        found = {name: self.natural(name, state) for name in names if name not in joint}
        if not joint:
            return found
        point, tangent = {}, {}
        for name in joint:
            family = self.blocks[name]
            point[name] = family._gradient_point()
            tangent[name] = jnp.full(family.shape, -float(family.quadratic))
        gradient = jax.grad(lambda values: -self.involving(joint, {**state, **values}))
        if any(self.blocks[name].quadratic for name in joint):
            fields, precisions = jax.jvp(gradient, (point,), (tangent,))
        else:
            fields, precisions = gradient(point), {}
        for name in joint:
            family = self.blocks[name]
            natural = Natural(fields[name], precisions[name] if family.quadratic else None)
            found[name] = family._condition_on(natural, state[name]) if name in state else natural
        return found

    def quadratic(self, names: Sequence[str], state: Mapping[str, Array]) -> tuple[Array, Array]:
        """The information form of blocks in which the energy is jointly quadratic.

        Under `vmap`, a precision that is the same for every example is computed once.

        Args:
            names: the blocks. They are flattened and concatenated into d elements.
            state: one example of every other block and input.

        Returns:
            The field `(d,)` and the precision `(d, d)`.
        """
        if self.structure.degree(names) > 2:
            raise ValueError(f"The energy is not jointly quadratic in {list(names)}.")
        families = [self.blocks[name] for name in names]
        ends = np.cumsum([family.size for family in families])

        def gradient(flat: Array) -> Array:
            parts = zip(names, families, jnp.split(flat, ends[:-1]), strict=True)
            point = {name: part.reshape(family.shape) for name, family, part in parts}
            gradients = jax.grad(lambda point: self.involving(names, {**state, **point}))(point)
            return jnp.concatenate([gradients[name].ravel() for name in names])

        at_zero, hessian_product = jax.linearize(gradient, jnp.zeros(ends[-1]))
        return -at_zero, jax.vmap(hessian_product)(jnp.eye(ends[-1]))


def bind(energy: Energy) -> BoundEnergy:
    """Fix an energy's parameters, and evaluate once all that depends on them alone.

    Args:
        energy: the model. The result keeps the matmul precision that is in force at this call.

    Returns:
        The energy of one example, as a function of the state.
    """
    program = trace(energy)
    blocks = program.visible | program.hidden
    parameter_steps, other_steps = _split_by_dependence(program.steps, program.slots.values())
    input_steps, state_steps = _split_by_dependence(other_steps, (program.slots[name] for name in blocks))
    parameters = dict(zip(program.leaves, jax.tree.leaves(energy), strict=True))
    fixed = run(parameter_steps, program.constants | parameters)

    terms = summands(program)

    def evaluate(known: dict[int, Any], state: State, names: Collection[str] | None = None) -> Array:
        values = known | _slot_values(program, blocks, state)
        if names is None:
            return jnp.asarray(run(state_steps, values)[program.output])
        varying = {program.slots[name] for name in names}
        varying.update(slot for step in _split_by_dependence(state_steps, varying)[1] for slot in step.outputs)
        chosen = {slot: count for slot, count in terms.items() if slot in varying}
        values = run(without_dead_code(state_steps, *chosen), values)
        return sum((count * values[slot] for slot, count in chosen.items()), jnp.zeros(()))

    def bind_inputs(inputs: State) -> Callable[..., Array]:
        return functools.partial(evaluate, run(input_steps, fixed | _slot_values(program, program.inputs, inputs)))

    def function(state: State, names: Collection[str] | None = None) -> Array:
        return bind_inputs(state)(state, names)

    visible, hidden = with_learned(energy, program.visible), with_learned(energy, program.hidden)
    compact = (program.linearised[-1], _sharing(program.compact, fixed)) if program.compact else None
    sampler = sampler_of(energy)
    return BoundEnergy(
        function, visible, hidden, analyse(program), program.inputs, bind_inputs, sampler, compact, selects_terms=True
    )


def _sharing(program: FlatJaxpr, fixed: dict[int, Any]) -> Callable[[State], Array]:
    """A program as a function of the blocks and inputs. It reuses what another with the same slots has evaluated."""
    parameter_steps, other_steps = _split_by_dependence(program.steps, program.slots.values())
    fixed = run((step for step in parameter_steps if step.outputs[0] not in fixed), fixed)
    return lambda state: run(other_steps, fixed | _slot_values(program, program.slots, state))[program.output]


def _split_by_dependence(steps: Iterable[Step], slots: Iterable[int]) -> tuple[list[Step], list[Step]]:
    """The steps that don't depend on these slots, and those that do."""
    varying = set(slots)
    independent = []
    dependent = []
    for step in steps:
        if varying.isdisjoint(step.inputs):
            independent.append(step)
        else:
            dependent.append(step)
            varying.update(step.outputs)
    return independent, dependent


def _slot_values(program: FlatJaxpr, names: Iterable[str], state: State) -> dict[int, Array]:
    """Slot -> value, for these blocks of one example."""
    values = {}
    for name in names:
        slot = program.slots[name]
        x = jnp.asarray(state[name], float)
        shape = program.shapes[slot]
        require_shape(x, shape, f"One example of {name!r} has shape {shape}; got {x.shape}.")
        values[slot] = x
    return values


class Given(Energy):
    """A model conditioned on one example of its inputs, as an energy that has none.

    The example is held in the module's arrays, so that another example compiles nothing new.

    Args:
        model: the energy.
        example: one example of each input, and of any multinomial view whose total is to be conditioned on.
    """

    def __init__(self, model: Energy, example: Mapping[str, ArrayLike]) -> None:
        self.model = model
        self.visible = model.visible
        self.hidden = model.hidden
        self.example = nnx.Dict({name: nnx.Variable(jnp.asarray(example[name])) for name in inputs_of(model)})
        self.totals = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(example[name])) for name in self.visible if name in example}
        )
        """One example of each multinomial view, of which only the total matters."""

    def energy(self, s: State) -> Array:
        return self.model.energy({**s, **{name: x[...] for name, x in self.example.items()}})


def input_rows(energy: Energy, inputs: Mapping[str, ArrayLike] | None) -> tuple[dict[str, np.ndarray], bool]:
    """Check the `inputs` argument of a public function.

    Args:
        energy: the model, which must have input blocks.
        inputs: name -> one example `shape`, or a batch `(rows, *shape)`, for every input block.

    Returns:
        The inputs as a batch, and whether they were given as one example.
    """
    blocks = inputs_of(energy)
    title = type(energy).__name__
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
    batch_shape = next(iter(rows.values())).shape[:1]  # Empty if that input is a scalar, which is then refused.
    for name, family in blocks.items():
        message = (
            f"inputs[{name!r}] has shape {rows[name].shape}. Give every input as one example (here {family.shape}),"
            " or every input as a batch with the same number of rows, at least one."
        )
        require_shape(rows[name], (*batch_shape, *family.shape), message)
        if not rows[name].size:
            raise ValueError(message)
        require_known(rows[name], f"inputs[{name!r}]")
    return rows, single


def require_shape(x: Array | np.ndarray, shape: Sequence[int | None], message: str) -> None:
    """`chex.assert_shape`, with a ValueError and a message in place of its own. None stands for any length."""
    try:
        chex.assert_shape(x, tuple(shape))
    except AssertionError:
        raise ValueError(message) from None


def assert_batch(energy: Energy, state: State) -> None:
    """Assert that each entry of `state` is `(rows, *shape)` for its block or input, with the same number of rows.

    It guards the compiled functions that map over rows, and costs nothing once they are traced. Public functions first
    call `checked_state`, whose errors are meant for users.
    """
    for name, family in (inputs_of(energy) | energy.blocks).items():
        if name in state:
            chex.assert_shape(state[name], (None, *family.shape))
    chex.assert_equal_shape_prefix(list(state.values()), 1)
