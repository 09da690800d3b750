"""The mixture of factor analysers that the harmoniums with Gaussian hidden units are made of, and its estimator."""

from mvh.zoo.factor_mixture.energy import FactorMixture
from mvh.zoo.factor_mixture.initializer import FactorInitializer  # Importing it registers it for the term.

__all__ = ["FactorInitializer", "FactorMixture"]
