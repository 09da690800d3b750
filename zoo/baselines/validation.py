"""Held-out prediction errors, for choosing the sizes of the linear models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mvh._folds import FOLDS, Grouping, units_to_leave_out
from mvh.data.containers import Name
from mvh.zoo.baselines.columns import column_moments, fill, spread
from mvh.zoo.baselines.factor_model import FactorModel

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
_MAX_ROWS = 5000
_MAX_COLUMNS = 1500
_HELD_OUT_ROWS = 150


def narrowed(views: dict[Name, np.ndarray]) -> tuple[np.ndarray, dict[Name, np.ndarray]]:
    """The columns that trials use, at most 1,500 of each view, and each view's place among them."""
    chosen = {view: columns[spread(len(columns), _MAX_COLUMNS)] for view, columns in views.items()}
    kept = np.sort(np.concatenate([*chosen.values()]))
    return kept, {view: np.searchsorted(kept, columns) for view, columns in chosen.items()}


def folds(x: np.ndarray, grouping: Grouping, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Training and validation rows, each in random order: as many folds of five as hold out 150 independent units.

    There are none for fewer than ten rows.
    """
    chosen = np.random.default_rng(seed).permutation(len(x))[:_MAX_ROWS]
    if len(chosen) >= 2 * FOLDS:
        for held in Grouping(len(x), units_to_leave_out(grouping)).take(chosen).held_out(_HELD_OUT_ROWS):
            yield x[chosen[~held]], x[chosen[held]]


def without_scattered_gaps(x: np.ndarray, mean: np.ndarray, views: dict[Name, np.ndarray]) -> np.ndarray:
    """Fill the gaps inside shown views with `mean`, which leaves few patterns and so makes trials cheap."""
    filled = fill(x, mean)
    for columns in views.values():
        filled[np.ix_(np.isnan(x[:, columns]).all(axis=1), columns)] = np.nan
    return filled


def prediction_error(
    model: FactorModel, x: np.ndarray, views: dict[Name, np.ndarray], tasks: list[np.ndarray]
) -> float:
    """The mean over tasks of the share of variance missed when the task's columns are predicted from the rest."""
    inputs = without_scattered_gaps(x, model.mean, views)
    questions = np.tile(inputs, (len(tasks), 1, 1))
    for question, columns in zip(questions, tasks, strict=True):
        question[:, columns] = np.nan
    answers = model.expected(questions.reshape(-1, x.shape[1])).reshape(questions.shape)
    shares = []
    for answer, columns in zip(answers, tasks, strict=True):
        total = np.nansum((x - column_moments(x)[0])[:, columns] ** 2)
        shares.append(np.nansum((x - answer)[:, columns] ** 2) / total if total > 1e-12 else 1.0)
    return float(np.mean(shares))


def size_cost(*sizes: int) -> float:
    """A factor on the error, so that the smaller of two equally good models wins."""
    return 1 + 0.003 * sum(np.log1p(size) for size in sizes)


def grid(given: float | None, choices: tuple[float, ...], near: float) -> tuple[Any, Any]:
    """The values to search for a setting, and the one to start at. A setting that was given is not searched."""
    values = list(choices) if given is None else [given]
    return values, min(values, key=lambda value: abs(value - near))
