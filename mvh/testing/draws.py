"""The check of a family's sampler."""

import math

import numpy as np
from scipy import special, stats

from mvh.families import NoisyReLU
from mvh.testing.bench import LAW, Bench
from mvh.testing.checklist import Inconclusive, require

_FALSE_ALARM, _SIGMAS = 1e-8, 6


def sampler(b: Bench) -> None:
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


def _uniform(b: Bench, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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
