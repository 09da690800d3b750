"""Scores on encoded data: how well a model predicts each view from the others, and what its features explain."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from mvh._encoded import Data, n_rows
from mvh.data.containers import Name
from mvh.estimators import checks
from mvh.families import Bernoulli, Categorical, Family
from mvh.families.ordinal import Ordinal
from mvh.schema import limits
from mvh.schema.schema import Schema

_MIN_PROBABILITY = 1e-4
"""Probabilities are clipped to this in a log-loss, so that one confident mistake can't decide the mean."""


class Predictor(Protocol):
    """What scoring needs of a fitted model. `Estimator` documents each member."""

    schema_: Schema

    def _input_views(self) -> tuple[Name, ...]: ...

    def _for_task(self, given: Data, task: object) -> Data: ...

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> dict[str, tuple[Any, Any]]: ...


def hide(data: Data, blocks: Iterable[str]) -> Data:
    """Return the data with every value of these blocks marked as missing."""
    return data | {block: np.full_like(data[block], np.nan) for block in blocks}


def tasks(schema: Schema, data: Data, view: Name) -> Iterator[Data]:
    """Yield what the model is given when `view` is scored.

    That is the other views. If there are none but covariates, there are two tasks, which hide the two colours of a
    checkerboard over the view's columns.
    """
    if len(schema.groups) - len(schema.covariates) > 1:
        yield hide(data, schema.groups[view])
        return
    for parity in (0, 1):
        given = {}
        offset = 0
        for block, family in schema.views[view].blocks.items():
            held_out = (np.indices(family.unit_shape).sum(axis=0) + offset) % 2 == parity
            given[block] = data[block].copy()
            given[block][:, held_out] = np.nan
            offset += held_out.size
        yield data | given  # The union keeps whatever a subclass of the data carries.


def as_numbers(family: Family, x: np.ndarray) -> np.ndarray:
    """Return a block's values or means, with the score of each ordinal unit in place of its one-hot levels."""
    return np.sum(x * family.level_scores, axis=-1) if isinstance(family, Ordinal) else x


def _modelled_views(model: Predictor) -> list[Name]:
    return [view for view in model.schema_.groups if view not in model._input_views()]


def log_likelihood(model: Predictor, data: Data, of_blocks: Callable[[Data], Any]) -> np.ndarray:
    """Compute each row's log-likelihood, in which an ordinal column counts by the probability of its level.

    A model that sees such a column as a Gaussian score has only a density for it. So these columns are first left out,
    and then added one at a time by the chain rule, each with the probabilities that `predict_proba` would give it.

    Args:
        model: A fitted model.
        data: Each block's values, of shape `(rows, *family.shape)`.
        of_blocks: The model's own log-likelihood of such values.
    """
    views = [model.schema_.views[name] for name in _modelled_views(model)]
    columns = [(view.levels[i], *unit) for view in views if view.levels for i, unit in view.scored.items()]
    columns.sort(key=lambda column: column[0].count.tolist())  # The order of the table's columns must not matter.

    def without(later: list[Any]) -> Data:
        blocks = {block: data[block].copy() for block in {block for _, block, _ in later}}
        for _, block, unit in later:
            blocks[block].reshape(len(data[block]), -1)[:, unit] = np.nan
        return data | blocks

    total = np.array(of_blocks(without(columns)), np.float64)
    for i, (levels, block, unit) in enumerate(columns):
        score = data[block].reshape(len(total), -1)[:, unit]
        if not np.isnan(score).all():
            moments = model._infer(model._for_task(without(columns[i:]), (block, unit)), (block,), True)[block]
            log_p = levels.log_given_score(*(np.reshape(x, (len(total), -1))[:, unit].astype(float) for x in moments))
            level = np.abs(score[:, None] - levels.scores).argmin(axis=1)
            total += np.where(np.isnan(score), 0, log_p[np.arange(len(total)), level])
    return total


# R squared.


