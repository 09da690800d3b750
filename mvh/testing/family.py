"""A family on the bench: what it computes at some natural parameters, beside its true law there.

The check of a family's sampler.

Whether a family's formulas and its sampler are those of one distribution.
"""

import contextlib
import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from mvh.families import Family, Natural, NoisyReLU
from mvh.testing.checklist import Checklist, Inconclusive, require
from mvh.testing.unit_distributions import UnitLaws

LAW = "exp(field x - precision x^2 / 2 + log_base(x))"
USUAL = (0.0, 0.31, -0.9, 2.1, -0.27, 0.83, -2.3)
EXTREME = (-100.0, 100.0, -30.0, 30.0, -10.0, 10.0, 0.0)
_PRECISIONS = (1.0, 4.0, 0.5)
_MOST_UNITS, _DRAWS, _QUANTILES = 8, 2**13, 9


def outline(family: Family, batch: tuple[int, ...]) -> tuple[Any, Natural]:
    """Values and natural parameters that have only a shape and a dtype."""
    x: Any = jax.ShapeDtypeStruct((*batch, *family.shape), jnp.result_type(float))
    return x, Natural(x, x if family.quadratic else None)


class FamilyCase:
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


_FALSE_ALARM, _SIGMAS = 1e-8, 6


def sampler(b: FamilyCase) -> None:
    """`sample` draws each unit from its law, independently, and from its key."""
    laws, draws, rng = b.laws, b.laws.by_unit(b.found["draws"]), np.random.default_rng(b.seed)
    fixed = np.array_equal(draws[: len(draws) // 2], draws[len(draws) // 2 :]) and laws.variance[laws.resolved].any()
    require(not fixed, "two keys give the same draws", "Draw from the key that sample is given.")
    if isinstance(b.family, NoisyReLU):
        mean, variance = (laws.by_unit(b.found[name]) for name in ("mean", "variance"))
        tolerance = _SIGMAS * np.sqrt(variance / len(draws)) + 1e-3
        return b.compare("the mean of the draws", draws.mean(axis=0), mean, tolerance, "Draw by the rule.")
    if not laws.resolved.any():
        raise Inconclusive
    uniform = _uniform(b, draws, rng)
    fields = laws.by_unit(laws.natural.field)[..., 0][laws.resolved]
    for field in np.unique(fields):
        u = uniform[:, fields == field].ravel()
        spread = np.sum(special.ndtri(u.clip(1e-6, 1 - 1e-6)) ** 2)  # It tells a wrong scale much sooner.
        test, chance = stats.kstest(u, "uniform", method="asymp"), stats.chi2.cdf(spread, len(u))
        found = (
            f"at field {field:.3g} the draws don't follow the law: its quantiles are off by up to {test.statistic:.3f}"
        )
        require(min(test.pvalue, chance, 1 - chance) > _FALSE_ALARM, found, f"Draw in proportion to {LAW}.")
    if uniform.shape[1] > 1:
        ties = np.abs(np.corrcoef(uniform[:, :64].T) - np.eye(min(uniform.shape[1], 64))).max()
        remedy = "Draw noise of the field's whole shape, and split the key for each use."
        require(ties < 7 / math.sqrt(len(uniform)), f"the draws of two units have correlation {ties:.2f}", remedy)


def _uniform(b: FamilyCase, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each draw's place in its unit's law, (draws, resolved units). An atom is spread over its share."""
    laws, (low, high), found = b.laws, b.family.bounds, []
    direction = rng.uniform(1, 2, laws.values.shape[1]) if laws.values.shape[1] > 1 else np.ones(1)
    order = np.argsort(line := laws.values @ direction)
    for masses, x in zip(laws.masses[laws.resolved][:, order], np.moveaxis(draws, 0, 2)[laws.resolved], strict=True):
        at, below = x @ direction, masses.cumsum() - masses
        index = np.searchsorted(line[order], at - 1e-6 * b.family.discrete).clip(max=len(line) - 1)
        valid = np.abs(line[order][index] - at) < 1e-6 if b.family.discrete else (at >= low) & (at <= high)
        require(valid.all(), f"it draws {x[np.argmin(valid)]}, outside its support", "Mend sample, or the support.")
        if b.family.discrete:
            found.append(below[index] + rng.random(len(at)) * masses[index])
        else:
            found.append(np.interp(at, line[order], below + masses / 2))
    return np.stack(found, axis=1)


def check_family(family: Family, *, random_state: int = 0) -> None:
    """Check a family against the law that its support and base measure define, by enumeration or quadrature.

    Args:
        family: an instance, such as `mvh.Binomial(3, trials=5)`.
        random_state: seeds the draws. A correct sampler fails for fewer than one seed in a million.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.
    """
    if not isinstance(family, Family):
        raise TypeError(f"Pass an instance of a subclass of mvh.Family, such as mvh.Bernoulli(3); got {family!r}.")
    CHECKS.run(FamilyCase(family, random_state), repr(family))


def value(b: FamilyCase) -> None:
    """A family is immutable, compares by value, and takes its shape and then its options by their own names."""
    family, remedy = b.given, "Store each option as an attribute of the same name, and leave == and hash to mvh.Family."
    for other in copy.deepcopy(family), type(family)(family.unit_shape, **family.options):
        require(other == family and hash(other) == hash(family), "it differs from a copy of itself", remedy)
    wider: Any = copy.copy(family)
    object.__setattr__(wider, "unit_shape", (*family.unit_shape, 2))
    require(wider != family, "it equals a family of another shape, and would reuse its compiled code", remedy)
    with contextlib.suppress(AttributeError):
        wider.unit_shape = family.unit_shape
    require(wider != family, "its shape can be changed", "Leave __setattr__ to mvh.Family.")


def shapes(b: FamilyCase) -> None:
    """Each method can be traced, and takes any leading batch axes."""
    family, key = b.given, jax.random.key(0)
    for batch in (), (2, 3):
        (x, natural), units = outline(family, batch), (*batch, *family.unit_shape)
        calls: dict[str, Any] = {
            "log_base": (family.log_base, [x], units),
            "log_partition": (family.log_partition, [natural], units),
            "log_prob": (family.log_prob, [natural, x], units),
            "mean": (family.mean, [natural], x.shape),
            "variance": (family.variance, [natural], x.shape),
            "sample": (family.sample, [key, natural], x.shape),
            "distribution": (
                lambda natural: family.distribution(natural).sample(key).astype(float),
                [natural],
                x.shape,
            ),
        }
        for name, (method, arguments, shape) in calls.items():
            found = jax.eval_shape(method, *arguments)
            words = f"for a field of shape {x.shape}, {name} gives {found.dtype} of shape {found.shape}"
            require((found.shape, found.dtype) == (shape, x.dtype), words, f"Give {x.dtype} of shape {shape}.")


def normalisation(b: FamilyCase) -> None:
    """`log_partition` is the log of the weights' sum or integral, and is not finite where there is none."""
    laws, found = b.laws, b.laws.total(b.found["log_partition"])
    fields = laws.by_unit(laws.natural.field)[..., 0]
    remedy = "Chains start there. Shift the field by putting a term in log_base, as -x for an exponential."
    require(not laws.infinite[fields == 0].any(), "a field of 0 gives no distribution", remedy)
    remedy = f"Give the log of the sum or integral of {LAW} over the support, which n_values, values and bounds set."
    truth = laws.log_partition[..., None]
    b.compare("log_partition", found[..., None], truth, 2e-3 + 1e-5 * np.abs(truth), remedy)
    unnoticed = fields[laws.infinite & np.isfinite(found)]
    remedy = "Give NaN or infinity there, so that a diverging fit is noticed."
    require(not unnoticed.size, f"log_partition is finite at the fields {unnoticed[:3]}, which give no law", remedy)


def density(b: FamilyCase) -> None:
    """`log_prob` is the log of the normalised weight."""
    found, truth = b.laws.total(b.found["log_prob"])[..., None], b.points[1][..., None]
    b.compare("log_prob", found, truth, _rounding(b), f"Give the log of {LAW}, less log_partition; or inherit it.")


def moments(b: FamilyCase) -> None:
    """`mean` and `variance` are the law's, and the mean is the gradient of `log_partition`."""
    laws, found = b.laws, {name: b.laws.by_unit(b.found[name]) for name in ("mean", "variance", "slope")}
    tolerance = 5e-3 * np.sqrt(laws.variance) + 1e-5 * np.abs(laws.mean) + 1e-7
    remedy = "Training follows it. Keep both branches of a jnp.where finite and smooth, and use no stop_gradient."
    b.compare("the gradient of log_partition", found["slope"], laws.mean, tolerance, remedy)
    if not isinstance(b.family, NoisyReLU):  # Its moments are those of its sampling rule.
        remedy = "Mend it, or leave it out: it is then derived from log_partition."
        b.compare("the mean", found["mean"], laws.mean, tolerance, remedy)
        b.compare("the variance", found["variance"], laws.variance, 0.02 * laws.variance + 1e-7, remedy)


def distribution(b: FamilyCase) -> None:
    """`distribution` is the same law, as a NumPyro distribution."""
    laws, found, remedy = b.laws, b.found["numpyro"], "Mend it, or leave it out: it is then derived."
    for name in "mean", "variance":
        own = laws.by_unit(b.found[name])
        b.compare(f"its {name}", laws.by_unit(found[name]), own, 0.02 * np.abs(own) + 1e-5, remedy)
    if not isinstance(b.family, NoisyReLU):
        log_prob = np.reshape(found["log_prob"], (*b.points[1].shape, 1))
        b.compare("its log_prob", log_prob, b.points[1][..., None], _rounding(b), remedy)


def match(b: FamilyCase) -> None:
    """`match` gives finite parameters that have the mean asked for."""
    found, mean = (b.laws.by_unit(b.found[name]) for name in ("matched", "mean"))
    remedy = "Invert the mean, keeping it off the edge of its range; or leave match out, and it is derived."
    b.compare("the mean after match", found, mean, 0.05 * np.sqrt(b.laws.variance) + 1e-3 * (1 + np.abs(mean)), remedy)
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(b.found["constant"]))
    require(finite, "match is not finite for a constant column", remedy)


def tails(b: FamilyCase) -> None:
    """Every result stays finite at large fields, wherever there is a law."""
    laws = b.laws_at(EXTREME)
    proper = ~laws.infinite & (laws.resolved | b.family._bounded | b.family.quadratic)
    found = b.results(laws.natural, proper)
    results = {name: laws.by_unit(found[name]) for name in ("mean", "variance", "slope", "draws")}
    for name, x in ({"log_partition": laws.total(found["log_partition"])[..., None]} | results).items():
        wrong = proper & ~np.isfinite(x).reshape(-1, *x.shape[-3:]).all(axis=(0, -1))
        fields = np.unique(laws.by_unit(laws.natural.field)[wrong])
        what = {"slope": "the gradient of log_partition", "draws": "sample"}.get(name, name)
        remedy = "Work with logarithms: jax.nn.softplus, jax.nn.logsumexp, jnp.log1p and jnp.expm1."
        require(not wrong.any(), f"{what} is not finite at the fields {fields[:3]}", remedy)


def _rounding(b: FamilyCase) -> np.ndarray:
    """What float32 may lose of a log density that is the small difference of large terms."""
    terms = np.abs(b.laws.by_unit(b.points[0]) * b.laws.by_unit(b.laws.natural.field)).sum(axis=-1)
    return 3e-3 + 2e-5 * (terms + np.abs(b.laws.log_partition))[..., None]


CHECKS = Checklist(value, shapes, normalisation, density, moments, sampler, distribution, match, tails)
