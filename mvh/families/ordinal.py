"""Units that take one of several ordered levels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mvh.families.categorical import Categorical


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Ordinal(Categorical):
    """Units that each take one of several ordered levels, as a one-hot row.

    The distribution is categorical, and each level has a score. A `Coupling` acts on the score of a unit's level, and
    a `Unary` gives each level a bias of its own. Together they make an adjacent-category logit model.

    Args:
        n: the number of units, or their shape.
        classes: the number of levels, which is the length of the values' last axis.
        scores: the levels' scores, which must not decrease: `(classes,)`, or `(*shape, classes)` for each unit its own.
            By default they are evenly spaced, with mean 0 and variance 1. A level that repeats the score below it is
            padding, by which units with fewer levels share a block.

    Examples:
        >>> Ordinal(1, classes=2).level_scores.tolist()
        [[-1.0, 1.0]]
        >>> Ordinal(2, classes=3, scores=[[0, 1, 3], [0, 1, 1]]).is_level.tolist()
        [[True, True, True], [True, True, False]]
    """

    scores: tuple[tuple[float, ...], ...] | None

    def __init__(self, n: int | Sequence[int], *, classes: int, scores: Any = None) -> None:
        super().__init__(n, classes=classes)
        if scores is not None:
            table = np.asarray(scores, float)
            flat = (self.size // self.classes, self.classes)
            fits = table.shape in ((self.classes,), self.shape, flat)
            if not fits or not np.isfinite(table).all() or (np.diff(table) < 0).any():
                raise ValueError(
                    f"Ordinal's scores must be finite, must not decrease, and must have the shape ({self.classes},) or"
                    f" {self.shape}; got {scores!r}."
                )
            scores = tuple(map(tuple, np.broadcast_to(table.reshape(-1, self.classes), flat).tolist()))
        object.__setattr__(self, "scores", scores)

    def __repr__(self) -> str:
        n = self.unit_shape[0] if len(self.unit_shape) == 1 else self.unit_shape
        return f"{type(self).__name__}({n}, classes={self.classes}{'' if self.scores is None else ', scores=...'})"

    @property
    def level_scores(self) -> np.ndarray:
        """The score of each level of each unit, in the shape of one example's values."""
        if self.scores is not None:
            return np.reshape(self.scores, self.shape)
        ranks = np.arange(self.classes)
        return np.broadcast_to((ranks - ranks.mean()) / (ranks.std() or 1), self.shape)

    @property
    def is_level(self) -> np.ndarray:
        """A mask of the levels that are not padding, in the shape of one example's values."""
        return np.diff(self.level_scores, prepend=-np.inf) > 0
