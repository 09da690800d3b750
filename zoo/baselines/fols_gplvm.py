"""The Gaussian-process latent variable model with factorised orthogonal latent spaces."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.zoo.baselines.columns import Name
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.gplvm import GPLVM
from mvh.zoo.baselines.latent import real_number, whole_number

_MAX_SHARED = 15
_MAX_PRIVATE = 5
# The penalties' weights apply as written to 100 rows of 20 standardised columns. Other data is rescaled to match.
_REFERENCE_ROWS = 100
_REFERENCE_ENERGY = 2000.0


class FOLSGPLVM(GPLVM):
    """A GPLVM in which view m is a function of shared latents X and its own Z_m (Salzmann et al. 2010).

    Three penalties replace the prior. With s the singular values of a latent space, and E_m a view's energy (its sum
    of squares), they are `orthogonality * (sum |X'Z_m|^2 + sum |Z_m'Z_n|^2)`, `low_rank * sum log(1 + s^2)`, and
    `conservation * sum (E_m - sum s^2)^2`. Each view is scaled to the same energy. The latents are initialised at the
    factors of a linear-Gaussian model.

    Args:
        n_shared: The size of X. By default, the most principal components that stand above the noise in any view, and
            at most 15.
        n_private: The size of each Z_m, or view -> size. By default, the view's number of such components, at most 5.
        n_inducing: The number of inducing points. None is exact, needs N x N memory and stops at 5,000 rows. "auto" is
            exact up to 500 rows, takes 200 points up to 2,000 rows, and 100 beyond.
        steps: The number of full-batch Adam steps.
        orthogonality, low_rank, conservation: The penalties' weights. `low_rank` decays a hundredfold over the fit.

    Attributes:
        embedding_: The latent points of the training rows, (rows, all latents), in the order they were given in.
    """

    def __init__(
        self,
        n_shared: int | None = None,
        n_private: int | Mapping[Name, int] | None = None,
        *,
        n_inducing: int | str | None = "auto",
        steps: int = 200,
        orthogonality: float = 1.0,
        low_rank: float = 100.0,
        conservation: float = 0.005,
        families: Any = None,
        scale: bool = True,
        target: Name | None = None,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        super().__init__(families=families, scale=scale, target=target, random_state=random_state, progress=progress)
        self.n_shared = n_shared
        self.n_private = n_private
        self.n_inducing = n_inducing
        self.steps = steps
        self.orthogonality = orthogonality
        self.low_rank = low_rank
        self.conservation = conservation

    def _choose_layout(self, x: np.ndarray) -> FactorLayout:
        for name in ("orthogonality", "low_rank", "conservation"):
            real_number(name, getattr(self, name), allow_zero=True)
        ranks = self._signal_ranks(x)
        given = self._given_private_sizes(self.n_private)
        if self.n_shared is None:
            n_shared = min(max(ranks.values()), _MAX_SHARED)
        else:
            n_shared = whole_number("n_shared", self.n_shared, 1)
        n_private = {view: given.get(view, min(rank, _MAX_PRIVATE)) for view, rank in ranks.items()}
        return FactorLayout(self._views, n_shared, n_private)

    def _initial_latents(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        latent = factors + 0.01 * np.random.default_rng(self.seed_).standard_normal(factors.shape)
        return latent / np.sqrt((latent**2).mean(axis=0))

    def _penalty(self, latent: Array, fraction_done: Array) -> Array:
        layout = self._layout
        n_rows = len(latent)
        latents_per_view = layout.n_shared + np.mean(list(layout.n_private.values()))
        # On this scale, latents of unit variance have the same energy as the views.
        gram = latent.T @ latent * (_REFERENCE_ENERGY / (n_rows * latents_per_view))
        spaces = layout.subspaces()
        overlap = sum((gram[np.ix_(a, b)] ** 2).sum() for a, b in itertools.combinations(spaces, 2))
        rank = sum(jnp.linalg.slogdet(jnp.eye(len(a)) + gram[np.ix_(a, a)])[1] for a in spaces)
        lost = sum((_REFERENCE_ENERGY - jnp.diag(gram)[layout.factors(view)].sum()) ** 2 for view in layout.views)
        total = self.orthogonality * overlap + self.low_rank * 0.01**fraction_done * rank + self.conservation * lost
        return total * n_rows / _REFERENCE_ROWS
