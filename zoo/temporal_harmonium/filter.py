"""Filtering: inferring frames in order, with what was inferred of each fed back as the past of the next.

An inferred value is less certain than an observed one. Taken at face value it would lock in its own error, since a
smooth column follows its past far more closely than anything else. So it is fed back with an observation variance,
which grows with the time since its column was last observed. Those variances follow from the pattern of missing values
alone, so a run of frames with the same pattern shares one factorisation, and goes through one compiled loop.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh import Energy
from mvh.extend import Encoded, Moments, RowGroup, Solver, State, scan_rows
from mvh.zoo.factor_mixture.energy import PROTOTYPE
from mvh.zoo.temporal_harmonium.energy import NoisyHistoryEnergy, Window, noise_of, past_of

Tables = dict[str, np.ndarray]
"""Block -> (frames, *shape)."""

Job = Literal["means", "likelihood", "draws", "variances"]
"""What to find for each frame. The first two feed the frame's means back into the past, and the others a draw."""

INFERRED_VARIANCE = 0.25
"""The observation variance of an inferred value whose column has long been missing, relative to the column's own."""
CHAINS = 64
"""Draws are made in batches of this many chains, so that another number of them compiles nothing."""

_PADDING_VARIANCE = 1e8
"""The observation variance of the padding frames that precede a sequence."""
_MAX_AGE = 2**10
"""The age of a column that has never been observed, and the greatest age that is counted."""
_SWEEPS_PER_DRAW = 5
"""Where a draw isn't exact, it takes this many times `sweeps`."""
_HEADROOM = 2.0
"""An inferred value is fed back within this multiple of the range of the training data."""
_CHUNK_ELEMENTS = 2**21
_CHUNK_FRAMES = 64
_CACHED_PATTERNS = 12
"""How many factorisations are kept: enough for the first frames of a sequence, which recur in the next."""


class HistoryNoise(NamedTuple):
    """How uncertain each entry of the last few frames is. The columns are those of all the views, side by side."""

    variances: np.ndarray
    """The observation variances, (lags, columns), latest frame first."""
    ages: np.ndarray
    """The number of frames since each column was observed, (columns,)."""
    forecast: np.ndarray
    """Which of the frames were wholly missing, (lags,)."""

    @classmethod
    def initial(cls, lags: int, columns: int) -> "HistoryNoise":
        """Before the first frame of a sequence."""
        variances = np.full((lags, columns), _PADDING_VARIANCE, np.float32)
        return cls(variances, np.full(columns, _MAX_AGE), np.zeros(lags, bool))

    def seen_from(self, missing: np.ndarray) -> np.ndarray:
        """The observation variances under which to infer the next frame, which has these missing columns."""
        # With nothing to weigh them against, forecasts are taken as they are. Noise would only damp the motion.
        return np.where(self.forecast[:, None] & missing.all(), np.float32(0), self.variances)

    def after(self, missing: np.ndarray, retained: np.ndarray) -> "HistoryNoise":
        """Once that frame has joined the past. `retained` is each column's squared autocorrelation at lag one."""
        ages = np.where(missing, np.minimum(self.ages + 1, _MAX_AGE), 0)
        # Ages are rounded down to a power of two, so that the variances seldom change.
        rounded = np.where(missing, 2.0 ** np.floor(np.log2(ages.clip(1))), 0)
        newest = INFERRED_VARIANCE * np.where(ages == _MAX_AGE, 1, 1 - retained**rounded)
        variances = np.vstack([newest.astype(np.float32), self.variances[:-1]])
        return HistoryNoise(variances, ages, np.append(missing.all(), self.forecast[:-1]))


class Prepared(NamedTuple):
    """What frames with the same missing values and observation variances share, whatever their earlier frames.

    Those frames only shift the fields, so the solver's matrices and their factorisation stay valid.
    """

    coefficients: Any
    factorisation: Any


class FilterState(NamedTuple):
    """The carry of a filter, from one chunk of frames to the next."""

    job: Job
    chains: int
    seed: int | None
    """For draws. With None, every sequence takes the same random numbers, and so depends on no other."""
    sequence: int
    """The number of the current sequence, for its random numbers."""
    time: int
    """The number of its frames so far."""
    pasts: list[Tables]
    """For each batch of chains, `past_of(view)` -> (chains in a batch, lags, *shape)."""
    noise: HistoryNoise
    cache: dict[bytes, Prepared]
    """The most recently used factorisations, oldest first."""


