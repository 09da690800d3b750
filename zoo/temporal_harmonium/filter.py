"""Inference on consecutive frames that have the same gaps, each given the frames before it, in one compiled loop.

Filtering: going through frames in order, with what was inferred of each fed back as the past of the next.

An inferred value is less sure than an observed one. Taken at face value it would lock in its own error, since a smooth
column follows its past far more closely than anything else. So it is fed back with a doubt, which grows with the time
since its column was last seen. The doubts follow from the gaps alone, so frames with the same gaps share their algebra.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh._arrays import one_blas_thread
from mvh.energies.base import Energy, State
from mvh.energies.binding import BoundEnergy, bind
from mvh.inference.gaussian_mixture import Factorisation, GaussianMixtureBlock, Masks
from mvh.inference.posterior import Rows, gaps_of, with_hidden
from mvh.inference.solver import Solver
from mvh.zoo.factor_mixture.energy import PROTOTYPE
from mvh.zoo.temporal_harmonium.energy import NoisyHistoryEnergy, Window, doubt_of, past_of

Job = Literal["means", "likelihood", "draws", "spread"]
"""The first two feed each frame's means back into the past, and the others a draw."""

_SWEEPS_PER_DRAW = 5
"""Where a draw isn't exact, it takes this many times `sweeps`."""
_HEADROOM = 2.0


@jax.tree_util.register_static
class _SolverSkeleton:
    """All of a solver but its arrays. One compiled `prepare` always gives the same one, so it compares by identity."""

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.tree, self.leaves = tree, [None if isinstance(x, Array) else x for x in leaves]


Algebra = tuple[_SolverSkeleton, list[Array], Factorisation | None]


class _Moved(Solver):
    """A solver at other earlier frames. They only shift fields, so its matrices and its factorisation still hold."""

    def __init__(self, algebra: Algebra, staged: BoundEnergy) -> None:
        outline, arrays, self._pattern = algebra[0], iter(algebra[1]), algebra[2]
        own, core = outline.tree.unflatten([next(arrays) if x is None else x for x in outline.leaves])
        vars(self).update(own, staged=staged, core=object.__new__(GaussianMixtureBlock) if core else None)
        if self.core:
            vars(self.core).update(core, staged=staged)

    def pattern(self, free: Masks) -> Factorisation | None:
        return self._pattern


@jax.jit
def prepare(energy: NoisyHistoryEnergy, doubts: State, free: Masks) -> Algebra:
    """What frames with these doubts and gaps have in common. It costs as much as a hundred frames."""
    with jax.default_matmul_precision("highest"):
        staged = bind(energy)
        solver = Solver(staged.given({name: jnp.zeros(f.shape) for name, f in staged.inputs.items()} | doubts))
        pattern = solver.pattern(with_hidden(energy.hidden, {}, free)[1])
    parts = [vars(solver), vars(solver.core) if solver.core else {}]
    leaves, tree = jax.tree.flatten([{k: x for k, x in part.items() if k not in ("staged", "core")} for part in parts])
    return _SolverSkeleton(tree, leaves), [x for x in leaves if isinstance(x, Array)], pattern


