"""An instance of somebody's energy class, for views that suit it."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from flax import nnx

from mvh.energies.base import Blocks, Energy
from mvh.energies.structure import structure
from mvh.families import Bernoulli, Family, Gaussian, Poisson
from mvh.testing import formula
from mvh.testing.checklist import Fault, summary
from mvh.testing.guessing import IMAGE, attempts, view_names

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