class FrameChunk(dict[str, np.ndarray]):
    """Consecutive encoded frames, block -> (frames, *shape), that continue those of an earlier chunk.

    An estimator reads a long table chunk by chunk. This type ties the chunks of one such pass together.

    Args:
        blocks: the frames.
        first: which of them begin a sequence, (frames,).
        carry: job -> its state after the earlier chunks. The chunks of a pass share this dict, and `Filter` updates it.
    """

    def __init__(self, blocks: Mapping[str, np.ndarray], first: np.ndarray, carry: dict[Hashable, Any]) -> None:
        super().__init__(blocks)
        self.first = first
        self.carry = carry
        self.results: dict[Job, dict[str, Any]] = {}
        """What each job found in this chunk, so that asking again doesn't advance the carry twice."""
        self.adjusted: FrameChunk | None = None
        """The same frames with the effects of covariates removed, once they have been computed."""

    @classmethod
    def of(cls, data: Tables) -> "FrameChunk":
        """The data itself if it is a chunk. Other rows are a sequence of their own."""
        return data if isinstance(data, cls) else cls(data, np.arange(Encoded(data).n_rows) == 0, {})

    def __or__(self, other: Mapping[str, np.ndarray]) -> "FrameChunk":  # type: ignore[override]
        """The same frames with other values in some blocks, as when a view is hidden to be predicted."""
        return FrameChunk({**self, **other}, self.first, self.carry)

    def branch(self, name: Hashable) -> "FrameChunk":
        """The same frames in a pass of their own, which the chunks that take the same branch share."""
        return FrameChunk(self, self.first, self.carry.setdefault(name, {}))


