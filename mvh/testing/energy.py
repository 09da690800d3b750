"""Checks on an energy as a piece of code.

An instance of somebody's energy class, for views that suit it.

Whether an energy defines a distribution, and whether what mvh derives from it is right.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh.energies.base import Blocks, Energy
from mvh.energies.structure import structure
from mvh.energies.tracing import trace
from mvh.families import Bernoulli, Family, Gaussian, Poisson
from mvh.families.names import FAMILIES
from mvh.testing import agreement, soundness
from mvh.testing.checklist import IMAGE, Checklist, Fault, Inconclusive, attempts, require, summary, view_names
from mvh.testing.family import check_family
from mvh.testing.reference import EnergyCase, pick, values
from mvh.training.loop import refuse_shared_parameters


def purity(s: EnergyCase) -> None:
    """The energy is a function of the module's arrays and the state, and of nothing else."""
    state, remedy = pick(s.draws, slice(8)), "It is traced once and compiled, so its Python side runs only then."

    def watched(energy: Any, state: Any) -> jax.Array:
        before: object
        before, found = jax.tree.structure(energy), values(energy, state)
        require(before == jax.tree.structure(energy), "it sets an attribute of its module", f"Don't. {remedy}")
        return found

    traces = [jax.jit(functools.partial(watched)).trace(s.energy, state) for _ in range(2)]
    constants = [
        [np.asarray(x).tobytes() for x in t.jaxpr.consts if isinstance(x, np.ndarray | jax.Array)] for t in traces
    ]
    if str(traces[0].jaxpr) == str(traces[1].jaxpr) and constants[0] == constants[1]:
        first, second = s.energies(state), s.energies(state)  # A callback may still differ.
    else:
        first, second = (np.asarray(t.lower().compile()(s.energy, state))[:, 0] for t in traces)
    remedy = f"Take out its random numbers, counters and changing globals. {remedy}"
    require(np.array_equal(first, second, equal_nan=True), "the same state gives two different energies", remedy)


def blocks_used(s: EnergyCase) -> None:
    """The energy reads every block and input, and every hidden block has some bearing on a view."""
    unread = unread_blocks(s.energy)
    require(not unread, f"it never reads the blocks {unread}", "Add their terms, or take the blocks out.")
    reached = set(s.energy.visible)
    for _ in s.blocks:
        reached = reached.union(*(s.structure.neighbours[name] for name in reached))
    adrift = [name for name in s.energy.hidden if s.energy.visible and name not in reached]
    require(not adrift, f"no term links the hidden blocks {adrift} to a view", "Add a coupling, or take them out.")


def parameters_used(s: EnergyCase) -> None:
    """The energy reads every parameter. A layer of mvh's or Flax's counts as read if any of its parameters is."""
    program, graph = trace(s.energy), jax.tree.structure(s.energy)
    read = _read_slots(s.energy)
    flags = jax.tree.unflatten(graph, [slot in read or 0 in program.shapes[slot] for slot in program.leaves])
    unread = list(_unread(flags, ()))
    remedy = "They would never be trained. Add their terms, or take them out."
    require(not unread, f"it never reads the parameters {unread}", remedy)


def unread_blocks(energy: Any) -> list[str]:
    """The blocks and inputs that play no part in the energy's value."""
    read = _read_slots(energy)
    return [name for name, slot in trace(energy).slots.items() if slot not in read]


def _read_slots(energy: Any) -> set[int]:
    program = trace(energy)
    return {program.output, *(slot for step in program.steps for slot in step.inputs)}


