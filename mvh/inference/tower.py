"""Energies on top of each other, and mean field through them for one example.

Each view's private hidden blocks are a view of the level above. Inference goes up, each energy on its own. Then, for
each view that is wholly missing, what the level above made of its private blocks comes down into the view's field.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh.energies.base import Blocks, Energy, State, inputs_of
from mvh.energies.staging import Staged, stage
from mvh.families import Gaussian
from mvh.families.base import Natural
from mvh.families.natural import extra_of
from mvh.inference.core import Masks
from mvh.inference.depths import with_gaps
from mvh.inference.layout import mean_field_holds, outline
from mvh.inference.posterior import with_hidden
from mvh.inference.solver import Solver


class Link(NamedTuple):
    """How one view goes up a level."""

    view: tuple[str, ...]
    """Its visible blocks."""
    private: tuple[str, ...]
    upper: tuple[str, ...]
    """The name of each private block in the level above."""


class Part(nnx.Module):
    """One energy of a tower. A level is one part, or several side by side with different views."""

    def __init__(
        self, energy: Energy, level: int, links: Sequence[Link], fill: Mapping[str, np.ndarray], *, joint: bool
    ) -> None:
        self.energy, self.level, self.links = energy, level, tuple(links)
        self.fill = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(fill[name])) for name in (*energy.visible, *inputs_of(energy))}
        )
        # A part with one view has no opinion of its own on a missing view, so there is nothing to learn.
        self.trust = (nnx.Param if joint else nnx.Variable)(jnp.ones(len(links)))
        """For each link, the weight of the level above; the part's own inference has the rest."""

    def start(self, values: State, free: Masks) -> tuple[State, Masks]:
        """Its blocks of a level's views, with gaps at their training means, and its hidden blocks."""
        views = self.energy.visible
        filled = {n: jnp.where(f.per_element(free[n]), self.fill[n][...], values[n]) for n, f in views.items()}
        return with_hidden(self.energy.hidden, filled, {name: free[name] for name in views})

    def upward(self, state: State, free: Masks) -> tuple[State, dict[str, Array]]:
        """The views of the level above, and their gaps."""
        values, gaps = {}, {}
        for link in self.links:
            for private, upper in zip(link.private, link.upper, strict=True):
                values[upper] = state[private]
                gaps[upper] = jnp.full(self.energy.hidden[private].unit_shape, is_absent(link, free))
        return values, gaps


class Tower(nnx.Module):
    """Parts, from the bottom up."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = nnx.List(parts)

    @property
    def visible(self) -> Blocks:
        """The views of the bottom level."""
        return Blocks({name: f for part in self.parts if not part.level for name, f in part.energy.visible.items()})

    @property
    def inputs(self) -> Blocks:
        """The blocks that the bottom level is conditioned on. An upper level may be conditioned on them too."""
        return inputs_of(self.parts[0].energy)

    @property
    def depth(self) -> int:
        """The number of levels."""
        return self.parts[-1].level + 1

    def constrain(self) -> None:
        """Run after each update."""
        for part in self.parts:
            part.energy.constrain()
            part.trust[...] = part.trust[...].clip(0, 1)

    def obstacle(self) -> str | None:
        """Why mean field has no closed form here, if it hasn't."""
        for part in self.parts:
            model = outline(part.energy)
            forms = [model.structure.form[name].kind for link in part.links for name in link.view]
            if not mean_field_holds(model, tuple(model.blocks)) or set(forms) - {"independent"}:
                return f"{type(part.energy).__name__}, in layer {part.level + 1}, has none: see mvh.describe(energy)"
        return None


class Belief(NamedTuple):
    """What mean field made of one example."""

    means: list[State]
    """Every block of each part."""
    naturals: dict[str, Natural]
    """The laws of the bottom views."""
    change: Array


def is_absent(link: Link, free: Masks) -> Array:
    """Whether nothing of the link's view is observed."""
    return jnp.all(jnp.array([free[name].all() for name in link.view]))


