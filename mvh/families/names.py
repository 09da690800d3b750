"""The names by which users and saved models refer to families."""

from collections.abc import Mapping
from typing import Any

from mvh.families.base import Family
from mvh.families.bernoulli import Bernoulli
from mvh.families.binomial import Binomial
from mvh.families.categorical import Categorical
from mvh.families.double_relu import DoubleReLU
from mvh.families.gaussian import Gaussian
from mvh.families.multinomial import Multinomial
from mvh.families.negative_binomial import NegativeBinomial
from mvh.families.noisy_relu import NoisyReLU
from mvh.families.ordinal import Ordinal
from mvh.families.poisson import Poisson
from mvh.families.spin import Spin
from mvh.families.truncated_gaussian import TruncatedGaussian

FAMILIES: dict[str, type[Family]] = {
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "truncated_gaussian": TruncatedGaussian,
    "noisy_relu": NoisyReLU,
    "poisson": Poisson,
    "binomial": Binomial,
    "categorical": Categorical,
    "multinomial": Multinomial,
    "spin": Spin,
    "double_relu": DoubleReLU,
    "ordinal": Ordinal,
    "negative_binomial": NegativeBinomial,
}


def name_of(family: Family) -> str:
    """The key of a built-in family in `FAMILIES`. Raises ValueError for any other family."""
    for name, kind in FAMILIES.items():
        if type(family) is kind:
            return name
    raise ValueError(f"{family!r} is not a built-in family, so it has no name. Those are: {', '.join(FAMILIES)}.")


def to_json(family: Family) -> dict[str, Any]:
    """A built-in family as JSON values, from which `from_json` rebuilds it."""
    return {"family": name_of(family), "shape": list(family.unit_shape), **family.options}


def from_json(obj: Mapping[str, Any]) -> Family:
    """The family that `to_json` described. Raises ValueError if `obj` describes none."""
    try:
        options = dict(obj)
        return FAMILIES[options.pop("family")](options.pop("shape"), **options)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{obj!r} does not describe a family. The families are: {', '.join(FAMILIES)}.") from error
