"""The conditional restricted deep belief network that Kang and Choi (2011) leave as future work."""

from mvh.zoo.conditional_rdbn.model import ConditionalEnergy, ConditionalRDBN

__all__ = ["ConditionalEnergy", "ConditionalRDBN"]
