"""`check_energy`: whether an energy defines a distribution, and whether what mvh derives from it is right.

The checks of the energy as a piece of code are here. The numerical ones are in `soundness` and `agreement`.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh.energies.base import Blocks, Energy, State
from mvh.energies.structure import structure
from mvh.energies.tracing import trace
from mvh.families import Bernoulli, Family, Gaussian, Poisson
from mvh.families.names import FAMILIES
from mvh.testing import agreement, soundness
from mvh.testing.checklist import IMAGE, Checklist, Fault, Inconclusive, attempts, require, summary, view_names
from mvh.testing.family import check_family
from mvh.testing.reference import EnergyCase, energies_and_bases, take_rows
from mvh.training.loop import refuse_shared_parameters

_LAYER_MODULES = ("mvh.energies.", "mvh.zoo.", "flax.nnx.nn.")


def check_energy(energy: Energy | type[Energy], *, random_state: int = 0) -> None:
    """Check that an energy defines a distribution that can be trained, and that what mvh derives agrees with it.

    A small energy is compared with enumeration and quadrature as a whole; a large one, a few units at a time.

    Args:
        energy: an instance, which is left as it was. Or a class, which is built for the first small views it can take.
        random_state: seeds the states that are tried.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.
    """
    cls = energy if isinstance(energy, type) else type(energy)
    if not issubclass(cls, Energy):
        raise TypeError(f"Pass a subclass of mvh.Energy, or an instance of one; got {energy!r}.")
    CHECKS.run(EnergyVariants(energy, random_state), cls.__name__)


class EnergyVariants:
    """The settings of an energy's parameters at which the checks run.

    Attributes:
        energy: the energy under test. If it is a class, the first check replaces it with an instance.
        seed: seeds every random choice.
    """

    def __init__(self, energy: Any, seed: int) -> None:
        self.energy = energy
        self.seed = seed

    @functools.cached_property
    def given(self) -> EnergyCase:
        """The energy as the caller passed it."""
        return EnergyCase(self.energy, self.seed)

    @functools.cached_property
    def constrained(self) -> EnergyCase:
        """The energy after its `constrain` hook, as a fit would start it."""
        return self.constrain(self.given)

    @functools.cached_property
    def perturbed(self) -> EnergyCase:
        """The energy with as much noise added to its parameters as leaves it normalisable.

        Initial weights are near 0, where a wrong conditional would look right.
        """
        candidates = (self.constrain(self.constrained.perturbed(scale)) for scale in (0.6, 0.2, 0.05))
        return next((case for case in candidates if not soundness.fault_of(case)), self.constrained)

    def constrain(self, case: EnergyCase) -> EnergyCase:
        """The case after the energy's `constrain` hook, or the same case if it has none."""
        if type(case.energy).constrain is Energy.constrain:
            return case
        return _case_after_hook("constrain", case, _constrained(case.energy))


def declaration(variants: EnergyVariants) -> None:
    """An energy declares its blocks, holds each parameter once, and gives one example's energy as a real scalar."""
    if isinstance(variants.energy, type):
        variants.energy = _instantiate(variants.energy, variants.seed)
    try:
        structure(variants.energy)
        refuse_shared_parameters(variants.energy)
    except ValueError as error:
        raise Fault(str(error)) from error


def families(variants: EnergyVariants) -> None:
    """Its families pass `check_family`."""
    for family in dict.fromkeys(f for f in variants.energy.blocks.values() if type(f) not in FAMILIES.values()):
        try:
            check_family(family, random_state=variants.seed)
        except AssertionError as error:
            raise Fault(str(error)) from error


