"""Inference on consecutive frames that have the same gaps, each given the frames before it, in one compiled loop."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from mvh.energies.base import State
from mvh.energies.factors import PROTOTYPE
from mvh.energies.staging import Staged, stage
from mvh.energies.windows import Doubting, Window, past_of
from mvh.inference.core import Core, Masks, Pattern
from mvh.inference.posterior import with_hidden
from mvh.inference.solver import Solver

Job = Literal["means", "likelihood", "draws", "spread"]
"""The first two feed each frame's means back into the past, and the others a draw."""

_SWEEPS_PER_DRAW = 5
"""Where a draw isn't exact, it takes this many times `sweeps`."""
_HEADROOM = 2.0


@jax.tree_util.register_static
class _Outline:
    """All of a solver but its arrays. One compiled `prepare` always gives the same one, so it compares by identity."""

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.tree, self.leaves = tree, [None if isinstance(x, Array) else x for x in leaves]


Algebra = tuple[_Outline, list[Array], Pattern | None]


class _Moved(Solver):
    """A solver at other earlier frames. They only shift fields, so its matrices and its factorisation still hold."""

    def __init__(self, algebra: Algebra, staged: Staged) -> None:
        outline, arrays, self._pattern = algebra[0], iter(algebra[1]), algebra[2]
        own, core = outline.tree.unflatten([next(arrays) if x is None else x for x in outline.leaves])
        vars(self).update(own, staged=staged, core=object.__new__(Core) if core else None)
        if self.core:
            vars(self.core).update(core, staged=staged)

    def pattern(self, free: Masks) -> Pattern | None:
        return self._pattern


@jax.jit
def prepare(energy: Doubting, doubts: State, free: Masks) -> Algebra:
    """What frames with these doubts and gaps have in common. It costs as much as a hundred frames."""
    with jax.default_matmul_precision("highest"):
        staged = stage(energy)
        solver = Solver(staged.given({name: jnp.zeros(f.shape) for name, f in staged.inputs.items()} | doubts))
        pattern = solver.pattern(with_hidden(energy.hidden, {}, free)[1])
    parts = [vars(solver), vars(solver.core) if solver.core else {}]
    leaves, tree = jax.tree.flatten([{k: x for k, x in part.items() if k not in ("staged", "core")} for part in parts])
    return _Outline(tree, leaves), [x for x in leaves if isinstance(x, Array)], pattern


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    job: Job,
    sweeps: int,
    energy: Doubting,
    algebra: Algebra,
    unobserved: Pattern | None,
    past: State,
    doubts: State,
    free: Masks,
    frames: State,
    count: int,
    seed: Any,
) -> tuple[State, dict[str, Any]]:
    """Take a batch of chains through the first `count` of some frames. Returns their new past, and the job's results.

    `past` is (chains, lags, *shape) and the results are (frames, chains, ...). `seed` is some whole numbers, of which
    the last counts frames. The likelihood needs the pattern of a frame that is wholly `unobserved`.
    """
    with jax.default_matmul_precision("highest"):
        staged, windows = stage(energy), energy.model.windows.each
        free = with_hidden(energy.hidden, {}, free)[1]

        def step(frame: State, key: Array, past: State) -> tuple[State, dict[str, Any]]:
            here = _Moved(algebra, staged.given(doubts | past))
            state = with_hidden(energy.hidden, frame, {})[0]
            found = (_means if job in ("means", "likelihood") else _draw)(job, here, state, free, key, sweeps)
            if job == "likelihood" and here.exact:
                assert unobserved
                log_z = here.log_evidence(unobserved, state, unobserved.free)
                found["likelihood"] = here.log_evidence(here.pattern(free), state, free) - log_z
            elif job == "likelihood":
                found["inputs"] = doubts | past
            return {past_of(w.name): _pushed(w, past, found["values"], frame, free) for w in windows}, found

        def every_chain(t: Array, past: State) -> tuple[State, dict[str, Any]]:
            key = functools.reduce(jax.random.fold_in, seed.at[-1].add(t), jax.random.key(0))
            keys = jax.random.split(key, len(next(iter(past.values()))))
            return jax.vmap(step, (None, 0, 0))({name: x[t] for name, x in frames.items()}, keys, past)

        # Tracing a frame once, and not once more to learn the shapes of its results, halves the time to compile.
        traced = jax.jit(every_chain)
        shapes, length = traced.eval_shape(jnp.zeros((), "int32"), past)[1], len(next(iter(frames.values())))

        def record(t: Array, carried: tuple) -> tuple:
            past, found = traced(t.astype("int32"), carried[0])
            return past, jax.tree.map(lambda whole, x: whole.at[t].set(x), carried[1], found)

        blank = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(jnp.zeros((), "int32"), count, record, (past, blank))


def _means(_job: Job, solver: Solver, state: State, free: Masks, _key: Array, sweeps: int) -> dict[str, Any]:
    end = solver.infer(state, free, sweeps)
    return {"values": {name: x for name, x in end.means.items() if name != PROTOTYPE}, "change": end.change}


def _draw(job: Job, solver: Solver, state: State, free: Masks, key: Array, sweeps: int) -> dict[str, Any]:
    pattern, views = solver.pattern(free), solver.staged.visible

    def sweep(t: Any, state: State) -> State:
        return solver.advance(jax.random.fold_in(key, t), pattern, state, free)

    state = sweep(0, state) if solver.exact else jax.lax.fori_loop(0, _SWEEPS_PER_DRAW * sweeps, sweep, state)
    found = {"values": state}
    if job == "spread":
        found["means"], found["variances"] = solver._conditional_moments(pattern, state, free)
    return {what: {name: blocks[name] for name in views} for what, blocks in found.items()}


def _pushed(window: Window, past: State, values: State, frame: State, free: Masks) -> Array:
    """A view's past after one more frame.

    An inferred value is fed back no further out than twice the training data's range, or than the value before it.
    So a rollout is bounded whatever the parameters.
    """
    earlier, new, family = past[past_of(window.name)], values[window.name], window.family
    if not family.discrete:
        centre, reach = (x.reshape(family.shape) for x in (window.centre[...], window.reach[...] * window.scale[...]))
        limit = jnp.maximum(_HEADROOM * reach, jnp.abs(earlier[0] - centre))
        new = jnp.clip(new, centre - limit, centre + limit)
    new = jnp.where(family.per_element(free[window.name]), new, frame[window.name])
    return jnp.concatenate([new[None], earlier[:-1]])
