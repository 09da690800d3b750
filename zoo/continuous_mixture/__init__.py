"""A mixture whose components' parameters come from a network of latent points (Correia et al. 2023)."""

from mvh.zoo.continuous_mixture.model import ContinuousMixture
from mvh.zoo.continuous_mixture.term import NetworkMixture

__all__ = ["ContinuousMixture", "NetworkMixture"]
