"""The order in which rows are drawn, in memory that doesn't grow with their number."""

import functools
import math

import numpy as np

_MOST_LISTED = 2**16
"""Up to this many rows an epoch's order is held as a list. Beyond, each position is worked out when it is needed."""

_ROUNDS = 6


def shuffled(n: int, seed: int, start: int, stop: int) -> np.ndarray:
    """Positions `start` to `stop` of an endless stream of epochs, each a new permutation of `range(n)`."""
    epochs = range(start // n, (stop - 1) // n + 1)
    return np.concatenate([_part(n, seed, e, max(start - e * n, 0), min(stop - e * n, n)) for e in epochs])


def _part(n: int, seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
    if n <= _MOST_LISTED:
        return _listed(n, seed, epoch)[start:stop]
    keys = np.random.default_rng([seed, epoch]).integers(2**64, size=_ROUNDS, dtype=np.uint64)
    side = math.isqrt(n - 1) + 1
    rows, outside = np.arange(start, stop, dtype=np.uint64), np.arange(stop - start)
    while len(outside):  # A row that lands past the end moves again, which keeps the map one to one.
        rows[outside] = _feistel(rows[outside], keys, side)
        outside = outside[rows[outside] >= n]
    return rows.astype(np.int64)


@functools.lru_cache(maxsize=2)
def _listed(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def _feistel(x: np.ndarray, keys: np.ndarray, side: int) -> np.ndarray:
    """A keyed permutation of `range(side**2)`. Each round shifts one digit by a hash of the other."""
    left, right = np.divmod(x, np.uint64(side))
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, (left + (mixed >> np.uint64(32))) % np.uint64(side)
    return left * np.uint64(side) + right
