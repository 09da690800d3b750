"""The conditional restricted deep belief network, with the term that conditions its layers on the inputs."""

from mvh.zoo.conditional_rdbn.initializer import ConditioningInitializer  # Importing it registers it for its term.
from mvh.zoo.conditional_rdbn.model import ConditionalEnergy, ConditionalRDBN

__all__ = ["ConditionalEnergy", "ConditionalRDBN", "ConditioningInitializer"]
