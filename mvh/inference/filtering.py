"""Filtering: going through frames in order, with what was inferred of each fed back as the past of the next.

An inferred value is less sure than an observed one. Taken at face value it would lock in its own error, since a smooth
column follows its past far more closely than anything else. So it is fed back with a doubt, which grows with the time
since its column was last seen. The doubts follow from the gaps alone, so frames with the same gaps share their algebra.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mvh._threads import one_blas_thread
from mvh.energies.base import Energy
from mvh.energies.windows import Doubting, doubt_of, past_of
from mvh.inference.frames import Algebra, Job, advance, prepare
from mvh.inference.posterior import Rows, gaps_of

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
        self.energy, self.job, self.fill, self.sweeps = Doubting(energy), job, fill, sweeps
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
