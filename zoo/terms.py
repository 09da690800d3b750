"""The terms that the default harmonium is made of, for any energy. Each brings its own initialiser."""

from collections.abc import Mapping

from flax import nnx

from mvh import Family
from mvh.zoo.continuous_mixture import NetworkMixture
from mvh.zoo.factor_mixture import FactorMixture
from mvh.zoo.structure_adapting_harmonium import SwitchedFactors

__all__ = ["FactorMixture", "GaussianCoupling", "NetworkMixture", "SwitchedFactors"]


class GaussianCoupling(FactorMixture):
    """Views coupled to Gaussian hidden units, normalisable whatever the parameters: a factor analyser, as a harmonium.

    It is `FactorMixture` without the mixture, and has its initialiser. It is the whole energy of the blocks that it
    names, so they need no `Unary` terms.

    Args:
        views: name -> family, for the visible blocks that it models. They may be of any family but those of counts.
        hidden: name -> family, for the energy's hidden blocks. It uses those that the next two arguments name.
        shared: the vector of Gaussian, truncated Gaussian or double ReLU units that all the views share.
        private: view -> a block like `shared` that is coupled to that view alone, for any of the views.
        prune: whether the sizes of the hidden blocks are upper limits, up to which cross-validation chooses.
        rngs: the source of the small random initial loadings.
    """

    def __init__(
        self,
        views: Mapping[str, Family],
        hidden: Mapping[str, Family],
        *,
        shared: str,
        private: Mapping[str, str] | None = None,
        prune: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(views, hidden, shared=shared, indicator=None, private=private, prune=prune, rngs=rngs)