def r_squared(model: Predictor, data: Data) -> float:
    """Compute `Estimator.score` on encoded data.

    Args:
        model: A fitted model.
        data: Each block's values, of shape `(rows, *family.shape)`.

    Returns:
        The R squared of the target, or its mean over the views. It is NaN if nothing in the data can be scored.
    """
    slices = limits.chunks(n_rows(data), model.schema_.size)
    chunks = ({block: x[rows] for block, x in data.items()} for rows in slices)
    return mean_r_squared(squared_errors(model, chunks))


def mean_r_squared(errors: np.ndarray) -> float:
    """Average the R squared of each view, given the result of `squared_errors`. It is NaN if there are no views.

    >>> mean_r_squared(np.array([[1.0, 4.0], [3.0, 4.0]]))
    0.5
    """
    return float(np.mean(1 - errors[:, 0] / errors[:, 1])) if len(errors) else np.nan


def squared_errors(model: Predictor, chunks: Iterable[Data]) -> np.ndarray:
    """Sum the squared errors of predicting the target, or else each view, from the other views.

    Args:
        model: A fitted model.
        chunks: Consecutive chunks of encoded rows.

    Returns:
        An array of shape `(views, 2)`, with the model's error and that of the training mean. A view is left out if
        the training mean makes no error on it, as when it has no observed values.
    """
    schema = model.schema_
    views = _modelled_views(model) if schema.target is None else [schema.target]
    errors = np.zeros((len(views), 2))
    for data in chunks:
        for i, view in enumerate(views):
            for task, given in enumerate(tasks(schema, data, view)):
                errors[i] += _task_errors(model, data, model._for_task(given, (view, task)), schema.groups[view])
    return errors[errors[:, 1] > 0]


def _task_errors(model: Predictor, data: Data, given: Data, blocks: tuple[str, ...]) -> np.ndarray:
    """Return the squared errors of the model and of the training mean, over the entries that `given` hides."""
    scored = {block: np.isnan(given[block]) & ~np.isnan(data[block]) for block in blocks}
    errors = np.zeros(2)
    if any(mask.any() for mask in scored.values()):
        inferred = model._infer(given, blocks, False)
        for block, mask in scored.items():
            truth = data[block].astype(np.float64)
            predictions = np.asarray(inferred[block][0]), model.schema_.means[block]
            family = model.schema_.blocks[block]
            if family.has_fixed_total:
                errors += [_error_in_proportions(truth, prediction, mask) for prediction in predictions]
            elif isinstance(family, Ordinal):
                errors += [np.sum(as_numbers(family, truth - p)[mask[..., 0]] ** 2) for p in predictions]
            else:
                errors += [np.sum((truth - prediction)[mask] ** 2) for prediction in predictions]
    return errors


def _error_in_proportions(counts: np.ndarray, prediction: np.ndarray, mask: np.ndarray) -> float:
    """Sum the squared errors of each row's proportions, weighted by its total, which a multinomial doesn't predict."""
    counts, prediction = (np.where(mask, x, 0.0).reshape(len(mask), -1) for x in (counts, prediction))
    observed, predicted = (x / x.sum(axis=1, keepdims=True).clip(1e-30) for x in (counts, prediction))
    return float(counts.sum(axis=1) @ np.sum((observed - predicted) ** 2, axis=1))


# Comparing a model with the marginal distributions of its training data.


def check_predictions(model: Predictor, data: Data, rows: str) -> None:
    """Warn if the model predicts no better than the mean; or else, of each view that it predicts clearly worse.

    Args:
        model: A fitted model.
        data: The encoded rows to judge it on.
        rows: What the warning calls those rows, such as "held-out".
    """
    score = r_squared(model, data)
    checks.check_r_squared(score, rows)
    if score > checks.NEGLIGIBLE_R_SQUARED:
        checks.check_views(excess_losses(model, data), rows)


