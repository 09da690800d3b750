"""Unit types: exponential families, with their supports, log-partition functions, moments and samplers."""

from mvh.families.base import Family, Natural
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

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "DoubleReLU",
    "Family",
    "Gaussian",
    "Multinomial",
    "Natural",
    "NegativeBinomial",
    "NoisyReLU",
    "Ordinal",
    "Poisson",
    "Spin",
    "TruncatedGaussian",
]
