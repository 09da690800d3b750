"""The Gaussian-process latent variable model with factorised orthogonal latent spaces."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mvh.data.containers import Name
from mvh.zoo.baselines.columns import real_number, whole_number
from mvh.zoo.baselines.factor_model import FactorLayout
from mvh.zoo.baselines.gplvm import GPLVM
from mvh.zoo.baselines.hedging import Hedged

_MAX_SHARED, _MAX_PRIVATE = 15, 5
_REFERENCE_ROWS, _REFERENCE_ENERGY = 100, 2000.0
"""The weights hold as written for 100 rows of 20 standardised columns. Other data is rescaled to that."""


class FOLSGPLVM(Hedged, GPLVM):
    """A GPLVM in which view m is a function of shared latents X and its own Z_m (Salzmann et al. 2010).

    With s the singular values of a latent space and E_m a view's energy, three penalties replace the prior:
    orthogonality * (sum |X'Z_m|^2 + sum |Z_m'Z_n|^2), low_rank * sum log(1 + s^2), and
    conservation * sum (E_m - sum s^2)^2. Each view is scaled to the same energy. The fit starts from the
    linear-Gaussian factors.

    Args:
        n_shared: The size of X. By default the components above noise in the richest view, at most 15.
        n_private: The size of each Z_m, or view -> size. By default the view's components above noise, at most 5.
        n_inducing: The number of inducing points. None is exact, needs N x N memory and stops at 5,000 rows. "auto" is
            exact up to 500 rows, takes 200 points up to 2,000 rows, and 100 beyond.
        steps: The number of full-batch Adam steps.
        orthogonality, low_rank, conservation: The penalties' weights. `low_rank` decays a hundredfold over the fit.

    Attributes:
        embedding_: The latent points of the training rows, in the order in which they were given.
    """

    _most_refits = 1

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
        ranks, given = self._signal_ranks(x), self._private_sizes(self.n_private)
        if self.n_shared is None:
            n_shared = min(max(ranks.values()), _MAX_SHARED)
        else:
            n_shared = whole_number("n_shared", self.n_shared, 1)
        return FactorLayout(self._views, n_shared, {v: given.get(v, min(r, _MAX_PRIVATE)) for v, r in ranks.items()})

    def _start(self, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
        latent = factors + 0.01 * np.random.default_rng(self.seed_).standard_normal(factors.shape)
        return latent / np.sqrt((latent**2).mean(axis=0))

    def _penalty(self, latent: Array, done: Array) -> Array:
        layout, n = self._layout, len(latent)
        typical = layout.n_shared + np.mean(list(layout.n_private.values()))
        gram = latent.T @ latent * (_REFERENCE_ENERGY / (n * typical))  # unit-variance latents have the views' energy
        spaces = [space for space in (np.arange(layout.n_shared), *map(layout.private, layout.views)) if len(space)]
        overlap = sum((gram[np.ix_(a, b)] ** 2).sum() for a, b in itertools.combinations(spaces, 2))
        rank = sum(jnp.linalg.slogdet(jnp.eye(len(a)) + gram[np.ix_(a, a)])[1] for a in spaces)
        lost = sum((_REFERENCE_ENERGY - jnp.diag(gram)[layout.factors(view)].sum()) ** 2 for view in layout.views)
        total = self.orthogonality * overlap + self.low_rank * 0.01**done * rank + self.conservation * lost
        return total * n / _REFERENCE_ROWS
