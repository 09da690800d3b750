"""`check_family`: whether a family's formulas and its sampler describe one distribution.

The reference is the distribution that the family's support and base measure define, from `unit_distributions`.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from mvh.families import Family, Natural
from mvh.testing.checklist import Checklist, Fault, Inconclusive, require
from mvh.testing.unit_distributions import UnitDistributions

_DENSITY = "exp(field x - precision x^2 / 2 + log_base(x))"
_MODERATE_FIELDS = (0.0, 0.31, -0.9, 2.1, -0.27, 0.83, -2.3)
_EXTREME_FIELDS = (-100.0, 100.0, -30.0, 30.0, -10.0, 10.0, 0.0)
_PRECISIONS = (1.0, 4.0, 0.5)
_MOST_UNITS = 8
_DRAWS = 2**13
_QUANTILES = 9
_FALSE_ALARM = 1e-8
"""The significance level of each test of the sampler."""
_SIGMAS = 6
"""How many standard errors a sample mean may be off."""


def check_family(family: Family, *, random_state: int = 0) -> None:
    """Check a family against the distribution that its support and base measure define.

    That distribution is computed by enumeration or quadrature, in float64.

    Args:
        family: an instance, such as `mvh.Binomial(3, trials=5)`.
        random_state: seeds the draws. A correct sampler fails for fewer than one seed in a million.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.

    Examples:
        >>> import mvh
        >>> check_family(mvh.Bernoulli(3))
    """
    if not isinstance(family, Family):
        raise TypeError(f"Pass an instance of a subclass of mvh.Family, such as mvh.Bernoulli(3); got {family!r}.")
    CHECKS.run(FamilyCase(family, random_state), repr(family))


def _abstract_arguments(family: Family, batch: tuple[int, ...]) -> tuple[Any, Natural]:
    """Values and natural parameters that have only a shape and a dtype, for `jax.eval_shape`."""
    x: Any = jax.ShapeDtypeStruct((*batch, *family.shape), jnp.result_type(float))
    return x, Natural(x, x if family.quadratic else None)


class FamilyCase:
    """A family under test: its own results at some natural parameters, and the reference distribution there.

    Attributes:
        given: the caller's family.
        seed: seeds the draws.
    """

    def __init__(self, family: Family, seed: int) -> None:
        self.given = family
        self.seed = seed

    @functools.cached_property
    def family(self) -> Family:
        """The family that is evaluated: a large one is rebuilt with four units, if its options allow that."""
        if math.prod(self.given.unit_shape) > _MOST_UNITS:
            with contextlib.suppress(Exception):  # Its options may be tied to its shape.
                small = type(self.given)((*[1] * (len(self.given.unit_shape) - 1), 4), **self.given.options)
                x, natural = _abstract_arguments(small, (1,))
                if jax.eval_shape(small.log_prob, natural, x).shape[1:] == small.unit_shape:
                    return small
        return self.given

    def natural(self, fields: tuple[float, ...]) -> Natural:
        """Parameters `(len(fields), *shape)`. The fields cycle along the elements, shifted by one in each row."""
        index = (np.arange(len(fields))[:, None] + np.arange(self.family.size)).reshape(-1, *self.family.shape)
        index %= len(fields)
        field: Any = np.take(fields, index).astype(np.float32)
        precision: Any = np.take(_PRECISIONS, index, mode="wrap").astype(np.float32)
        return Natural(field, precision if self.family.quadratic else None)

    @functools.cached_property
    def reference(self) -> UnitDistributions:
        """The reference distribution at moderate fields."""
        return self.reference_at(_MODERATE_FIELDS)

    def reference_at(self, fields: tuple[float, ...]) -> UnitDistributions:
        """The reference distribution at these fields. Inconclusive if the block is too large."""
        if self.family.size > 2**12:
            raise Inconclusive
        return UnitDistributions(self.family, self.natural(fields))

    @functools.cached_property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Values at some quantiles of `reference`, and their true log densities."""
        return self.reference.typical(_QUANTILES)

    @functools.cached_property
    def found(self) -> dict[str, Any]:
        """The family's own results at moderate fields."""
        return self.results(self.reference.natural, self.reference.resolved)

    def results(self, natural: Natural, proper: np.ndarray) -> dict[str, Any]:
        """Everything that the family computes at these parameters, by name.

        Units that are not `proper` are sampled at a field of 0, because a rejection sampler might otherwise never end.
        """
        mask = np.repeat(proper, self.family.size // proper.shape[1], axis=1).reshape(natural.field.shape)
        safe = natural._replace(field=jax.device_put(np.where(mask, natural.field, 0)))
        x = self.points[0].astype(np.float32)
        return jax.device_get(self._compiled(jax.random.key(self.seed), natural, safe, x))

    @functools.cached_property
    def _compiled(self) -> Callable[..., dict[str, Any]]:
        """All the family's methods in one compiled function, so that the checks compile only once."""
        family = self.family
        n = max(_DRAWS // math.prod(self.family.unit_shape), 64)
        n = min(n, max(2**18 // family.size, 64))

        def evaluate(key: jax.Array, natural: Natural, safe: Natural, x: jax.Array) -> dict[str, Any]:
            numpyro = family.distribution(natural)
            many = jax.tree.map(lambda a: jnp.broadcast_to(a, (n, *a.shape)), safe)
            mean = family.mean(safe)
            variance = family.variance(safe)
            matched = family.match(mean, variance)
            edges = [jnp.full_like(mean, end) for end in family.bounds if math.isfinite(end)] or [mean]
            return {
                "log_partition": family.log_partition(natural),
                "gradient": jax.grad(lambda field: family.log_partition(safe._replace(field=field)).sum())(safe.field),
                "mean": mean,
                "variance": variance,
                "log_prob": family.log_prob(natural, x),
                "draws": jnp.concatenate(jax.lax.map(lambda key: family.sample(key, many), jax.random.split(key))),
                "numpyro": {"log_prob": numpyro.log_prob(x), "mean": numpyro.mean, "variance": numpyro.variance},
                "matched": family.mean(matched),
                "constant": family.match(jnp.concatenate(edges), jnp.zeros_like(jnp.concatenate(edges))),
            }

        return jax.jit(evaluate)

    def compare(
        self, what: str, found: np.ndarray, truth: np.ndarray, tolerance: float | np.ndarray, remedy: str
    ) -> None:
        """Require arrays `(..., settings, units, elements)` to agree wherever the reference is accurate."""
        known = self.reference.resolved[..., None]
        if not known.any():
            raise Inconclusive
        wrong = known & ~(np.abs(found - truth) <= tolerance)
        at = tuple(np.argwhere(wrong)[0]) if wrong.any() else (0,) * wrong.ndim
        field = self.reference.by_unit(self.reference.natural.field)[at[-3:]]
        require(
            not wrong.any(), f"at field {field:.3g}, {what} is {found[at]:.5g} and should be {truth[at]:.5g}", remedy
        )


def value(case: FamilyCase) -> None:
    """A family is immutable, compares by value, and takes its shape and then its options by their own names."""
    family = case.given
    remedy = "Store each option as an attribute of the same name, and leave == and hash to mvh.Family."
    for other in copy.deepcopy(family), type(family)(family.unit_shape, **family.options):
        require(other == family and hash(other) == hash(family), "it differs from a copy of itself", remedy)
    wider: Any = copy.copy(family)
    object.__setattr__(wider, "unit_shape", (*family.unit_shape, 2))
    require(wider != family, "it equals a family of another shape, and would reuse its compiled code", remedy)
    with contextlib.suppress(AttributeError):
        wider.unit_shape = family.unit_shape
    require(wider != family, "its shape can be changed", "Leave __setattr__ to mvh.Family.")


def shapes(case: FamilyCase) -> None:
    """Each method can be traced, and takes any leading batch axes."""
    family = case.given
    key = jax.random.key(0)
    for batch in (), (2, 3):
        x, natural = _abstract_arguments(family, batch)
        units = (*batch, *family.unit_shape)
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


def normalisation(case: FamilyCase) -> None:
    """`log_partition` is the log of the unnormalised density's sum or integral, and isn't finite if that diverges."""
    reference = case.reference
    found = reference.total(case.found["log_partition"])
    fields = reference.by_unit(reference.natural.field)[..., 0]
    remedy = "Chains start there. Shift the field by putting a term in log_base, as -x for an exponential."
    require(not reference.infinite[fields == 0].any(), "a field of 0 gives no distribution", remedy)
    remedy = (
        f"Give the log of the sum or integral of {_DENSITY} over the support, which n_values, values and bounds set."
    )
    truth = reference.log_partition[..., None]
    case.compare("log_partition", found[..., None], truth, 2e-3 + 1e-5 * np.abs(truth), remedy)
    missed = fields[reference.infinite & np.isfinite(found)]
    remedy = "Give NaN or infinity there, so that a diverging fit is noticed."
    require(not missed.size, f"log_partition is finite at the fields {missed[:3]}, which give no distribution", remedy)


def density(case: FamilyCase) -> None:
    """`log_prob` is the log of the normalised density."""
    found = case.reference.total(case.found["log_prob"])[..., None]
    truth = case.points[1][..., None]
    case.compare(
        "log_prob", found, truth, _rounding(case), f"Give the log of {_DENSITY}, less log_partition; or inherit it."
    )


def moments(case: FamilyCase) -> None:
    """`mean` and `variance` are those of the distribution, and the mean is the gradient of `log_partition`."""
    reference = case.reference
    found = {name: reference.by_unit(case.found[name]) for name in ("mean", "variance", "gradient")}
    tolerance = 5e-3 * np.sqrt(reference.variance) + 1e-5 * np.abs(reference.mean) + 1e-7
    remedy = "Training follows it. Keep both branches of a jnp.where finite and smooth, and use no stop_gradient."
    case.compare("the gradient of log_partition", found["gradient"], reference.mean, tolerance, remedy)
    if case.family.has_energy:  # Otherwise its moments are those of its sampling rule.
        remedy = "Mend it, or leave it out: it is then derived from log_partition."
        case.compare("the mean", found["mean"], reference.mean, tolerance, remedy)
        case.compare("the variance", found["variance"], reference.variance, 0.02 * reference.variance + 1e-7, remedy)


def sampler(case: FamilyCase) -> None:
    """`sample` draws each unit from its distribution, independently of the others, using the key it is given."""
    reference = case.reference
    draws = reference.by_unit(case.found["draws"])
    rng = np.random.default_rng(case.seed)
    fixed = (
        np.array_equal(draws[: len(draws) // 2], draws[len(draws) // 2 :])
        and reference.variance[reference.resolved].any()
    )
    require(not fixed, "two keys give the same draws", "Draw from the key that sample is given.")
    if not case.family.has_energy:  # Its sampling rule has no density to compare with, only its own moments.
        mean, variance = (reference.by_unit(case.found[name]) for name in ("mean", "variance"))
        tolerance = _SIGMAS * np.sqrt(variance / len(draws)) + 1e-3
        return case.compare("the mean of the draws", draws.mean(axis=0), mean, tolerance, "Draw by the rule.")
    if not reference.resolved.any():
        raise Inconclusive
    uniform = _probability_transform(case, draws, rng)
    fields = reference.by_unit(reference.natural.field)[..., 0][reference.resolved]
    for field in np.unique(fields):
        u = uniform[:, fields == field].ravel()
        test = stats.kstest(u, "uniform", method="asymp")
        # A chi-squared test of the normal scores detects a wrong scale with far fewer draws.
        chi2_level = stats.chi2.cdf(np.sum(special.ndtri(u.clip(1e-6, 1 - 1e-6)) ** 2), len(u))
        found = (
            f"at field {field:.3g} the draws don't follow the density: its quantiles are off by up to"
            f" {test.statistic:.3f}"
        )
        require(
            min(test.pvalue, chi2_level, 1 - chi2_level) > _FALSE_ALARM, found, f"Draw in proportion to {_DENSITY}."
        )
    if uniform.shape[1] > 1:
        correlation = np.abs(np.corrcoef(uniform[:, :64].T) - np.eye(min(uniform.shape[1], 64))).max()
        remedy = "Draw noise of the field's whole shape, and split the key for each use."
        require(
            correlation < 7 / math.sqrt(len(uniform)),
            f"the draws of two units have correlation {correlation:.2f}",
            remedy,
        )


def distribution(case: FamilyCase) -> None:
    """`distribution` gives a NumPyro distribution with the same moments and density."""
    reference = case.reference
    found = case.found["numpyro"]
    remedy = "Mend it, or leave it out: it is then derived."
    for name in "mean", "variance":
        own = reference.by_unit(case.found[name])
        case.compare(f"its {name}", reference.by_unit(found[name]), own, 0.02 * np.abs(own) + 1e-5, remedy)
    if case.family.has_energy:
        log_prob = np.reshape(found["log_prob"], (*case.points[1].shape, 1))
        case.compare("its log_prob", log_prob, case.points[1][..., None], _rounding(case), remedy)


def match(case: FamilyCase) -> None:
    """`match` gives finite parameters that have the mean asked for."""
    found = case.reference.by_unit(case.found["matched"])
    mean = case.reference.by_unit(case.found["mean"])
    remedy = "Invert the mean, keeping it off the edge of its range; or leave match out, and it is derived."
    case.compare(
        "the mean after match", found, mean, 0.05 * np.sqrt(case.reference.variance) + 1e-3 * (1 + np.abs(mean)), remedy
    )
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(case.found["constant"]))
    require(finite, "match is not finite for a constant column", remedy)


def tails(case: FamilyCase) -> None:
    """Every result stays finite at large fields, wherever they define a distribution."""
    reference = case.reference_at(_EXTREME_FIELDS)
    proper = ~reference.infinite & (reference.resolved | case.family._is_bounded | case.family.quadratic)
    found = case.results(reference.natural, proper)
    results = {name: reference.by_unit(found[name]) for name in ("mean", "variance", "gradient", "draws")}
    for name, x in ({"log_partition": reference.total(found["log_partition"])[..., None]} | results).items():
        wrong = proper & ~np.isfinite(x).reshape(-1, *x.shape[-3:]).all(axis=(0, -1))
        fields = np.unique(reference.by_unit(reference.natural.field)[wrong])
        what = {"gradient": "the gradient of log_partition", "draws": "sample"}.get(name, name)
        remedy = "Work with logarithms: jax.nn.softplus, jax.nn.logsumexp, jnp.log1p and jnp.expm1."
        require(not wrong.any(), f"{what} is not finite at the fields {fields[:3]}", remedy)


def field_bounds(case: FamilyCase) -> None:
    """If the family bounds its field, there is a distribution just inside each bound, and none just outside."""
    for bound in filter(math.isfinite, case.family.field_bounds):
        inside, outside = (case.reference_at((factor * bound,)).infinite for factor in (0.99, 1.01))
        remedy = f"Give the ends of the interval of fields at which {_DENSITY} has a finite sum or integral."
        require(not inside.any(), f"the field {0.99 * bound:.3g} is in bounds, but gives no distribution", remedy)
        require(outside.all(), f"the field {1.01 * bound:.3g} is out of bounds, but gives a distribution", remedy)


def learned_option(case: FamilyCase) -> None:
    """With an array for its `learned_option`, each unit has its own value's distribution, and the right gradient."""
    family = case.family
    name = family.learned_option
    if name is None:
        return
    try:
        initial = family._initial_option()
    except ValueError as error:
        raise Fault(str(error)) from None
    natural = case.natural(_MODERATE_FIELDS)
    second = np.arange(family.size).reshape(family.shape) % 2 == 0
    option = np.where(second, 2.5 * initial, initial).astype(np.float32)
    x: Any = case.points[0].astype(np.float32)

    def evaluate(option: jax.Array) -> tuple[jax.Array, ...]:
        learned = family._with_learned(option)
        return learned.log_partition(natural), learned.log_base(x)

    remedy = f"Use self.{name} only in jax.numpy and jax.scipy functions: it is an array while it is learned."
    try:
        jax.eval_shape(lambda a: family._with_learned(a).sample(jax.random.key(0), natural), option)
        values, slopes = jax.jit(lambda a: jax.jvp(evaluate, (a,), (a,)))(option)
    except (TypeError, ValueError) as error:
        raise Fault(f"it fails with an array for {name} ({str(error).splitlines()[0]}). {remedy}") from None

    def truth(factor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At `factor` times the option: the reference log-partition, the log base measure, and where they are known."""
        pair = [type(family)(family.unit_shape, **family.options | {name: a * factor * initial}) for a in (2.5, 1)]
        references = [UnitDistributions(one, natural) for one in pair]
        with jax.enable_x64(True):
            bases = [np.asarray(jax.jit(one.log_base)(x.astype(float))) for one in pair]
        log_partitions = [reference.log_partition.reshape(natural.field.shape) for reference in references]
        known = (references[0].resolved & references[1].resolved).reshape(natural.field.shape)
        return np.where(second, *log_partitions), np.where(second, *bases), known

    above, below = truth(math.exp(0.01)), truth(math.exp(-0.01))
    known = above[2] & below[2]
    if not known.any():
        raise Inconclusive
    for i, what in enumerate(("log_partition", "log_base")):
        with np.errstate(invalid="ignore"):
            value, slope = (above[i] + below[i]) / 2, (above[i] - below[i]) / 0.02
        close = np.isclose(values[i], value, rtol=5e-3, atol=5e-3) & np.isclose(slopes[i], slope, rtol=0.02, atol=0.02)
        require((close | ~known).all(), f"{what} or its gradient is wrong when {name} varies among the units", remedy)


def _probability_transform(case: FamilyCase, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The reference distribution function at each draw, `(draws, resolved units)`, which is uniform if they are right.

    For a discrete unit it is randomised within the step of the value that was drawn.
    """
    reference = case.reference
    low, high = case.family.bounds
    found = []
    # A unit with several elements is ordered by its projection on a random direction.
    direction = rng.uniform(1, 2, reference.values.shape[1]) if reference.values.shape[1] > 1 else np.ones(1)
    line = reference.values @ direction
    order = np.argsort(line)
    for masses, x in zip(
        reference.masses[reference.resolved][:, order], np.moveaxis(draws, 0, 2)[reference.resolved], strict=True
    ):
        at = x @ direction
        below = masses.cumsum() - masses
        index = np.searchsorted(line[order], at - 1e-6 * case.family.discrete).clip(max=len(line) - 1)
        valid = np.abs(line[order][index] - at) < 1e-6 if case.family.discrete else (at >= low) & (at <= high)
        require(valid.all(), f"it draws {x[np.argmin(valid)]}, outside its support", "Mend sample, or the support.")
        if case.family.discrete:
            found.append(below[index] + rng.random(len(at)) * masses[index])
        else:
            found.append(np.interp(at, line[order], below + masses / 2))
    return np.stack(found, axis=1)


def _rounding(case: FamilyCase) -> np.ndarray:
    """The float32 rounding error to allow in a log density, which may be a small difference of large terms."""
    terms = np.abs(case.reference.by_unit(case.points[0]) * case.reference.by_unit(case.reference.natural.field)).sum(
        axis=-1
    )
    return 3e-3 + 2e-5 * (terms + np.abs(case.reference.log_partition))[..., None]


CHECKS = Checklist(
    value, shapes, normalisation, density, moments, sampler, distribution, match, tails, field_bounds, learned_option
)
