"""Whether an energy defines a distribution, and whether what mvh derives from it is right."""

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
from mvh.families import Bernoulli, Family, Gaussian, Poisson
from mvh.families.names import FAMILIES
from mvh.testing import agreement, formula, soundness
from mvh.testing.checklist import Checklist, Fault, Inconclusive, require, summary
from mvh.testing.families import check_family
from mvh.testing.guessing import IMAGE, attempts, view_names
from mvh.testing.specimen import Specimen
from mvh.training.loop import _refuse_shared_parameters

_VIEWS = [
    (Gaussian(2), Bernoulli(2)),
    (Gaussian(2), Gaussian(2)),
    (Bernoulli(3), Bernoulli(3)),
    (Gaussian(IMAGE), Gaussian(IMAGE)),
    (Bernoulli(IMAGE), Bernoulli(IMAGE)),
    (Poisson(2), Poisson(2)),
]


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
        e.energy = _build(e.energy, e.seed)
    try:
        structure(e.energy)
        _refuse_shared_parameters(e.energy)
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
    old, new = (list(map(np.shape, jax.tree.leaves(module))) for module in (s.energy, energy))
    remedy = "Assign into the arrays that exist, as in self.weight[...] = value: a saved model keeps only those."
    same = old == new and jax.tree.structure(energy) == jax.tree.structure(s.energy)
    require(same, f"{hook}() changes the module's attributes, or an array's shape", remedy)
    return s.like(energy)


@jax.jit
def _constrained(energy: Energy) -> Energy:
    energy = nnx.clone(energy)
    energy.constrain()
    return energy


def _build(cls: Any, seed: int) -> Energy:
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
        if not linear and views.keys().isdisjoint(formula.unread_blocks(energy)):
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
