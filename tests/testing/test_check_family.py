import math

import jax
import jax.numpy as jnp
import pytest
from jax.scipy.special import gammaln
from numpyro.distributions import BernoulliProbs

import mvh
from mvh.families.names import FAMILIES
from mvh.testing import check_family
from mvh.testing.family import CHECKS, FamilyCase

OPTIONS = {"binomial": {"trials": 5}, "categorical": {"classes": 3}, "multinomial": {"total": 6}}
OPTIONS["ordinal"] = {"classes": 3}


class Coin(mvh.Family):
    discrete, n_values = True, 2


class Gamma(mvh.Family):
    """It has a pole at 0, and no distribution at a field of 1 or more."""

    discrete, bounds = False, (0, math.inf)

    def log_base(self, x):
        return -0.5 * jnp.log(x) - x

    def log_partition(self, natural):
        return gammaln(0.5) - 0.5 * jnp.log1p(-natural.field)

    def sample(self, key, natural):
        return jax.random.normal(key, natural.field.shape) ** 2 / (2 - 2 * natural.field)


@pytest.mark.parametrize(
    "family", [*(cls(3, **OPTIONS.get(name, {})) for name, cls in FAMILIES.items()), Coin((30, 40)), Gamma(2)], ids=repr
)
def test_a_sound_family_passes_every_check(family):
    assert CHECKS.run(FamilyCase(family, 0), "It") == list(CHECKS)


def coin(self, key, natural, shape=None):
    return jax.random.uniform(key, shape or natural.field.shape) < jax.nn.sigmoid(natural.field)


FAULTS = {
    "hashed by identity": ("value", Coin, {"__hash__": object.__hash__}),
    "summed over units": ("shapes", Coin, {"log_base": lambda self, x: 0 * x.sum(-1)}),
    "boolean draws": ("shapes", Coin, {"sample": coin}),
    "a lost constant": ("normalisation", Gamma, {"log_partition": lambda self, n: -0.5 * jnp.log1p(-n.field)}),
    "a hidden divergence": (
        "normalisation",
        Gamma,
        {"log_partition": lambda self, n: gammaln(0.5) - 0.5 * jnp.log(jnp.abs(1 - n.field))},
    ),
    "an unnormalised density": ("density", mvh.Bernoulli, {"log_prob": lambda self, n, x: n.field * x}),
    "a wrong variance": ("moments", mvh.Bernoulli, {"variance": mvh.Bernoulli.mean}),
    "draws 5% too wide": (
        "sampler",
        mvh.Gaussian,
        {"sample": lambda self, key, n: 1.05 * mvh.Gaussian.sample(self, key, n) - 0.05 * self.mean(n)},
    ),
    "noise shared by units": (
        "sampler",
        mvh.Bernoulli,
        {"sample": lambda self, key, n: 1.0 * coin(self, key, n, (*n.field.shape[:-1], 1))},
    ),
    "another distribution": (
        "distribution",
        mvh.Bernoulli,
        {"distribution": lambda self, n: BernoulliProbs(jax.nn.sigmoid(-n.field))},
    ),
    "an infinite match": ("match", mvh.Bernoulli, {"match": lambda self, m, v: mvh.Natural(jnp.log(m / (1 - m)))}),
    "overflow": ("tails", mvh.Bernoulli, {"log_partition": lambda self, n: jnp.log(1 + jnp.exp(n.field))}),
}


@pytest.mark.parametrize(("check", "base", "members"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(check, base, members):
    with pytest.raises(AssertionError, match=rf"^Faulty\(2.*\) fails the check '{check}': (?!it raised)"):
        check_family(type("Faulty", (base,), members)(2))


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="Pass an instance"):
        check_family(mvh.Bernoulli)