def _unread(node: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The paths of the unread parameters and layers, in a module whose leaves say whether they are read."""
    is_layer = isinstance(node, nnx.Module) and type(node).__module__.startswith(("mvh.energies.", "flax.nnx.nn."))
    if isinstance(node, nnx.Param) or is_layer:
        params = [x for x in jax.tree.leaves(node, lambda x: isinstance(x, nnx.Param)) if isinstance(x, nnx.Param)]
        if params and not any(jax.tree.leaves(params)) and jax.tree.leaves(params):
            yield ".".join(path)
        return
    for keys, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
        if keys:
            yield from _unread(child, (*path, jax.tree_util.keystr(keys, simple=True)))


_VIEWS = [
    (Gaussian(2), Bernoulli(2)),
    (Gaussian(2), Gaussian(2)),
    (Bernoulli(3), Bernoulli(3)),
    (Gaussian(IMAGE), Gaussian(IMAGE)),
    (Bernoulli(IMAGE), Bernoulli(IMAGE)),
    (Poisson(2), Poisson(2)),
]


def build(cls: Any, seed: int) -> Energy:
    """An instance for the first views that suit the class or, failing that, the first that it accepts."""
    if (arguments := list(inspect.signature(cls.__init__).parameters)[1:]) in ([], ["rngs"]):
        return cls(**dict.fromkeys(arguments, nnx.Rngs(seed)))
    errors: list[Exception] = []
    accepted = []
    for views in attempts(_views, errors):
        try:
            energy = cls(Blocks(views), rngs=nnx.Rngs(seed))
            found = structure(energy)
        except Exception as error:
            errors.append(error)
            continue
        accepted.append(energy)
        # A class with no quadratic term for a view is meant for discrete ones.
        linear = any(f.quadratic and found.degree([name]) < 2 for name, f in energy.visible.items())
        if not linear and views.keys().isdisjoint(unread_blocks(energy)):
            return energy
    if not accepted:
        raise Fault(
            f"{cls.__name__}(views, rngs=rngs) failed for every set of views that was tried, first with"
            f" {summary(errors[0])} If it needs other arguments or particular views, pass an instance."
        ) from errors[0]
    return accepted[0]


def _views(wanted: list[str]) -> Iterator[dict[str, Family]]:
    for (first, other), names in itertools.product(_VIEWS, view_names(wanted)):
        yield dict.fromkeys(names, other) | {names[0]: first}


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
    CHECKS.run(Examination(energy, random_state), cls.__name__)


class Examination:
    """An energy as it was given, as a fit would start it, and at parameters that make its terms count."""

    def __init__(self, energy: Any, seed: int) -> None:
        self.energy, self.seed = energy, seed

    @functools.cached_property
    def given(self) -> EnergyCase:
        return EnergyCase(self.energy, self.seed)

    @functools.cached_property
    def constrained(self) -> EnergyCase:
        return self.constrain(self.given)

    @functools.cached_property
    def shaken(self) -> EnergyCase:
        """New weights are near 0, where a wrong conditional would look right. These are the largest that are sound."""
        trials = (self.constrain(self.constrained.shaken(scale)) for scale in (0.6, 0.2, 0.05))
        return next((s for s in trials if not soundness.fault_of(s)), self.constrained)

    def constrain(self, s: EnergyCase) -> EnergyCase:
        return s if type(s.energy).constrain is Energy.constrain else _after("constrain", s, _constrained(s.energy))


def declaration(e: Examination) -> None:
    """An energy declares its blocks, holds each parameter once, and gives one example's energy as a real scalar."""
    if isinstance(e.energy, type):
        e.energy = build(e.energy, e.seed)
    try:
        structure(e.energy)
        refuse_shared_parameters(e.energy)
    except ValueError as error:
        raise Fault(str(error)) from error


def families(e: Examination) -> None:
    """Its families pass `check_family`."""
    for family in dict.fromkeys(f for f in e.energy.blocks.values() if type(f) not in FAMILIES.values()):
        try:
            check_family(family, random_state=e.seed)
        except AssertionError as error:
            raise Fault(str(error)) from error


def constrain(e: Examination) -> None:
    """`constrain` compiles, so it has no `if` on an array. It changes only values, and keeps the energy sound."""
    if (
        e.constrained is not e.given
        and (fault := soundness.fault_of(e.constrained))
        and not soundness.fault_of(e.given)
    ):
        raise Fault(f"after constrain(), {fault}")


def initialize(e: Examination) -> None:
    """`initialize` takes name -> (rows, *shape) NumPy arrays, changes only values, and leaves the energy sound."""
    if type(e.energy).initialize is Energy.initialize:
        raise Inconclusive
    s, started = e.given, nnx.clone(e.energy)
    started.initialize({name: s.draws[name][:256].copy() for name in s.inputs | s.energy.visible})
    if fault := soundness.fault_of(e.constrain(_after("initialize", s, started))):
        raise Fault(f"after initialize(), {fault}")


def _after(hook: str, s: EnergyCase, energy: Energy) -> EnergyCase:
    old, new = ((jax.tree.structure(module), *map(np.shape, jax.tree.leaves(module))) for module in (s.energy, energy))
    remedy = "Assign into the arrays that exist, as in self.weight[...] = value: a saved model keeps only those."
    require(old == new, f"{hook}() changes the module's attributes, or an array's shape", remedy)
    return s.like(energy)


@jax.jit
def _constrained(energy: Energy) -> Energy:
    energy = nnx.clone(energy)
    energy.constrain()
    return energy


def _on(which: str, check: Callable[[EnergyCase], None]) -> Callable[[Examination], None]:
    return functools.wraps(check)(lambda e: check(getattr(e, which)))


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
    _on("shaken", soundness.true_gradients),
    _on("shaken", agreement.conditionals),
    _on("shaken", agreement.update_groups),
    _on("shaken", agreement.free_energy),
    _on("shaken", agreement.log_partition),
    _on("shaken", agreement.sampler),
)
