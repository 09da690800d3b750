"""A frame and the frames before it, as the values that a `Factors` term models.

A Gaussian column's window `(x_t, x_t-1, ..., x_t-L)` is whitened, newest frame first: coordinate l is what frame t - l
adds to the later ones. Independent noise on those coordinates is an autoregression in each column, so hidden units are
left to explain only what columns have in common. And leaving out the last coordinates sums out the oldest frames
exactly. A view of another family keeps its current frame, and its past is a Gaussian table apart.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, State, inputs_of
from mvh.families import Family, Gaussian
from mvh.zoo.factor_mixture.energy import Coordinates, is_counts


def past_of(name: str) -> str:
    """The input that holds a view's earlier frames, latest first. No view can have such a name."""
    return f"{name}.past"


def doubt_of(name: str) -> str:
    """The input that holds the variance of each entry of `past_of(name)`, as a share of its column's."""
    return f"{name}.doubt"


class Window(nnx.Module):
    """One view's window. Its arrays are fixed by the data, and have a last axis for the view's flat columns."""

    def __init__(self, name: str, family: Family, lags: int) -> None:
        self.name, self.family, self.lags = name, family, lags
        self.centre, self.scale = nnx.Variable(jnp.zeros(family.size)), nnx.Variable(jnp.ones(family.size))
        self.filters = nnx.Variable(jnp.asarray(np.eye(lags + 1)[..., None] * np.ones(family.size), float))
        """(coordinates, frames, columns), lower triangular."""
        self.persistence = nnx.Variable(jnp.zeros(family.size))
        """The correlation of one frame with the next."""
        self.reach = nnx.Variable(jnp.ones(family.size))
        """How many deviations out the training data went."""

    @property
    def joint(self) -> bool:
        """Whether the current frame is the first of the coordinates."""
        return self.family == Gaussian(self.family.shape)

    @property
    def block(self) -> str:
        """The name that the coordinates go by."""
        return self.name if self.joint else past_of(self.name)

    def levels(self, frames: Any, xp: Any = jnp) -> Any:
        """Flat frames on the scale where they are treated as Gaussian."""
        return xp.log1p(xp.maximum(frames, 0)) if is_counts(self.family) else frames

    def coordinates(self, now: Array, past: Array) -> Array:
        """One example's, with a row for each."""
        frames = jnp.concatenate([now[None], past]) if self.joint else past
        standard = (self.levels(frames.reshape(len(frames), -1)) - self.centre[...]) * (1 / self.scale[...])
        return jnp.sum(self.filters[-len(frames) :, -len(frames) :] * standard, axis=1)

    def spread(self, doubt: Array) -> Array:
        """The variance that independent errors in the earlier frames give each coordinate that reads them."""
        return jnp.sum(self.filters[1:, 1:] ** 2 * doubt.reshape(self.lags, -1), axis=1)


class Windows(nnx.Module):
    """Every view's window."""

    def __init__(self, views: Mapping[str, Family], lags: int) -> None:
        self.names, self.lags = tuple(views), lags
        self.views = nnx.Dict({name: Window(name, family, lags) for name, family in views.items()})

    @property
    def each(self) -> list[Window]:
        """In the views' order."""
        return [self.views[name] for name in self.names]

    @property
    def past(self) -> dict[str, Family]:
        """The inputs."""
        return {past_of(w.name): Gaussian((self.lags, *w.family.shape)) for w in self.each}

    @property
    def tables(self) -> dict[str, Family]:
        """The views that `Factors` sees."""
        found: dict[str, Family] = {}
        for w in self.each:
            found |= {w.name: w.family} | {w.block: Coordinates((self.lags + w.joint, w.family.size))}
        return found

    def __call__(self, s: State) -> State:
        """The state with the values of `tables` in it."""
        return s | {w.block: w.coordinates(s[w.name], s[past_of(w.name)]) for w in self.each}


class NoisyHistoryEnergy(Energy):
    """A model of `windows` and `factors` whose earlier frames have errors. With no doubt, it is the model itself.

    Each coordinate's own variance grows by what the errors add to it. So a huge doubt sums a frame out.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.visible, self.hidden = model, model.visible, model.hidden
        past = inputs_of(model)
        self.inputs = past | {doubt_of(name): past[past_of(name)] for name in model.visible}

    def energy(self, s: State) -> Array:
        factors, windows = self.model.factors, self.model.windows
        state, total = windows(s), jnp.zeros(())
        origin = {w.block: jnp.zeros_like(state[w.block]) for w in windows.each}
        slopes = jax.grad(lambda point: factors(state | point))(origin)
        for w in windows.each:
            # The square is completed by hand: the difference of two steep parabolas would keep no digits.
            view, z, now = factors.loadings[w.block], state[w.block], int(w.joint)
            variance = (view.noise() * view.scale[...] ** 2).reshape(z.shape)[now:]
            expected = -slopes[w.block][now:] * variance
            total += 0.5 * jnp.sum((z[now:] - expected) ** 2 * (1 / (variance + w.spread(s[doubt_of(w.name)]))))
            state[w.block] = jnp.concatenate([z[:1], expected]) if now else expected
        return total + factors(state)
