"""A family on the bench: what it computes at some natural parameters, beside its true law there."""

import contextlib
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvh.families import Family, Natural
from mvh.testing.checklist import Inconclusive, require
from mvh.testing.unit_laws import UnitLaws

LAW = "exp(field x - precision x^2 / 2 + log_base(x))"
USUAL = (0.0, 0.31, -0.9, 2.1, -0.27, 0.83, -2.3)
EXTREME = (-100.0, 100.0, -30.0, 30.0, -10.0, 10.0, 0.0)
_PRECISIONS = (1.0, 4.0, 0.5)
_MOST_UNITS, _DRAWS, _QUANTILES = 8, 2**13, 9


def outline(family: Family, batch: tuple[int, ...]) -> tuple[Any, Natural]:
    """Values and natural parameters that have only a shape and a dtype."""
    x: Any = jax.ShapeDtypeStruct((*batch, *family.shape), jnp.result_type(float))
    return x, Natural(x, x if family.quadratic else None)


class Bench:
    """`given` is the caller's family. The numbers come from `family`, which has fewer units if that is possible."""

    def __init__(self, family: Family, seed: int) -> None:
        self.given, self.seed = family, seed

    @functools.cached_property
    def family(self) -> Family:
        if math.prod(self.given.unit_shape) > _MOST_UNITS:
            with contextlib.suppress(Exception):  # Its options may be tied to its shape.
                small = type(self.given)((*[1] * (len(self.given.unit_shape) - 1), 4), **self.given.options)
                x, natural = outline(small, (1,))
                if jax.eval_shape(small.log_prob, natural, x).shape[1:] == small.unit_shape:
                    return small
        return self.given

    def natural(self, levels: tuple[float, ...]) -> Natural:
        """A row for each level, in which the levels take turns along the elements."""
        turn = (np.arange(len(levels))[:, None] + np.arange(self.family.size)).reshape(-1, *self.family.shape)
        field: Any
        precision: Any
        field, precision = (
            np.take(x, turn % len(levels), mode="wrap").astype(np.float32) for x in (levels, _PRECISIONS)
        )
        return Natural(field, precision if self.family.quadratic else None)

    @functools.cached_property
    def laws(self) -> UnitLaws:
        """The truth at the usual fields."""
        return self.laws_at(USUAL)

    def laws_at(self, levels: tuple[float, ...]) -> UnitLaws:
        if self.family.size > 2**12:
            raise Inconclusive
        return UnitLaws(self.family, self.natural(levels))

    @functools.cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Typical values at the usual fields, and their true log densities."""
        return self.laws.typical(_QUANTILES)

    @functools.cached_property
    def found(self) -> dict[str, Any]:
        """The family's own results at the usual fields."""
        return self.results(self.laws.natural, self.laws.resolved)

    def results(self, natural: Natural, proper: np.ndarray) -> dict[str, Any]:
        """All that the family computes. Units that aren't `proper` are drawn at field 0, lest a sampler never end."""
        mask = np.repeat(proper, self.family.size // proper.shape[1], axis=1).reshape(natural.field.shape)
        safe = natural._replace(field=jax.device_put(np.where(mask, natural.field, 0)))
        x = self.points[0].astype(np.float32)
        return jax.device_get(self._compiled(jax.random.key(self.seed), natural, safe, x))

    @functools.cached_property
    def _compiled(self) -> Any:
        family, n = self.family, max(_DRAWS // math.prod(self.family.unit_shape), 64)
        n = min(n, max(2**18 // family.size, 64))

        def everything(key: jax.Array, natural: Natural, safe: Natural, x: jax.Array) -> dict[str, Any]:
            law, many = family.distribution(natural), jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), safe)
            mean, variance = family.mean(safe), family.variance(safe)
            matched = family.match(mean, variance)
            edges = [jnp.full_like(mean, end) for end in family.bounds if math.isfinite(end)] or [mean]
            return {
                "log_partition": family.log_partition(natural),
                "slope": jax.grad(lambda field: family.log_partition(safe._replace(field=field)).sum())(safe.field),
                "mean": mean,
                "variance": variance,
                "log_prob": family.log_prob(natural, x),
                "draws": jnp.concatenate(jax.lax.map(lambda key: family.sample(key, many), jax.random.split(key))),
                "numpyro": {"log_prob": law.log_prob(x), "mean": law.mean, "variance": law.variance},
                "matched": family.mean(matched),
                "constant": family.match(jnp.concatenate(edges), jnp.zeros_like(jnp.concatenate(edges))),
            }

        return jax.jit(everything)

    def compare(self, what: str, found: np.ndarray, truth: np.ndarray, tolerance: Any, remedy: str) -> None:
        """Require arrays (..., parameters, units, elements) to agree wherever the truth is known."""
        known = self.laws.resolved[..., None]
        if not known.any():
            raise Inconclusive
        wrong = known & ~(np.abs(found - truth) <= tolerance)
        at = tuple(np.argwhere(wrong)[0]) if wrong.any() else (0,) * wrong.ndim
        field = self.laws.by_unit(self.laws.natural.field)[at[-3:]]
        require(
            not wrong.any(), f"at field {field:.3g}, {what} is {found[at]:.5g} and should be {truth[at]:.5g}", remedy
        )
