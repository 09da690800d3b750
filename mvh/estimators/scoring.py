"""How well a model predicts each view from the others, and how much of each view its features explain."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from mvh._encoded import Data
from mvh.data.containers import Name
from mvh.estimators import checks as diagnostics
from mvh.families import Bernoulli, Categorical, Family
from mvh.schema import limits
from mvh.schema.schema import Schema

if TYPE_CHECKING:
    from mvh.estimators.base import Estimator

_LEAST_PROBABILITY = 1e-4


def hide(data: Data, blocks: Iterable[str]) -> Data:
    """The data with these blocks all gaps."""
    return data | {block: np.full_like(data[block], np.nan) for block in blocks}


def skill(model: "Estimator", data: Data) -> float:
    """`score` on encoded data; NaN if nothing in it can be scored."""
    n_rows = len(next(iter(data.values())))
    parts = limits.chunks(n_rows, model.schema_.size)
    return skill_of(squared_errors(model, ({block: x[rows] for block, x in data.items()} for rows in parts)))


def skill_of(errors: np.ndarray) -> float:
    """The mean share of the training mean's error that the model removes."""
    return float(np.mean(1 - errors[:, 0] / errors[:, 1])) if len(errors) else np.nan


def squared_errors(model: "Estimator", parts: Iterable[Data]) -> np.ndarray:
    """A row of (the model's error, the training mean's) for each view that can be scored, from chunks of data."""
    schema = model.schema_
    modelled = [view for view in schema.groups if view not in model._input_views()]
    views = modelled if schema.target is None else [schema.target]
    errors = np.zeros((len(views), 2))
    for data in parts:
        for i, view in enumerate(views):
            for half, given in enumerate(_tasks(schema, data, view)):
                errors[i] += _task_errors(model, data, model._for_task(given, (view, half)), schema.groups[view])
    return errors[errors[:, 1] > 0]


def check_predictions(model: "Estimator", data: Data, rows: str) -> None:
    """Warn if the model is no better than the mean on some encoded rows, or else of each view that it ruins."""
    score = skill(model, data)
    diagnostics.check_skill(score, rows)
    if score > diagnostics.NO_SKILL:
        diagnostics.check_views(excess_losses(model, data), rows)


def excess_losses(model: "Estimator", data: Data) -> dict[Name, np.ndarray]:
    """View -> (blocks, rows): each row's loss when the view is predicted, less the loss of the training marginals.

    The loss of yes/no and class columns is their mean log-loss in nats. That of others is the squared error, as a
    share of the training mean's. Multinomial blocks are left out.
    """
    schema, found = model.schema_, {}
    for view in (view for view in schema.groups if view not in model._input_views()):
        blocks = tuple(block for block in schema.groups[view] if not schema.blocks[block]._has_fixed_total)
        ours, marginal, cells = np.zeros((3, len(blocks), len(next(iter(data.values())))))
        for given in _tasks(schema, data, view) if blocks else ():
            predicted = model._infer(given, schema.groups[view], False)
            for i, block in enumerate(blocks):
                scored = np.isnan(given[block]) & ~np.isnan(data[block])
                for total, guess in (ours, predicted[block][0]), (marginal, schema.means[block]):
                    losses = np.where(scored, _losses(schema.blocks[block], data[block], np.asarray(guess)), 0)
                    total[i] += losses.reshape(len(losses), -1).sum(axis=1)
                cells[i] += scored.reshape(len(scored), -1).mean(axis=1) * np.prod(schema.blocks[block].unit_shape)
        in_nats = np.array([isinstance(schema.blocks[block], Bernoulli | Categorical) for block in blocks], bool)
        unit = np.where(in_nats, cells.mean(axis=1), marginal.mean(axis=1))
        found[view] = (ours - marginal)[unit > 0] / unit[unit > 0, None]
    return found


def _losses(family: Family, truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    if not isinstance(family, Bernoulli | Categorical):
        return (truth.astype(float) - guess) ** 2
    of_zeros = (1 - truth) * np.log(np.maximum(1 - guess, _LEAST_PROBABILITY)) if isinstance(family, Bernoulli) else 0
    return -truth * np.log(np.maximum(guess, _LEAST_PROBABILITY)) - of_zeros


def _tasks(schema: Schema, data: Data, view: Name) -> Iterator[Data]:
    """What the model is given when `view` is scored: the other views or, if there are none, every other column."""
    if len(schema.groups) > 1:
        yield hide(data, schema.groups[view])
        return
    for parity in (0, 1):
        given, start = {}, 0
        for block, family in schema.blocks.items():
            held_out = (np.indices(family.unit_shape).sum(axis=0) + start) % 2 == parity
            given[block] = data[block].copy()
            given[block][:, held_out] = np.nan
            start += held_out.size
        yield given


def _task_errors(model: "Estimator", data: Data, given: Data, blocks: tuple[str, ...]) -> np.ndarray:
    """The model's and the training mean's, over the entries that `given` hides."""
    scored = {block: np.isnan(given[block]) & ~np.isnan(data[block]) for block in blocks}
    errors = np.zeros(2)
    if any(mask.any() for mask in scored.values()):
        predicted = model._infer(given, blocks, False)
        for block, mask in scored.items():
            truth = data[block].astype(np.float64)
            guesses = np.asarray(predicted[block][0]), model.schema_.means[block]
            if model.schema_.blocks[block]._has_fixed_total:
                errors += [_error_in_shares(truth, guess, mask) for guess in guesses]
            else:
                errors += [np.sum((truth - guess)[mask] ** 2) for guess in guesses]
    return errors


def _error_in_shares(counts: np.ndarray, guess: np.ndarray, mask: np.ndarray) -> float:
    """For a multinomial, whose total nothing predicts: the squared error of the shares, once for each token."""
    counts, guess = (np.where(mask, x, 0.0).reshape(len(mask), -1) for x in (counts, guess))
    shares = [x / x.sum(axis=1, keepdims=True).clip(1e-30) for x in (counts, guess)]
    return float(counts.sum(axis=1) @ np.sum((shares[0] - shares[1]) ** 2, axis=1))


def explained_variance(schema: Schema, parts: Iterable[tuple[np.ndarray, Data]]) -> dict[Name, np.ndarray]:
    """View -> the share of its variance that each feature explains alone, from chunks of (features, data).

    Each column is regressed on the feature over the rows where it is observed. Views that don't vary are left out.
    """
    sums: dict[Name, list[np.ndarray]] = {}
    centre = None
    for features, data in parts:
        centre = features[0] if centre is None else centre
        f = features - centre
        for view, blocks in schema.groups.items():
            x = np.hstack([(data[b].astype(np.float64) - schema.means[b]).reshape(len(f), -1) for b in blocks])
            seen, x = (~np.isnan(x)).astype(np.float64), np.nan_to_num(x)
            new = [seen.sum(0), x.sum(0), (x**2).sum(0), f.T @ seen, f.T**2 @ seen, f.T @ x]
            sums[view] = [a + b for a, b in zip(sums[view], new, strict=True)] if view in sums else new
    shares = {}
    for view, (n, sx, sxx, sf, sff, sfx) in sums.items():
        n = n.clip(1)
        total, spread, covariance = np.sum(sxx - sx**2 / n), sff - sf**2 / n, sfx - sf * sx / n
        if total > 1e-12 * sxx.sum():
            explained = np.divide(covariance**2, spread, out=np.zeros_like(spread), where=spread > 1e-12 * sff)
            shares[view] = (explained.sum(axis=1) / total).clip(0, 1)
    return shares