def excess_losses(model: Predictor, data: Data) -> dict[Name, np.ndarray]:
    """Compute each row's loss when a view is predicted from the others, less the loss of the training marginals.

    The loss of a Bernoulli or categorical block is its mean log-loss per column, in nats. That of another block is its
    squared error, as a share of the training mean's. Multinomial blocks, and those with nothing to score, are left out.

    Args:
        model: A fitted model.
        data: Each block's values, of shape `(rows, *family.shape)`.

    Returns:
        For each view, an array of shape `(blocks, rows)`. It is positive where the model does worse.
    """
    schema = model.schema_
    excess = {}
    for view in _modelled_views(model):
        blocks = tuple(block for block in schema.groups[view] if not schema.blocks[block].has_fixed_total)
        model_loss, marginal_loss, n_scored = np.zeros((3, len(blocks), n_rows(data)))
        for given in tasks(schema, data, view) if blocks else ():
            inferred = model._infer(given, schema.groups[view], False)
            for i, block in enumerate(blocks):
                family = schema.blocks[block]
                scored = np.isnan(given[block]) & ~np.isnan(data[block])
                model_loss[i] += _row_losses(family, data[block], np.asarray(inferred[block][0]), scored)
                marginal_loss[i] += _row_losses(family, data[block], np.asarray(schema.means[block]), scored)
                n_scored[i] += scored.reshape(len(scored), -1).mean(axis=1) * np.prod(family.unit_shape)
        in_nats = np.array([isinstance(schema.blocks[block], Bernoulli | Categorical) for block in blocks], bool)
        scale = np.where(in_nats, n_scored.mean(axis=1), marginal_loss.mean(axis=1))
        excess[view] = (model_loss - marginal_loss)[scale > 0] / scale[scale > 0, None]
    return excess


def _row_losses(family: Family, truth: np.ndarray, prediction: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Sum each row's log-loss (for binary and categorical units) or squared error over the scored entries."""
    if isinstance(family, Bernoulli | Categorical):
        losses = -truth * np.log(np.maximum(prediction, _MIN_PROBABILITY))
        if isinstance(family, Bernoulli):
            losses = losses - (1 - truth) * np.log(np.maximum(1 - prediction, _MIN_PROBABILITY))
    else:
        losses = (truth.astype(float) - prediction) ** 2
    return np.where(scored, losses, 0).reshape(len(scored), -1).sum(axis=1)


# Explained variance.


def explained_variance(schema: Schema, chunks: Iterable[tuple[np.ndarray, Data]]) -> dict[Name, np.ndarray]:
    """Compute the share of each view's variance that each feature explains alone.

    Each column is regressed on the feature over the rows where the column is observed.

    Args:
        schema: The model's schema.
        chunks: For each chunk of rows, its features, of shape `(rows, n_features)`, and its encoded data.

    Returns:
        For each view that varies, an array of shape `(n_features,)`.
    """
    sums: dict[Name, list[np.ndarray]] = {}
    origin = None
    for features, data in chunks:
        # Features and columns are roughly centred, so that the sums of squares don't lose precision.
        origin = features[0] if origin is None else origin
        f = features - origin
        for view, blocks in schema.groups.items():
            centred = (as_numbers(schema.blocks[b], data[b].astype(np.float64) - schema.means[b]) for b in blocks)
            x = np.hstack([values.reshape(len(f), -1) for values in centred])
            observed = (~np.isnan(x)).astype(np.float64)
            x = np.nan_to_num(x)
            # The first three have shape (columns,), and the others (n_features, columns).
            new = [observed.sum(0), x.sum(0), (x**2).sum(0), f.T @ observed, f.T**2 @ observed, f.T @ x]
            sums[view] = [a + b for a, b in zip(sums[view], new, strict=True)] if view in sums else new
    shares = {}
    for view, (n, sum_x, sum_xx, sum_f, sum_ff, sum_fx) in sums.items():
        n = n.clip(1)
        total = np.sum(sum_xx - sum_x**2 / n)
        centred_ff = sum_ff - sum_f**2 / n
        centred_fx = sum_fx - sum_f * sum_x / n
        if total > 1e-12 * sum_xx.sum():
            varies = centred_ff > 1e-12 * sum_ff
            explained = np.divide(centred_fx**2, centred_ff, out=np.zeros_like(centred_ff), where=varies)
            shares[view] = (explained.sum(axis=1) / total).clip(0, 1)
    return shares