@functools.partial(jax.jit, static_argnums=(0, 1))
def advance(
    job: Job,
    sweeps: int,
    energy: NoisyHistoryEnergy,
    algebra: Algebra,
    unobserved: Factorisation | None,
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
        staged, windows = bind(energy), energy.model.windows.each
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


CHAINS = 64
"""Draws are made in groups of this many, so that another number of them compiles nothing."""

DOUBT = 0.25
"""The variance put on an inferred value whose column has long been missing, as a share of that column's."""

_ABSENT = 1e8
"""The doubt of a frame before the start of its sequence."""
_LONG_AGO = 2**10
_BUFFER_ELEMENTS, _BUFFER_FRAMES = 2**21, 64
_KEPT_PATTERNS = 12
"""Enough for the first frames of a sequence, which recur in the next."""


class Doubts:
    """Keeps account of how far each entry of the last few frames can be trusted. Columns are those of all the views."""

    def __init__(self, persistence: np.ndarray, lags: int) -> None:
        self.memory = np.minimum(persistence.astype(float) ** 2, 1)
        self.age = np.full(len(persistence), _LONG_AGO)
        self.doubts, self.forecast = np.full((lags, len(persistence)), _ABSENT, np.float32), np.zeros(lags, bool)

    def next(self, gaps: np.ndarray) -> np.ndarray:
        """The doubts, (lags, columns), under which to infer a frame with these gaps. It then joins the past."""
        blank = gaps.all()
        # With nothing to weigh them against, forecasts are taken as they are. Doubt would only damp the motion.
        found = np.where(self.forecast[:, None] & blank, np.float32(0), self.doubts)
        self.age = np.where(gaps, np.minimum(self.age + 1, _LONG_AGO), 0)
        rounded = np.where(gaps, 2.0 ** np.floor(np.log2(self.age.clip(1))), 0)  # so that the doubts seldom change
        doubt = DOUBT * np.where(self.age == _LONG_AGO, 1, 1 - self.memory**rounded)
        self.doubts = np.vstack([doubt.astype(np.float32), self.doubts[:-1]])
        self.forecast = np.append(blank, self.forecast[:-1])
        return found


class Filter:
    """One pass through some sequences, which may be given a few frames at a time.

    Args:
        energy: one with `windows` and `factors`.
        job: what to find for each frame.
        fill: view -> where its gaps start from.
        chains: how many results to give for each frame.
        seed: for draws. With None, every sequence takes the same random numbers, and so depends on no other.
    """

    def __init__(
        self, energy: Energy, job: Job, fill: Rows, *, sweeps: int, chains: int = 1, seed: int | None = None
    ) -> None:
        self.energy, self.job, self.fill, self.sweeps = NoisyHistoryEnergy(energy), job, fill, sweeps
        self.chains, self.seed, self.sequence = chains, seed, 0
        self.windows = self.energy.model.windows.each
        self.persistence = np.concatenate([np.asarray(window.persistence[...]) for window in self.windows])
        self.group = 1 if job in ("means", "likelihood") else CHAINS
        width = sum(family.size for family in energy.visible.values())
        self.length = int(np.clip(_BUFFER_ELEMENTS // (self.group * width), 1, _BUFFER_FRAMES))
        self._prepared: dict[bytes, Algebra] = {}
        self.restart()

    def restart(self) -> None:
        """Forget the past: the next frame is the first of a sequence."""
        lags, self.time, self.sequence = self.windows[0].lags, 0, self.sequence + 1
        self.doubts = Doubts(self.persistence, lags)
        past = {past_of(w.name): np.zeros((self.group, lags, *w.family.shape), np.float32) for w in self.windows}
        self.pasts: list[Any] = [past] * -(-self.chains // self.group)

    @one_blas_thread()
    def run(self, data: Rows, first: np.ndarray) -> dict[str, Any]:
        """The job's results, (frames, chains, ...), for the next frames. `first` marks those that begin a sequence."""
        parts = []
        for rows in np.split(np.arange(len(first)), np.flatnonzero(first[1:]) + 1):
            if first[rows[0]]:
                self.restart()
            frames = {w.name: data[w.name][rows[0] : rows[-1] + 1] for w in self.windows}
            parts += [self._advance(frames, *stretch) for stretch in self._stretches(frames)]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)

    def _stretches(self, frames: Rows) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of frames with the same gaps and doubts, and those doubts."""
        gaps = np.hstack([np.isnan(x).reshape(len(x), -1) for x in frames.values()])
        start, doubts = 0, self.doubts.next(gaps[0])
        for t in range(1, len(gaps)):
            now = self.doubts.next(gaps[t])
            if t - start == self.length or (gaps[t] != gaps[start]).any() or (now != doubts).any():
                yield slice(start, t), doubts
                start, doubts = t, now
        yield slice(start, len(gaps)), doubts

    def _advance(self, frames: Mapping[str, np.ndarray], rows: slice, doubt: np.ndarray) -> dict[str, Any]:
        count, doubts, free, values, column = rows.stop - rows.start, {}, {}, {}, 0
        for window in self.windows:
            name, family, x = window.name, window.family, frames[window.name][rows]
            doubts[doubt_of(name)] = doubt[:, column : (column := column + family.size)].reshape(-1, *family.shape)
            free[name], values[name] = gaps_of(family, x[:1])[0], np.zeros((self.length, *family.shape), np.float32)
            values[name][:count] = np.where(np.isnan(x), self.fill[name], x)
        algebra, pasts, groups = self._algebra(doubts, free), [], []
        blank = self._algebra(doubts, jax.tree.map(np.ones_like, free))[2] if self.job == "likelihood" else None
        for group, past in enumerate(self.pasts):
            seed = np.array([*((0, 0) if self.seed is None else (self.seed, self.sequence)), group, self.time], "int32")
            past, found = advance(
                self.job, self.sweeps, self.energy, algebra, blank, past, doubts, free, values, count, seed
            )
            pasts.append(jax.device_get(past))
            groups.append(jax.tree.map(lambda x: np.asarray(x)[:count], found))
        self.pasts, self.time = pasts, self.time + count
        return jax.tree.map(lambda *pieces: np.concatenate(pieces, axis=1)[:, : self.chains], *groups)

    def _algebra(self, doubts: Rows, free: Rows) -> Algebra:
        key = b"".join(x.tobytes() for x in (*doubts.values(), *free.values()))
        self._prepared[key] = found = self._prepared.pop(key, None) or prepare(self.energy, doubts, free)
        if len(self._prepared) > _KEPT_PATTERNS:
            del self._prepared[next(iter(self._prepared))]
        return found
