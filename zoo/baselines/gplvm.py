"""What the Gaussian-process latent variable models share: the fit, and inference for new rows."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.cluster import kmeans_plusplus

from mvh._encoded import Encoded
from mvh.errors import DivergenceError
from mvh.estimators.checks import bar
from mvh.schema.limits import check_dense_size
from mvh.zoo.baselines import gaussian_process as gp
from mvh.zoo.baselines.columns import Data, Moments, column_moments, whole_number
from mvh.zoo.baselines.factor_em import fit_factors
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.latent import LatentBaseline
from mvh.zoo.baselines.per_task import nearest
from mvh.zoo.baselines.sameness import distinct_rows

AUTO_EXACT_ROWS = 500
MAX_EXACT_ROWS = 5000
MAX_ROWS = 20_000
_AUTO_INDUCING = 200
_MANY_ROWS = 2000
_RATE = 0.05
_STARTS = 4
_NEW_ROW_RATE = 0.3
_NEW_ROW_STEPS = 30
_BATCH = 64


class GPLVM(LatentBaseline):
    """Latent points for the training rows, and a Gaussian process from them to each view."""

    n_inducing: int | str | None
    steps: int
    _streams = True

    @functools.cached_property
    def _points(self) -> np.ndarray:
        """The latent point of each of `_rows`. A fit sets it; older pickles have only `embedding_`, in that order."""
        return self.embedding_

    @abc.abstractmethod
    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        """The sizes of the latent spaces."""

    @abc.abstractmethod
    def _start(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Starting latents, from the completed rows and their linear-Gaussian factors."""

    @abc.abstractmethod
    def _penalty(self, latent: Array, done: Array) -> Array:
        """Minus the log prior of the latents, when the share `done` of the steps has been taken."""

    def _inducing_points(self, n: int) -> int | None:
        if self.n_inducing is None and n > MAX_EXACT_ROWS:
            raise ValueError(
                f"An exact {type(self).__name__} needs N x N memory and is limited to {MAX_EXACT_ROWS:,} rows; got "
                f"{n:,}. Set n_inducing={_AUTO_INDUCING} to use inducing points, or fit on a subsample."
            )
        if self.n_inducing != "auto":
            return None if self.n_inducing is None else whole_number("n_inducing", self.n_inducing, 1)
        if n <= AUTO_EXACT_ROWS:
            return None
        count = _AUTO_INDUCING if n <= _MANY_ROWS else _AUTO_INDUCING // 2
        self.notes_.append(
            f"With more than {AUTO_EXACT_ROWS} rows the fit uses {count} inducing points. Set n_inducing to "
            "change that; None is exact, in N x N memory."
        )
        return count

    def _fit(self, data: Data) -> None:
        steps, n = whole_number("steps", self.steps, 1), len(next(iter(data.values())))
        chosen = np.arange(min(n, MAX_ROWS))
        check_dense_size(self, len(chosen), self.schema_.size)
        if n > MAX_ROWS:
            self.notes_.append(f"The fit uses a random {MAX_ROWS:,} of the {n:,} rows.")
            chosen = np.sort(np.random.default_rng(self.seed_).choice(n, MAX_ROWS, replace=False))
        x = self._columns.join({name: block[chosen] for name, block in data.items()})
        # Copies of a row would share a point, and look like measurements without noise.
        distinct, numbers = distinct_rows(x, Encoded(data).grouping.take(chosen))
        x, n_inducing = x[distinct], self._inducing_points(n - len(x) + len(distinct))
        self._mean, variance = column_moments(x)
        self._deviation = np.empty_like(variance)
        for columns in self._views.values():
            self._deviation[columns] = np.sqrt(variance[columns].mean()) or 1.0
        x = (x - self._mean) / self._deviation
        self._rows, self._layout = x.astype(np.float32), self._choose_layout(x)

        linear = fit_factors(x, self._layout, 0.01, 30)
        filled = linear.expected(x)
        latent = self._start(filled, linear.factors(x)).astype(np.float32)
        places, targets, kernels = [], [], []
        for view, columns in self._views.items():
            rows = np.flatnonzero(~np.isnan(x[:, columns]).all(axis=1))
            places.append(np.ix_(rows, self._layout.factors(view)))
            targets.append(filled[np.ix_(rows, columns)].astype(np.float32))
            kernels.append(self._first_kernel(latent[places[-1]], linear.noise[columns].mean(), n_inducing))
        with jax.default_matmul_precision("highest"):
            self._points, kernels = self._optimise((latent, kernels), places, targets, steps)
        self._decoders = [gp.decoder(k, self._points[p], y) for k, p, y in zip(kernels, places, targets, strict=True)]
        self.embedding_: np.ndarray = self._points[numbers[np.argsort(Encoded(data).positions[chosen])]]

    def _first_kernel(self, latent: np.ndarray, noise: float, n_inducing: int | None) -> gp.Kernel:
        inducing = None
        if n_inducing is not None and n_inducing < len(latent):
            inducing = kmeans_plusplus(latent, n_inducing, random_state=self.seed_)[0]
        logs = np.log([np.sqrt(latent.var(axis=0).sum()) + 0.1, 1.0, noise + 0.01]).astype(np.float32)
        return gp.Kernel(logs[0], logs[1], logs[2], inducing)

    def _optimise(self, params: Any, places: list, targets: list[np.ndarray], steps: int) -> Any:
        optimizer = optax.adam(optax.cosine_decay_schedule(_RATE, steps, 0.05), b2=0.99)

        def objective(params: Any, targets: list[Array], done: Array) -> Array:
            latent, kernels = params
            fits = [gp.loss(kernel, latent[p], y) for kernel, p, y in zip(kernels, places, targets, strict=True)]
            return sum(fits) + self._penalty(latent, done)

        @jax.jit
        def step(params: Any, state: Any, targets: list[Array], done: Array) -> tuple[Any, Any, Array]:
            value, gradient = jax.value_and_grad(objective)(params, targets, done)
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(params, updates), state, value

        state, targets = jax.jit(optimizer.init)(params), jax.device_put(targets)
        with bar(steps, type(self).__name__, self.progress) as progress:
            for i in range(steps):
                params, state, value = step(params, state, targets, i / steps)
                if not np.isfinite(value):
                    raise DivergenceError(
                        f"{type(self).__name__}'s kernel matrix became singular at step {i}. Use fewer inducing "
                        "points, or remove repeated rows."
                    )
                progress.update(1)
        return jax.tree.map(np.array, params)

    def _place(self, data: Data) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's best latent point, and the mean and variance of every column over its starts."""
        x = (self._columns.join(data) - self._mean) / self._deviation
        shown = ~np.isnan(x).all(axis=0)
        latent, mean, variance = np.zeros((len(x), self._layout.n_factors)), np.zeros_like(x), np.zeros_like(x)
        views = list(self._views.values())
        factors = tuple(tuple(self._layout.factors(view).tolist()) for view in self._views)
        if shown.any():
            starts = self._points[nearest(x[:, shown], self._rows[:, shown].astype(np.float64), _STARTS)[0]]
            decoders, scale = jax.device_put(self._decoders), self._points.std(axis=0) + 1e-6
            used = tuple(bool(shown[columns].any()) for columns in views)
            with bar(len(x), "New rows", self.progress) as progress, jax.default_matmul_precision("highest"):
                for first in range(0, len(x), _BATCH):
                    rows = np.minimum(np.arange(first, first + _BATCH), len(x) - 1)  # one shape, one compilation
                    ys = [x[np.ix_(rows, columns)].astype(np.float32) for columns in views]
                    latent[rows], moments = _climb(decoders, starts[rows], scale, ys, factors, used)
                    for columns, (centre, spread) in zip(views, moments, strict=True):
                        mean[np.ix_(rows, columns)], variance[np.ix_(rows, columns)] = centre, spread
                    progress.update(min(_BATCH, len(x) - first))
        empty = np.isnan(x).all(axis=1)
        latent[empty], mean[empty], variance[empty] = self._points.mean(axis=0), 0, column_moments(self._rows)[1]
        return latent, self._mean + mean * self._deviation, variance * self._deviation**2

    def _infer(self, data: Data, blocks: tuple[str, ...], variance: bool) -> Moments:
        _, mean, spread = self._place(data)
        return self._columns.moments(blocks, mean, spread if variance else None)

    def _transform(self, data: Data) -> np.ndarray:
        return self._place(data)[0]

    def _state(self) -> tuple[dict[str, Any], Data]:
        arrays = {"rows": self._rows, "mean": self._mean, "deviation": self._deviation, "embedding": self._points}
        arrays["given_embedding"] = self.embedding_
        for i, decoder in enumerate(self._decoders):
            arrays |= {f"{i}/{field}": value for field, value in decoder._asdict().items()}
        return self._sizes(), arrays

    def _restore(self, meta: dict[str, Any], arrays: Data) -> None:
        self._restore_sizes(meta)
        self._rows, self._mean, self._deviation = arrays["rows"], arrays["mean"], arrays["deviation"]
        self._points, self.embedding_ = arrays["embedding"], arrays.get("given_embedding", arrays["embedding"])
        self._decoders = [
            gp.Decoder(*(arrays[f"{i}/{f}"] for f in gp.Decoder._fields)) for i in range(len(self._views))
        ]


