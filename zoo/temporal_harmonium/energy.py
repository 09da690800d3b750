"""The terms of the temporal harmonium: a frame and the frames before it, as the values that a `FactorMixture` models.

A Gaussian column's window `(x_t, x_t-1, ..., x_t-L)` is whitened, newest frame first: coordinate l is what frame t - l
adds to the later ones. Independent noise on those coordinates is an autoregression in each column, so the hidden units
are left to explain only what the columns have in common. Also, leaving out the last coordinates integrates out the
oldest frames exactly. A view of another family keeps its current frame, and its past is a separate Gaussian block.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh import Energy, Family, Gaussian
from mvh.extend import State
from mvh.zoo.factor_mixture.energy import Coordinates, is_counts


def past_of(name: str) -> str:
    """The name of the input that holds a view's earlier frames, latest first. No view can have such a name."""
    return f"{name}.past"


def noise_of(name: str) -> str:
    """The name of the input that holds the observation variances of `past_of(name)`, relative to each column's own."""
    return f"{name}.noise"


class Window(nnx.Module):
    """The linear map from one view's last `lags + 1` frames to their coordinates.

    Its arrays are set from the data and are not trained. Their last axis is for the view's flat columns.
    """

    def __init__(self, name: str, family: Family, lags: int) -> None:
        self.name = name
        self.family = family
        self.lags = lags
        self.centre = nnx.Variable(jnp.zeros(family.size))
        self.scale = nnx.Variable(jnp.ones(family.size))
        self.filters = nnx.Variable(jnp.asarray(np.eye(lags + 1)[..., None] * np.ones(family.size), float))
        """(coordinates, frames, columns), lower triangular."""
        self.persistence = nnx.Variable(jnp.zeros(family.size))
        """The autocorrelation at lag one."""
        self.reach = nnx.Variable(jnp.ones(family.size))
        """The largest distance of a training value from the centre, in standard deviations."""

    @property
    def joint(self) -> bool:
        """Whether the current frame is the first of the coordinates, as it is for a Gaussian view."""
        return self.family == Gaussian(self.family.shape)

    @property
    def block(self) -> str:
        """The name of the block that holds the coordinates."""
        return self.name if self.joint else past_of(self.name)

    def gaussian_scale(self, frames: Any, xp: ModuleType = jnp) -> Any:
        """Frames on the scale where they are treated as Gaussian: counts by their log. `xp` is NumPy or JAX's."""
        return xp.log1p(xp.maximum(frames, 0)) if is_counts(self.family) else frames

    def coordinates(self, now: Array, past: Array) -> Array:
        """One example's coordinates, (lags + joint, columns), from its frame, (*shape), and past, (lags, *shape)."""
        frames = jnp.concatenate([now[None], past]) if self.joint else past
        flat = self.gaussian_scale(frames.reshape(len(frames), -1))
        standard = (flat - self.centre[...]) * (1 / self.scale[...])
        return jnp.sum(self.filters[-len(frames) :, -len(frames) :] * standard, axis=1)

    def propagate(self, variances: Array) -> Array:
        """The variance, (lags, columns), that independent errors in the earlier frames give the coordinates."""
        return jnp.sum(self.filters[1:, 1:] ** 2 * variances.reshape(self.lags, -1), axis=1)


class Windows(nnx.Module):
    """The `Window` of every view."""

    def __init__(self, views: Mapping[str, Family], lags: int) -> None:
        self.names = tuple(views)
        self.lags = lags
        self.views = nnx.Dict({name: Window(name, family, lags) for name, family in views.items()})

    @property
    def each(self) -> list[Window]:
        """The windows in the order of the views."""
        return [self.views[name] for name in self.names]

    @property
    def past(self) -> dict[str, Family]:
        """The input blocks that hold the earlier frames."""
        return {past_of(w.name): Gaussian((self.lags, *w.family.shape)) for w in self.each}

    @property
    def tables(self) -> dict[str, Family]:
        """The views of the `FactorMixture`: the coordinates, and the current frames that are not among them."""
        found: dict[str, Family] = {}
        for window in self.each:
            found[window.name] = window.family
            found[window.block] = Coordinates((self.lags + window.joint, window.family.size))
        return found

    def __call__(self, s: State) -> State:
        """The state with the values of `tables` in it."""
        return s | {w.block: w.coordinates(s[w.name], s[past_of(w.name)]) for w in self.each}


class NoisyHistoryEnergy(Energy):
    """A `TemporalEnergy` whose earlier frames are observed with noise, of the variances in the inputs `noise_of(view)`.

    Each coordinate's own variance grows by what that noise adds to it. So with no noise this is the model itself, and
    a huge variance integrates a frame out.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.visible = model.visible
        self.hidden = model.hidden
        past = model.windows.past
        self.inputs = past | {noise_of(name): past[past_of(name)] for name in model.visible}

    def energy(self, s: State) -> Array:
        factors = self.model.factors
        windows = self.model.windows
        state = windows(s)
        origin = {window.block: jnp.zeros_like(state[window.block]) for window in windows.each}
        slopes = jax.grad(lambda point: factors(state | point))(origin)
        total = jnp.zeros(())
        for window in windows.each:
            # Take the past coordinates' own terms out of the factors, by putting them at their conditional means, and
            # add those terms back with the larger variance. The square is completed by hand, since the difference of
            # two steep parabolas would keep no digits.
            loadings = factors.loadings[window.block]
            z = state[window.block]
            past = slice(int(window.joint), None)
            variance = (loadings.noise() * loadings.scale[...] ** 2).reshape(z.shape)[past]
            expected = -slopes[window.block][past] * variance
            noisy_variance = variance + window.propagate(s[noise_of(window.name)])
            total += 0.5 * jnp.sum((z[past] - expected) ** 2 * (1 / noisy_variance))
            state[window.block] = jnp.concatenate([z[:1], expected]) if window.joint else expected
        return total + factors(state)