def purity(case: EnergyCase) -> None:
    """The energy is a function of the module's arrays and the state, and of nothing else."""
    state = take_rows(case.draws, slice(8))
    remedy = "It is traced once and compiled, so its Python side runs only then."

    def evaluate(energy: Energy, state: State) -> jax.Array:
        before: object = jax.tree.structure(energy)
        found = energies_and_bases(energy, state)
        require(before == jax.tree.structure(energy), "it sets an attribute of its module", f"Don't. {remedy}")
        return found

    # Each `partial` is a new function, so the energy's Python code runs twice.
    traces = [jax.jit(functools.partial(evaluate)).trace(case.energy, state) for _ in range(2)]
    constants = [
        [np.asarray(x).tobytes() for x in t.jaxpr.consts if isinstance(x, np.ndarray | jax.Array)] for t in traces
    ]
    if str(traces[0].jaxpr) == str(traces[1].jaxpr) and constants[0] == constants[1]:
        # The programs are equal, but a host callback may still differ between calls.
        first = case.energies(state)
        second = case.energies(state)
    else:
        first, second = (np.asarray(t.lower().compile()(case.energy, state))[:, 0] for t in traces)
    remedy = f"Take out its random numbers, counters and changing globals. {remedy}"
    require(np.array_equal(first, second, equal_nan=True), "the same state gives two different energies", remedy)


def blocks_used(case: EnergyCase) -> None:
    """The energy reads every block and input, and every hidden block is connected to a view."""
    unread = _unread_blocks(case.energy)
    require(not unread, f"it never reads the blocks {unread}", "Add their terms, or take the blocks out.")
    reached = set(case.energy.visible)
    for _ in case.blocks:
        reached = reached.union(*(case.structure.neighbours[name] for name in reached))
    unlinked = [name for name in case.energy.hidden if case.energy.visible and name not in reached]
    require(not unlinked, f"no term links the hidden blocks {unlinked} to a view", "Add a coupling, or take them out.")


def parameters_used(case: EnergyCase) -> None:
    """The energy reads every parameter. A layer of mvh's or Flax's counts as read if any of its parameters is."""
    program = trace(case.energy)
    graph = jax.tree.structure(case.energy)
    read = _read_slots(case.energy)
    # A copy of the module with a flag in place of each array. An empty array counts as read.
    flags = jax.tree.unflatten(graph, [slot in read or 0 in program.shapes[slot] for slot in program.leaves])
    unread = list(_unread_parameters(flags, ()))
    remedy = "They would never be trained. Add their terms, or take them out."
    require(not unread, f"it never reads the parameters {unread}", remedy)


def constrain(variants: EnergyVariants) -> None:
    """`constrain` compiles, so it has no `if` on an array. It changes only values, and keeps a valid distribution."""
    if variants.constrained is variants.given:
        return
    fault = soundness.fault_of(variants.constrained)
    if fault and not soundness.fault_of(variants.given):
        raise Fault(f"after constrain(), {fault}")


def initialize(variants: EnergyVariants) -> None:
    """`initialize` takes name -> (rows, *shape) NumPy arrays, changes only values, and leaves a valid distribution."""
    if type(variants.energy).initialize is Energy.initialize:
        raise Inconclusive
    case = variants.given
    initialised = nnx.clone(variants.energy)
    initialised.initialize({name: case.draws[name][:256].copy() for name in case.inputs | case.energy.visible})
    fault = soundness.fault_of(variants.constrain(_case_after_hook("initialize", case, initialised)))
    if fault:
        raise Fault(f"after initialize(), {fault}")


# The family of the first view, and that of the others, in the order in which they are offered to an energy class.
_VIEWS = [
    (Gaussian(2), Bernoulli(2)),
    (Gaussian(2), Gaussian(2)),
    (Bernoulli(3), Bernoulli(3)),
    (Gaussian(IMAGE), Gaussian(IMAGE)),
    (Bernoulli(IMAGE), Bernoulli(IMAGE)),
    (Poisson(2), Poisson(2)),
]


