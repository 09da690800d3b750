"""Whether an energy defines a distribution, and whether what mvh derives from it is right."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvh.energies.base import Energy
from mvh.energies.structure import structure
from mvh.families.names import FAMILIES
from mvh.testing import agreement, formula, soundness
from mvh.testing.building import build
from mvh.testing.checklist import Checklist, Fault, Inconclusive, require
from mvh.testing.families import check_family
from mvh.testing.specimen import Specimen
from mvh.training.loop import refuse_shared_parameters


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
    def given(self) -> Specimen:
        return Specimen(self.energy, self.seed)

    @functools.cached_property
    def constrained(self) -> Specimen:
        return self.constrain(self.given)

    @functools.cached_property
    def shaken(self) -> Specimen:
        """New weights are near 0, where a wrong conditional would look right. These are the largest that are sound."""
        trials = (self.constrain(self.constrained.shaken(scale)) for scale in (0.6, 0.2, 0.05))
        return next((s for s in trials if not soundness.fault_of(s)), self.constrained)

    def constrain(self, s: Specimen) -> Specimen:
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


def _after(hook: str, s: Specimen, energy: Energy) -> Specimen:
    old, new = ((jax.tree.structure(module), *map(np.shape, jax.tree.leaves(module))) for module in (s.energy, energy))
    remedy = "Assign into the arrays that exist, as in self.weight[...] = value: a saved model keeps only those."
    require(old == new, f"{hook}() changes the module's attributes, or an array's shape", remedy)
    return s.like(energy)


@jax.jit
def _constrained(energy: Energy) -> Energy:
    energy = nnx.clone(energy)
    energy.constrain()
    return energy


def _on(which: str, check: Callable[[Specimen], None]) -> Callable[[Examination], None]:
    return functools.wraps(check)(lambda e: check(getattr(e, which)))


CHECKS = Checklist(
    declaration,
    families,
    _on("given", formula.purity),
    _on("given", formula.blocks_used),
    _on("given", formula.parameters_used),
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