@functools.partial(jax.jit, static_argnames=("factors", "used"))
def _climb(
    decoders: list[gp.Decoder],
    starts: Array,
    scale: Array,
    ys: list[Array],
    factors: tuple[tuple[int, ...], ...],
    used: tuple[bool, ...],
) -> tuple[Array, list[tuple[Array, Array]]]:
    """From each start, (rows, starts, k), raise the predictive density of the row's observed entries.

    The prior is centred on the start and as wide as the starts are apart, which keeps the point among the training
    points. A latent that reaches no observed entry stays at its start, so the neighbours supply an absent view's
    private part.
    """
    width = starts.std(axis=1, keepdims=True) + 0.05 * scale
    reached = jnp.zeros(starts.shape, bool)
    for y, index in zip(ys, factors, strict=True):
        reached |= ~jnp.isnan(y).all(axis=1)[:, None, None] & np.isin(np.arange(len(scale)), index)

    def surprise(latent: Array) -> Array:
        total = 0.5 * (((latent - starts) / width) ** 2).sum(axis=-1)
        for decoder, y, index, wanted in zip(decoders, ys, factors, used, strict=True):
            if wanted:
                mean, variance = decoder(latent[..., index])
                terms = (jnp.nan_to_num(y)[:, None] - mean) ** 2 / variance + jnp.log(variance)
                total += 0.5 * (~jnp.isnan(y)[:, None] * terms).sum(axis=-1)
        return total

    optimizer = optax.adam(optax.cosine_decay_schedule(_NEW_ROW_RATE, _NEW_ROW_STEPS), b1=0.6, b2=0.99)

    def step(carry: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], None]:
        latent, state = carry
        updates, state = optimizer.update(jax.grad(lambda z: surprise(z).sum())(latent), state)
        return (latent + width * updates, state), None

    (latent, _), _ = jax.lax.scan(step, (starts, optimizer.init(starts)), length=_NEW_ROW_STEPS)
    best = latent[jnp.arange(len(latent)), surprise(latent).argmin(axis=1)]
    laws = [decoder(latent[..., index]) for decoder, index in zip(decoders, factors, strict=True)]
    point = jnp.where(reached[:, 0], best, latent.mean(axis=1))
    return point, [(mean.mean(axis=1), variance.mean(axis=1) + mean.var(axis=1)) for mean, variance in laws]
