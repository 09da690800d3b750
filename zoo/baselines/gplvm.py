"""The base class of the Gaussian-process latent variable models: their fit, and inference for new rows."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.cluster import kmeans_plusplus

from mvh import DivergenceError
from mvh.extend import Encoded, check_dense_size, progress_bar
from mvh.zoo._linalg import column_moments, nearest
from mvh.zoo.baselines import gaussian_process as gp
from mvh.zoo.baselines.columns import Moments
from mvh.zoo.baselines.factor_em import fit_by_em
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.latent import LatentBaseline, distinct_rows, whole_number

AUTO_EXACT_ROWS = 500
MAX_EXACT_ROWS = 5000
MAX_ROWS = 20_000
_AUTO_INDUCING = 200
_MANY_ROWS = 2000
"""Beyond this many rows, "auto" takes half as many inducing points."""
_LEARNING_RATE = 0.05

_NEW_ROW_RESTARTS = 4
_NEW_ROW_LEARNING_RATE = 0.3
_NEW_ROW_STEPS = 30
_NEW_ROW_BATCH = 64

_Params = tuple[Any, list[gp.Kernel]]
"""The latent points of the training rows, (rows, latents), as a NumPy or JAX array, and each view's kernel."""


class GPLVM(LatentBaseline):
    """A latent point for each training row, and a Gaussian process from those points to each view.

    The points and the kernels are optimised together. A subclass gives the sizes of the latent spaces, the initial
    points, and their prior.
    """

    n_inducing: int | str | None
    steps: int
    _streams = True
    _max_refits = 1

    _mean: np.ndarray
    """(columns,): the training means."""
    _deviation: np.ndarray
    """(columns,): the root of the mean variance of each column's view."""
    _rows: np.ndarray
    """(distinct training rows, columns), centred and scaled by those two."""

    @functools.cached_property
    def _points(self) -> np.ndarray:
        """The latent point of each of `_rows`. A fit sets it; older pickles have only `embedding_`, in that order."""
        return self.embedding_

    @abc.abstractmethod
    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        """Choose the sizes of the latent spaces, given the scaled training rows."""

    @abc.abstractmethod
    def _initial_latents(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return the initial points, (rows, latents), from the imputed rows and their linear-Gaussian factors."""

    @abc.abstractmethod
    def _penalty(self, latent: Array, fraction_done: Array) -> Array:
        """Return the negative log prior of the points, when this fraction of the steps has been taken."""

    def _fit_uncalibrated(self, data: Encoded) -> None:
        steps = whole_number("steps", self.steps, 1)
        chosen = np.arange(min(data.n_rows, MAX_ROWS))
        check_dense_size(self, len(chosen), self.schema_.size)
        if data.n_rows > MAX_ROWS:
            self.notes_.append(f"The fit uses a random {MAX_ROWS:,} of the {data.n_rows:,} rows.")
            chosen = np.sort(np.random.default_rng(self.seed_).choice(data.n_rows, MAX_ROWS, replace=False))
        x = self._columns.join({name: block[chosen] for name, block in data.items()})
        # Copies of a row would share a latent point, and look like measurements without noise.
        distinct, point_of_row = distinct_rows(x, data.grouping.take(chosen))
        n_copies = len(x) - len(distinct)
        n_inducing = self._count_inducing_points(data.n_rows - n_copies)
        x = x[distinct]

        self._mean, variance = column_moments(x)
        self._deviation = np.empty_like(variance)
        for columns in self._views.values():
            self._deviation[columns] = np.sqrt(variance[columns].mean()) or 1.0
        x = (x - self._mean) / self._deviation
        self._rows = x.astype(np.float32)
        self._layout = self._choose_layout(x)

        # Each view's process covers the rows that have the view. A linear model imputes their missing entries.
        linear = fit_by_em(x, self._layout, 0.01, 30)
        filled = linear.expected(x)
        latent = self._initial_latents(filled, linear.factors(x)).astype(np.float32)
        indices = []
        targets = []
        kernels = []
        for view, columns in self._views.items():
            rows = np.flatnonzero(~np.isnan(x[:, columns]).all(axis=1))
            index = np.ix_(rows, self._layout.factors(view))
            indices.append(index)
            targets.append(filled[np.ix_(rows, columns)].astype(np.float32))
            kernels.append(self._initial_kernel(latent[index], linear.noise[columns].mean(), n_inducing))
        with jax.default_matmul_precision("highest"):
            self._points, kernels = self._optimise((latent, kernels), indices, targets, steps)
        self._decoders = [
            gp.decoder(kernel, self._points[index], y)
            for kernel, index, y in zip(kernels, indices, targets, strict=True)
        ]
        self.embedding_: np.ndarray = self._points[point_of_row[np.argsort(data.positions[chosen])]]

    def _count_inducing_points(self, n_rows: int) -> int | None:
        """Check `n_inducing`, and return the number of inducing points, or None for an exact fit."""
        if self.n_inducing is None and n_rows > MAX_EXACT_ROWS:
            raise ValueError(
                f"An exact {type(self).__name__} needs N x N memory and is limited to {MAX_EXACT_ROWS:,} rows; got "
                f"{n_rows:,}. Set n_inducing={_AUTO_INDUCING} to use inducing points, or fit on a subsample."
            )
        if self.n_inducing != "auto":
            return None if self.n_inducing is None else whole_number("n_inducing", self.n_inducing, 1)
        if n_rows <= AUTO_EXACT_ROWS:
            return None
        count = _AUTO_INDUCING if n_rows <= _MANY_ROWS else _AUTO_INDUCING // 2
        self.notes_.append(
            f"With more than {AUTO_EXACT_ROWS} rows the fit uses {count} inducing points. Set n_inducing to "
            "change that; None is exact, in N x N memory."
        )
        return count

    def _initial_kernel(self, latent: np.ndarray, noise: float, n_inducing: int | None) -> gp.Kernel:
        """Make a kernel whose length scale is the size of the cloud of points, with inducing points by k-means++."""
        inducing = None
        if n_inducing is not None and n_inducing < len(latent):
            inducing = kmeans_plusplus(latent, n_inducing, random_state=self.seed_)[0]
        length = np.sqrt(latent.var(axis=0).sum()) + 0.1
        log_length, log_signal, log_noise = np.log([length, 1.0, noise + 0.01]).astype(np.float32)
        return gp.Kernel(log_length, log_signal, log_noise, inducing)

    def _optimise(
        self, params: _Params, indices: list[tuple[np.ndarray, ...]], targets: list[np.ndarray], steps: int
    ) -> _Params:
        """Run full-batch Adam. For each view, `indices` selects its rows and latents, and `targets` has its values."""
        optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps, 0.05), b2=0.99)

        def objective(params: _Params, targets: list[Array], fraction_done: Array) -> Array:
            latent, kernels = params
            losses = [gp.loss(kernel, latent[i], y) for kernel, i, y in zip(kernels, indices, targets, strict=True)]
            return sum(losses) + self._penalty(latent, fraction_done)

        @jax.jit
        def step(
            params: _Params, state: optax.OptState, targets: list[Array], fraction_done: Array
        ) -> tuple[_Params, optax.OptState, Array]:
            value, gradient = jax.value_and_grad(objective)(params, targets, fraction_done)
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(params, updates), state, value

        state = jax.jit(optimizer.init)(params)
        targets = jax.device_put(targets)
        with progress_bar(steps, type(self).__name__, self.progress) as progress:
            for i in range(steps):
                params, state, value = step(params, state, targets, i / steps)
                if not np.isfinite(value):
                    raise DivergenceError(
                        f"{type(self).__name__}'s kernel matrix became singular at step {i}. Use fewer inducing "
                        "points, or remove repeated rows."
                    )
                progress.update(1)
        return jax.tree.map(np.array, params)

    def _infer_uncalibrated(self, data: dict[str, Any], blocks: tuple[str, ...], variance: bool) -> Moments:
        _, means, variances = self._embed(data)
        return self._columns.moments(blocks, means, variances if variance else None)

    def _transform(self, data: dict[str, Any]) -> np.ndarray:
        return self._embed(data)[0]

    def _embed(self, data: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Infer the latent points of new rows, by optimising from the points of each row's nearest training rows.

        Returns:
            The best point of each row, (rows, latents), and the predictive mean and variance of every column over all
            the restarts, each (rows, columns). A row with nothing observed gets the training rows' moments.
        """
        x = (self._columns.join(data) - self._mean) / self._deviation
        latent = np.zeros((len(x), self._layout.n_factors))
        mean = np.zeros_like(x)
        variance = np.zeros_like(x)
        observed = ~np.isnan(x).all(axis=0)
        if observed.any():
            neighbours = nearest(x[:, observed], self._rows[:, observed].astype(np.float64), _NEW_ROW_RESTARTS)[0]
            initial = self._points[neighbours]
            scale = self._points.std(axis=0) + 1e-6
            decoders = jax.device_put(self._decoders)
            views = list(self._views.values())
            factors = tuple(tuple(self._layout.factors(view).tolist()) for view in self._views)
            is_given = tuple(bool(observed[columns].any()) for columns in views)
            with progress_bar(len(x), "New rows", self.progress) as progress, jax.default_matmul_precision("highest"):
                for first in range(0, len(x), _NEW_ROW_BATCH):
                    # The last batch is padded with its final row, so that there is one shape and one compilation.
                    rows = np.minimum(np.arange(first, first + _NEW_ROW_BATCH), len(x) - 1)
                    ys = [x[np.ix_(rows, columns)].astype(np.float32) for columns in views]
                    latent[rows], moments = _optimise_new_points(decoders, initial[rows], scale, ys, factors, is_given)
                    for columns, (view_mean, view_variance) in zip(views, moments, strict=True):
                        mean[np.ix_(rows, columns)] = view_mean
                        variance[np.ix_(rows, columns)] = view_variance
                    progress.update(min(_NEW_ROW_BATCH, len(x) - first))
        empty = np.isnan(x).all(axis=1)
        latent[empty] = self._points.mean(axis=0)
        mean[empty] = 0
        variance[empty] = column_moments(self._rows)[1]
        return latent, self._mean + mean * self._deviation, variance * self._deviation**2

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        meta, arrays = super()._state()
        arrays |= {
            "rows": self._rows,
            "mean": self._mean,
            "deviation": self._deviation,
            "embedding": self._points,
            "given_embedding": self.embedding_,
        }
        for i, decoder in enumerate(self._decoders):
            arrays |= {f"{i}/{field}": value for field, value in decoder._asdict().items()}
        return meta, arrays

    def _restore(self, meta: dict[str, Any], arrays: dict[str, Any]) -> None:
        super()._restore(meta, arrays)
        self._rows = arrays["rows"]
        self._mean = arrays["mean"]
        self._deviation = arrays["deviation"]
        self._points = arrays["embedding"]
        self.embedding_ = arrays.get("given_embedding", arrays["embedding"])
        self._decoders = [
            gp.Decoder(*(arrays[f"{i}/{field}"] for field in gp.Decoder._fields)) for i in range(len(self._views))
        ]


@functools.partial(jax.jit, static_argnames=("factors", "is_given"))
def _optimise_new_points(
    decoders: list[gp.Decoder],
    initial: Array,
    scale: Array,
    ys: list[Array],
    factors: tuple[tuple[int, ...], ...],
    is_given: tuple[bool, ...],
) -> tuple[Array, list[tuple[Array, Array]]]:
    """Maximise the posterior density of the latent points of new rows, from several initial points each.

    The prior is centred on the initial point, and is as wide as a row's initial points are apart. That keeps the
    result among the training points. A latent on which no observed entry depends stays where it began, so the
    neighbours supply the private latents of a missing view.

    Args:
        decoders: each view's predictive distribution.
        initial: (rows, restarts, latents).
        scale: (latents,), the standard deviation of the training points.
        ys: for each view, (rows, columns), with NaN for missing values.
        factors: for each view, the indices of the latents that it depends on.
        is_given: for each view, whether any row has it. The others are left out of the objective.

    Returns:
        The best point of each row, (rows, latents), in which latents that no observed entry depends on are averaged
        over the restarts. And for each view, the mean and variance, (rows, columns), of the restarts' mixture.
    """
    prior_scale = initial.std(axis=1, keepdims=True) + 0.05 * scale
    informed = jnp.zeros(initial.shape, bool)
    for y, index in zip(ys, factors, strict=True):
        informed |= ~jnp.isnan(y).all(axis=1)[:, None, None] & np.isin(np.arange(len(scale)), index)

    def negative_log_posterior(latent: Array) -> Array:
        total = 0.5 * (((latent - initial) / prior_scale) ** 2).sum(axis=-1)
        for decoder, y, index, given in zip(decoders, ys, factors, is_given, strict=True):
            if given:
                mean, variance = decoder(latent[..., index])
                terms = (jnp.nan_to_num(y)[:, None] - mean) ** 2 / variance + jnp.log(variance)
                total += 0.5 * (~jnp.isnan(y)[:, None] * terms).sum(axis=-1)
        return total

    optimizer = optax.adam(optax.cosine_decay_schedule(_NEW_ROW_LEARNING_RATE, _NEW_ROW_STEPS), b1=0.6, b2=0.99)

    def step(carry: tuple[Array, optax.OptState], _: None) -> tuple[tuple[Array, optax.OptState], None]:
        latent, state = carry
        updates, state = optimizer.update(jax.grad(lambda z: negative_log_posterior(z).sum())(latent), state)
        return (latent + prior_scale * updates, state), None

    (latent, _), _ = jax.lax.scan(step, (initial, optimizer.init(initial)), length=_NEW_ROW_STEPS)
    best = latent[jnp.arange(len(latent)), negative_log_posterior(latent).argmin(axis=1)]
    predictions = [decoder(latent[..., index]) for decoder, index in zip(decoders, factors, strict=True)]
    point = jnp.where(informed[:, 0], best, latent.mean(axis=1))
    return point, [(mean.mean(axis=1), variance.mean(axis=1) + mean.var(axis=1)) for mean, variance in predictions]