def solvers_of(tower: Tower) -> Callable[[State], list[Solver]]:
    """One example -> a solver for each part, at that example's inputs. Make and use it inside one `jit`."""
    staged = [with_gaps(stage(part.energy)) for part in tower.parts]
    fixed = [None if s.inputs else Solver(s) for s in staged]
    return lambda values: [solver or Solver(s.given(values)) for solver, s in zip(fixed, staged, strict=True)]


class TowerSolver:
    """Make and use it inside one `jit`."""

    def __init__(self, tower: Tower) -> None:
        self.tower, self.solvers = tower, solvers_of(tower)

    def mean_field(self, values: State, free: Masks, sweeps: int, *, calibrated: bool = False) -> Belief:
        """Up and down. Unless it is `calibrated`, the variances of exactly inferred Gaussian views are skipped."""
        parts, solvers = self.tower.parts, self.solvers(values)
        levels: list[tuple[State, dict[str, Array]]] = [(values, dict(free))] + [({}, {}) for _ in range(len(parts))]
        means, naturals, masks, changes = [], [], [], []
        for part, solver in zip(parts, solvers, strict=True):
            state, mask = part.start(*levels[part.level])
            views, needs_all = part.energy.visible, calibrated and not part.level
            spread = tuple(name for name, family in views.items() if needs_all or not isinstance(family, Gaussian))
            state, found, variances, change = solver.infer(state, mask, sweeps, spread)
            for name, family in views.items():
                if name not in found:
                    variance = variances[name] + 1e-4 if name in spread else jnp.ones(family.shape)
                    found[name] = family.match(state[name], variance)
            for whole, new in zip(levels[part.level + 1], part.upward(state, mask), strict=True):
                whole.update(new)
            means.append(state)
            naturals.append(found)
            masks.append(mask)
            changes.append(change)

        for i in reversed(range(len(parts))):
            above = {
                n: means[j][n] for j, p in enumerate(parts) if p.level == parts[i].level + 1 for n in p.energy.visible
            }
            means[i], naturals[i] = _hear(parts[i], solvers[i].staged, means[i], naturals[i], masks[i], above)
        bottom = {n: naturals[i][n] for i, part in enumerate(parts) if not part.level for n in part.energy.visible}
        return Belief(means, bottom, jnp.max(jnp.array(changes)))


def _hear(
    part: Part, staged: Staged, state: State, naturals: dict[str, Natural], free: Masks, above: State
) -> tuple[State, dict[str, Natural]]:
    """Move each absent view towards its conditional under the private values from above.

    The shared units keep what the observed views told them. Inferring them again, with the private units clamped,
    would take a guess from above for evidence.
    """
    means, naturals = dict(state), dict(naturals)
    for link, trust in zip(part.links, part.trust[...], strict=True):
        absent = is_absent(link, free)
        told = {private: above[upper] for private, upper in zip(link.private, link.upper, strict=True)}
        for name in link.view:
            if staged.structure.neighbours[name].isdisjoint(told):
                continue
            family, heard = staged.blocks[name], staged.natural(name, state | told)
            naturals[name] = _between(naturals[name], heard, trust * absent)
            means[name] = jnp.where(absent, family.mean(naturals[name]), state[name])
        means |= {name: state[name] + trust * absent * (x - state[name]) for name, x in told.items()}
    return means, naturals


def _between(own: Natural, other: Natural, weight: Array) -> Natural:
    """Interpolate fields; for Gaussian kinds, locations and variances."""
    if own.precision is None or other.precision is None:
        return own._replace(field=own.field + weight * (other.field - own.field))
    if extra_of(own):  # A double ReLU has no one location.
        return jax.tree.map(lambda a, b: a + weight * (b - a), own, other)
    location = (1 - weight) * own.field / own.precision + weight * other.field / other.precision
    variance = (1 - weight) / own.precision + weight / other.precision
    return Natural(location / variance, 1 / variance)
