"""The three steps of Kang and Choi (2011, section 3.3) for one example: sample up, run the top, and come down."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.staging import Staged
from mvh.inference.core import Masks
from mvh.inference.layout import Layout
from mvh.inference.solver import Solver, settle
from mvh.inference.tower import Part, Tower, is_absent, solvers_of

Averaged = Literal["all", "bottom", "none"]
"""The levels whose chains are averaged. The others give their last draw."""


def _plain(staged: Staged) -> Solver:
    """Plain block Gibbs. Unlike a listing of a block's states, it lets binary units be clamped to their means."""
    return Solver(staged, plan=Layout((), (), None, (), tuple(staged.blocks)))


class TowerSampler:
    """Make and use it inside one `jit`.

    Args:
        tower: the model.
        sweeps: for each chain.
        whole: whether each view is known to be either complete or absent.
    """

    def __init__(self, tower: Tower, sweeps: int, *, whole: bool) -> None:
        self.tower, self.sweeps, self.whole = tower, sweeps, whole
        self.solvers = solvers_of(tower)

    def up(self, key: Array, values: State, free: Masks) -> list[tuple[State, dict[str, Array]]]:
        """The views of each level and their gaps. A view's private units are drawn if any of it is observed."""
        levels: list[tuple[State, dict[str, Array]]] = [(values, dict(free))]
        levels += [({}, {}) for _ in range(self.tower.depth)]
        for i, (part, solver) in enumerate(zip(self.tower.parts, self.solvers(values), strict=True)):
            if part.links:
                state, mask = part.start(*levels[part.level])
                once = (self.whole or part.level) and _hangs_on_its_view(part, solver.staged)
                solver = _plain(solver.staged) if once else solver
                state = _last_draw(jax.random.fold_in(key, i), solver, state, mask, 1 if once else self.sweeps)
                for whole, new in zip(levels[part.level + 1], part.upward(state, mask), strict=True):
                    whole.update(new)
        return levels

    def run(self, key: Array, values: State, free: Masks, averaged: Averaged, *, trusting: bool) -> tuple[list, State]:
        """Every block of each part, and the variances of the bottom views if those were averaged.

        An absent view's private units are clamped to what the level above found: always if `trusting`, and otherwise
        with the probability of the link's trust.
        """
        up_key, key = jax.random.split(key)
        levels, parts, solvers = self.up(up_key, values, free), self.tower.parts, self.solvers(values)
        states: list[State] = [{} for _ in parts]
        variances: State = {}
        for i, part in reversed(list(enumerate(parts))):
            coin_key, chain_key = jax.random.split(jax.random.fold_in(key, i))
            state, mask = part.start(*levels[part.level])
            mask, above = dict(mask), levels[part.level + 1][0]
            for link, coin, trust in zip(
                part.links, jax.random.uniform(coin_key, (len(part.links),)), part.trust[...], strict=True
            ):
                told = is_absent(link, mask) if trusting else is_absent(link, mask) & (coin < trust)
                for private, upper in zip(link.private, link.upper, strict=True):
                    state[private] = jnp.where(told, above[upper], state[private])
                    mask[private] &= ~told
            solver = solvers[i]
            if any(solver.plan.switch in link.private for link in part.links):
                solver = _plain(solver.staged)
            if averaged == "all" or (averaged == "bottom" and not part.level):
                states[i], spread = solver.averages(chain_key, settle(solver.staged, state, mask), mask, self.sweeps)
                variances |= {name: spread[name] for name in part.energy.visible if not part.level}
            else:
                states[i] = _last_draw(chain_key, solver, state, mask, self.sweeps)
            levels[part.level] = (
                levels[part.level][0] | {n: states[i][n] for n in part.energy.visible},
                levels[part.level][1],
            )
        return states, variances


def _last_draw(key: Array, solver: Solver, state: State, free: Masks, sweeps: int) -> State:
    pattern = solver.pattern(free)
    return jax.lax.fori_loop(
        0,
        1 if solver.exact else sweeps,
        lambda t, state: solver.advance(jax.random.fold_in(key, t), pattern, state, free),
        settle(solver.staged, state, free),
    )


def _hangs_on_its_view(part: Part, staged: Staged) -> bool:
    """Whether one sweep draws every private block exactly, once its view is complete."""
    structure = staged.structure
    return all(
        structure.neighbours[name] <= set(link.view) and structure.form[name].kind != "generic"
        for link in part.links
        for name in link.private
    )
