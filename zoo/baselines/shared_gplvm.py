"""The shared Gaussian-process latent variable model."""

from typing import Any

import numpy as np
from jax import Array

from mvh.data.containers import Name
from mvh.zoo.baselines.columns import whole_number
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.gplvm import GPLVM
from mvh.zoo.baselines.hedging import Hedged
from mvh.zoo.baselines.sameness import factor_signs
from mvh.zoo.baselines.spectrum import padded, thin_svd

_MAX_COMPONENTS = 20


class SharedGPLVM(Hedged, GPLVM):
    """One latent space, and a Gaussian process with its own kernel for each view (Shon et al. 2005).

    Minimises sum_m [D_m/2 log|K_m| + 1/2 tr(K_m^-1 Y_m Y_m')] + |X|^2 / 2, from the views' joint principal components.

    Args:
        n_components: The size of the latent space. By default the views' components above noise, at most 20.
        n_inducing: The number of inducing points. None is exact, needs N x N memory and stops at 5,000 rows. "auto" is
            exact up to 500 rows, takes 200 points up to 2,000 rows, and 100 beyond.
        steps: The number of full-batch Adam steps.

    Attributes:
        embedding_: The latent points of the training rows, in the order in which they were given.
    """

    _most_refits = 1

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_inducing: int | str | None = "auto",
        steps: int = 200,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_components = n_components
        self.n_inducing = n_inducing
        self.steps = steps

    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        if self.n_components is None:
            size = min(sum(self._signal_ranks(x).values()), _MAX_COMPONENTS)
        else:
            size = whole_number("n_components", self.n_components, 1)
        return FactorLayout(self._views, size, dict.fromkeys(self._views, 0))

    def _start(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        u, s, v = thin_svd(np.hstack([x[:, c] / np.sqrt(len(c)) for c in self._views.values()]), factors.shape[1])
        scores = padded(u * s * factor_signs(v), factors.shape[1])
        return scores / (scores.std() or 1.0) + 0.01 * np.random.default_rng(self.seed_).standard_normal(scores.shape)

    def _penalty(self, latent: Array, done: Array) -> Array:
        return 0.5 * (latent**2).sum()