def _instantiate(cls: Any, seed: int) -> Energy:
    """An instance of an energy class, for the first views that suit it or, failing that, the first that it accepts."""
    arguments = list(inspect.signature(cls.__init__).parameters)[1:]
    if arguments in ([], ["rngs"]):
        return cls(**dict.fromkeys(arguments, nnx.Rngs(seed)))
    errors: list[Exception] = []
    accepted = []
    for views in attempts(_candidate_views, errors):
        try:
            energy = cls(Blocks(views), rngs=nnx.Rngs(seed))
            found = structure(energy)
        except Exception as error:
            errors.append(error)
            continue
        accepted.append(energy)
        # A class with no quadratic term for a view is meant for discrete ones.
        linear = any(f.quadratic and found.degree([name]) < 2 for name, f in energy.visible.items())
        if not linear and views.keys().isdisjoint(_unread_blocks(energy)):
            return energy
    if not accepted:
        raise Fault(
            f"{cls.__name__}(views, rngs=rngs) failed for every set of views that was tried, first with"
            f" {summary(errors[0])} If it needs other arguments or particular views, pass an instance."
        ) from errors[0]
    return accepted[0]


def _candidate_views(wanted: list[str]) -> Iterator[dict[str, Family]]:
    """Small sets of views to build an energy class for. `wanted` are names that it has asked for."""
    for (first, other), names in itertools.product(_VIEWS, view_names(wanted)):
        yield dict.fromkeys(names, other) | {names[0]: first}


def _unread_blocks(energy: Energy) -> list[str]:
    """The blocks and inputs that play no part in the energy's value."""
    read = _read_slots(energy)
    return [name for name, slot in trace(energy).slots.items() if slot not in read]


def _read_slots(energy: Energy) -> set[int]:
    """The slots of the traced energy that its value depends on."""
    program = trace(energy)
    return {program.output, *(slot for step in program.steps for slot in step.inputs)}


def _unread_parameters(node: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The paths of the unread parameters and layers, in a module whose leaves say whether they are read."""
    is_layer = isinstance(node, nnx.Module) and type(node).__module__.startswith(_LAYER_MODULES)
    if isinstance(node, nnx.Param) or (is_layer and not isinstance(node, Energy)):
        params = [x for x in jax.tree.leaves(node, lambda x: isinstance(x, nnx.Param)) if isinstance(x, nnx.Param)]
        if params and not any(jax.tree.leaves(params)) and jax.tree.leaves(params):
            yield ".".join(path)
        return
    for keys, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
        if keys:
            yield from _unread_parameters(child, (*path, jax.tree_util.keystr(keys, simple=True)))


def _case_after_hook(hook: str, case: EnergyCase, energy: Energy) -> EnergyCase:
    """A case for `energy`, which a hook has changed. The hook must have kept the module's structure and shapes."""
    old, new = (
        (jax.tree.structure(module), *map(np.shape, jax.tree.leaves(module))) for module in (case.energy, energy)
    )
    remedy = "Assign into the arrays that exist, as in self.weight[...] = value: a saved model keeps only those."
    require(old == new, f"{hook}() changes the module's attributes, or an array's shape", remedy)
    return case.with_parameters(energy)


@jax.jit
def _constrained(energy: Energy) -> Energy:
    """A copy of the energy after its `constrain` hook, which is compiled here as it is in training."""
    energy = nnx.clone(energy)
    energy.constrain()
    return energy


def _on(which: str, check: Callable[[EnergyCase], None]) -> Callable[[EnergyVariants], None]:
    """Adapt a check of one `EnergyCase` to run on the variant of this name."""
    return functools.wraps(check)(lambda variants: check(getattr(variants, which)))


CHECKS = Checklist(
    declaration,
    families,
    _on("given", purity),
    _on("given", blocks_used),
    _on("given", parameters_used),
    constrain,
    _on("constrained", soundness.finite_values),
    _on("constrained", soundness.normaliser),
    _on("constrained", soundness.finite_gradients),
    initialize,
    _on("perturbed", soundness.true_gradients),
    _on("perturbed", agreement.conditionals),
    _on("perturbed", agreement.update_groups),
    _on("perturbed", agreement.free_energy),
    _on("perturbed", agreement.log_partition),
    _on("perturbed", agreement.sampler),
)
