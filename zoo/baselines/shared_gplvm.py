"""The shared Gaussian-process latent variable model."""

from typing import Any

import numpy as np
from jax import Array

from mvh.zoo._linalg import factor_signs, padded, thin_svd
from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.gplvm import GPLVM
from mvh.zoo.baselines.latent import whole_number

_MAX_COMPONENTS = 20


class SharedGPLVM(GPLVM):
    """One latent space, and a Gaussian process from it to each view, with a kernel of its own (Shon et al. 2005).

    The fit minimises `sum_m [D_m/2 log|K_m| + 1/2 tr(K_m^-1 Y_m Y_m')] + |X|^2 / 2` over the latent points X and the
    kernels, where view Y_m has D_m columns. X is initialised at the principal components of all the views together.

    Args:
        n_components: The size of the latent space. By default, the number of principal components that stand above
            the noise, summed over the views, and at most 20.
        n_inducing: The number of inducing points. None is exact, needs N x N memory and stops at 5,000 rows. "auto" is
            exact up to 500 rows, takes 200 points up to 2,000 rows, and 100 beyond.
        steps: The number of full-batch Adam steps.

    Attributes:
        embedding_: The latent points of the training rows, (rows, n_components), in the order they were given in.
    """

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

    def _initial_latents(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        size = factors.shape[1]
        equally_weighted = np.hstack([x[:, columns] / np.sqrt(len(columns)) for columns in self._views.values()])
        u, s, v = thin_svd(equally_weighted, size)
        scores = padded(u * s * factor_signs(v), size)
        return scores / (scores.std() or 1.0) + 0.01 * np.random.default_rng(self.seed_).standard_normal(scores.shape)

    def _penalty(self, latent: Array, fraction_done: Array) -> Array:
        return 0.5 * (latent**2).sum()