class Filter:
    """The `Posterior` of a temporal energy: each frame given itself and the earlier frames of its sequence.

    Args:
        energy: a `TemporalEnergy`.
        fill: view -> the values at which inference for its missing values is initialised.
        sweeps: of mean field, where inference isn't exact.
    """

    def __init__(self, energy: Energy, fill: Tables, *, sweeps: int) -> None:
        self.energy = NoisyHistoryEnergy(energy)
        self.fill = {name: fill[name] for name in energy.visible}
        self.sweeps = sweeps
        self.windows: list[Window] = self.energy.model.windows.each
        self.lags = self.windows[0].lags
        persistence = np.concatenate([np.asarray(window.persistence[...]) for window in self.windows])
        self.retained = np.minimum(persistence.astype(float) ** 2, 1)

    def moments(self, data: Tables, names: tuple[str, ...], *, variance: bool = False) -> Moments:
        """See `Posterior.moments`."""
        found = self.results(data, "means")
        means = {name: found["values"][name][:, 0] for name in names}
        variances = {}
        if variance:  # Chains that feed back their own draws carry the uncertainty of the past into each frame.
            chains = self.results(data, "variances", chains=CHAINS)
            for name, mean in means.items():
                squared_offsets = (chains["means"][name] - mean[:, None]) ** 2
                variances[name] = np.mean(chains["variances"][name] + squared_offsets, axis=1)
        return Moments(means, variances, found["change"][:, 0])

    def sample(self, seed: int, data: Tables, n: int, *, min_chains: int = 0) -> tuple[Tables, None]:
        """See `Posterior.sample`. Each of the `n` draws is one trajectory."""
        found = self.results(data, "draws", chains=n, seed=seed)
        return {name: x.swapaxes(0, 1) for name, x in found["values"].items()}, None

    def sampled_rows(self, data: Tables, *, variance: bool) -> np.ndarray:
        """No rows: the mixing of a filter's chains is not checked."""
        return np.zeros(0, int)

    def results(self, data: Tables, job: Job, *, chains: int = 1, seed: int | None = None) -> dict[str, Any]:
        """`run` on a `FrameChunk`, from the state that its carry has for this job or, if it has none, from `init`."""
        chunk = FrameChunk.of(data)
        if job not in chunk.results:
            state = chunk.carry.get(job) or self.init(job, chains, seed)
            chunk.carry[job], chunk.results[job] = self.run(state, chunk, chunk.first)
        return chunk.results[job]

    def init(self, job: Job, chains: int = 1, seed: int | None = None) -> FilterState:
        """The state before any frame, for a filter that gives `chains` results for each."""
        noise = HistoryNoise.initial(self.lags, len(self.retained))
        return FilterState(job, chains, seed, 1, 0, self._blank_pasts(job, chains), noise, {})

    def run(self, state: FilterState, data: Tables, first: np.ndarray) -> tuple[FilterState, dict[str, Any]]:
        """Filter the next frames.

        Args:
            state: from `init`, or from the previous call.
            data: view -> (frames, *shape), with NaN for a missing value.
            first: which frames begin a sequence, (frames,).

        Returns:
            The new state, and the job's results, whose arrays are (frames, chains, ...). Every job gives the "values"
            that it feeds back. "means" adds the "change" of mean field, and "variances" adds conditional "means" and
            "variances". "likelihood" adds the "likelihood" if it is exact, and otherwise the energy's "inputs".
        """

        def step(state: FilterState, chunk: RowGroup, values: Tables, free: Tables, _: None) -> tuple[FilterState, Any]:
            if first[chunk.rows[0]]:
                pasts = self._blank_pasts(state.job, state.chains)
                state = state._replace(sequence=state.sequence + 1, time=0, pasts=pasts)
            return self._step(state, values, free, self._by_view(chunk.context), len(chunk.rows))

        noise, groups = self._groups(state, data, first)
        state, found = scan_rows(step, state, groups, self.energy.visible, data, self.fill)
        return state._replace(noise=noise), found

    def _groups(self, state: FilterState, data: Tables, first: np.ndarray) -> tuple[HistoryNoise, list[RowGroup]]:
        """The noise after these frames, and their runs with the same missing values and observation variances.

        A run lies within one sequence, and its context is those variances.
        """
        missing = np.hstack([np.isnan(data[window.name]).reshape(len(first), -1) for window in self.windows])
        noise = state.noise
        starts: list[int] = []
        contexts: list[np.ndarray] = []
        for t, mask in enumerate(missing):
            if first[t]:
                noise = HistoryNoise.initial(self.lags, len(mask))
            variances = noise.seen_from(mask)
            if t == 0 or first[t] or (mask != missing[t - 1]).any() or (variances != contexts[-1]).any():
                starts.append(t)
                contexts.append(variances)
            noise = noise.after(mask, self.retained)

        size = int(np.clip(_CHUNK_ELEMENTS // (_batch_size(state.job) * missing.shape[1]), 1, _CHUNK_FRAMES))
        runs = np.split(np.arange(len(first)), starts[1:])
        views = frozenset(self.energy.visible)
        return noise, [RowGroup(rows, size, views, context) for rows, context in zip(runs, contexts, strict=True)]

    def _step(
        self, state: FilterState, frames: Tables, free: Tables, variances: Tables, count: int
    ) -> tuple[FilterState, dict[str, Any]]:
        """Take every batch of chains through the first `count` frames of one padded chunk."""
        prepared = self._prepared(state.cache, variances, free)
        unobserved = None
        if state.job == "likelihood":
            unobserved = self._prepared(state.cache, variances, jax.tree.map(np.ones_like, free)).factorisation
        stream = (0, 0) if state.seed is None else (state.seed, state.sequence)
        pasts = []
        batches = []
        for batch, past in enumerate(state.pasts):
            seed = np.array([*stream, batch, state.time], "int32")
            past, found = _filter_chunk(
                state.job, self.sweeps, self.energy, prepared, unobserved, past, variances, free, frames, count, seed
            )
            pasts.append(jax.device_get(past))
            batches.append(jax.tree.map(lambda x: np.asarray(x)[:count], found))
        results = jax.tree.map(lambda *pieces: np.concatenate(pieces, axis=1)[:, : state.chains], *batches)
        return state._replace(pasts=pasts, time=state.time + count), results

    def _prepared(self, cache: dict[bytes, Prepared], variances: Tables, free: Tables) -> Prepared:
        key = b"".join(x[name].tobytes() for x in (variances, free) for name in sorted(x))
        cache[key] = cache.pop(key) if key in cache else _prepare(self.energy, variances, free)
        if len(cache) > _CACHED_PATTERNS:
            del cache[next(iter(cache))]
        return cache[key]

    def _by_view(self, variances: np.ndarray) -> Tables:
        """Split (lags, the columns of all views) into the inputs `noise_of(view)`, each (lags, *shape)."""
        ends = np.cumsum([window.family.size for window in self.windows])
        parts = zip(self.windows, np.split(variances, ends[:-1], axis=1), strict=True)
        return {noise_of(window.name): part.reshape(-1, *window.family.shape) for window, part in parts}

    def _blank_pasts(self, job: Job, chains: int) -> list[Tables]:
        size = _batch_size(job)
        past = {past_of(w.name): np.zeros((size, self.lags, *w.family.shape), np.float32) for w in self.windows}
        return [past] * -(-chains // size)


def _batch_size(job: Job) -> int:
    """How many chains go through the compiled loop together."""
    return 1 if job in ("means", "likelihood") else CHAINS


@jax.jit
def _prepare(energy: NoisyHistoryEnergy, variances: State, free: State) -> Prepared:
    """Read off the solver's matrices and factorise them. It costs as much as filtering a hundred frames."""
    with jax.default_matmul_precision("highest"):
        blank = {name: jnp.zeros(family.shape) for name, family in energy.inputs.items()}
        solver = Solver.by_inputs(energy)(blank | variances)
        return Prepared(solver.coefficients, solver.factorise(solver.with_hidden({}, free)[1]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _filter_chunk(
    job: Job,
    sweeps: int,
    energy: NoisyHistoryEnergy,
    prepared: Prepared,
    unobserved: Any,
    past: State,
    variances: State,
    free: State,
    frames: State,
    count: int,
    seed: Array,
) -> tuple[State, dict[str, Any]]:
    """Take one batch of chains through some frames that have the same missing values.

    Args:
        job: what to find.
        sweeps: of mean field.
        energy: the model.
        prepared: for `variances` and `free`.
        unobserved: the factorisation for a frame that is wholly missing, which the likelihood needs for log Z.
        past: `past_of(view)` -> (chains, lags, *shape).
        variances: `noise_of(view)` -> (lags, *shape).
        free: view -> its missing units.
        frames: view -> (frames, *shape).
        count: how many of the frames are not padding.
        seed: some integers, of which the last is the time of the first frame.

    Returns:
        The chains' new past, and the results that `Filter.run` describes.
    """
    with jax.default_matmul_precision("highest"):
        solver_at = Solver.by_inputs(energy)
        windows = energy.model.windows.each
        n_chains = len(past[past_of(windows[0].name)])
        length = len(frames[windows[0].name])
        factorisation = prepared.factorisation

        def one_chain(frame: State, key: Array, past: State) -> tuple[State, dict[str, Any]]:
            solver = solver_at(variances | past, prepared.coefficients)
            state, masks = solver.with_hidden(frame, free)
            found: dict[str, Any] = {}
            if job in ("means", "likelihood"):
                solution = solver.infer(state, masks, sweeps, factorisation=factorisation)
                found["values"] = {name: x for name, x in solution.means.items() if name != PROTOTYPE}
                found["change"] = solution.change
            else:
                drawn = solver.draw(key, factorisation, state, masks, _SWEEPS_PER_DRAW * sweeps)
                found["values"] = drawn
                if job == "variances":
                    found["means"], found["variances"] = solver.conditional_moments(factorisation, drawn, masks)
                found = {what: {name: blocks[name] for name in frame} for what, blocks in found.items()}
            if job == "likelihood" and solver.exact:
                log_z = solver.log_evidence(unobserved, state, unobserved.free)
                found["likelihood"] = solver.log_evidence(factorisation, state, masks) - log_z
            elif job == "likelihood":
                found["inputs"] = variances | past
            return {past_of(w.name): _push(w, past, found["values"], frame, free) for w in windows}, found

        # Under `jit` a frame is traced once, and not again to learn the shapes of its results. That halves the time to
        # compile.
        @jax.jit
        def one_frame(t: Array, past: State) -> tuple[State, dict[str, Any]]:
            key = functools.reduce(jax.random.fold_in, seed.at[-1].add(t), jax.random.key(0))
            frame = {name: x[t] for name, x in frames.items()}
            return jax.vmap(one_chain, (None, 0, 0))(frame, jax.random.split(key, n_chains), past)

        def record(t: Array, carry: tuple[State, dict[str, Any]]) -> tuple[State, dict[str, Any]]:
            past, results = carry
            past, found = one_frame(t.astype("int32"), past)
            return past, jax.tree.map(lambda table, x: table.at[t].set(x), results, found)

        start = jnp.zeros((), "int32")
        _, shapes = one_frame.eval_shape(start, past)
        empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(start, count, record, (past, empty))


def _push(window: Window, past: State, inferred: State, frame: State, free: State) -> Array:
    """A view's past after one more frame.

    An inferred value is fed back no further out than twice the range of the training data, or than the value before
    it. So a rollout is bounded whatever the parameters.
    """
    family = window.family
    earlier = past[past_of(window.name)]
    newest = inferred[window.name]
    if not family.discrete:
        centre = window.centre[...].reshape(family.shape)
        reach = (window.reach[...] * window.scale[...]).reshape(family.shape)
        limit = jnp.maximum(_HEADROOM * reach, jnp.abs(earlier[0] - centre))
        newest = jnp.clip(newest, centre - limit, centre + limit)
    newest = jnp.where(family.per_element(free[window.name]), newest, frame[window.name])
    return jnp.concatenate([newest[None], earlier[:-1]])
