"""Two views made from three known signals (Kang and Choi 2011, first experiment)."""

import numpy as np
from sklearn.utils import check_random_state, check_scalar

from mvh.data.views import Views

N_COLUMNS = 20
NOISE_STD = 0.1


def make_synthetic(
    n: int = 4500, *, random_state: int | np.random.RandomState | None = None
) -> tuple[Views, np.ndarray, np.ndarray]:
    """Generate views "x" and "y" of 20 columns that share one signal and each have one of their own.

    Each view is a random projection of its two signals, plus Gaussian noise of variance 0.01, plus the
    correlated noise 0.02 sin(3.6 pi t). Every seed has its own projections, so take training and test rows from
    one call. Rows are independent draws, and any slice of them is a fair split.

    Args:
        n: the number of rows.
        random_state: the seed of the projections, of t and of the noise.

    Returns:
        The views, each (n, 20). The signals, (n, 3): sin(2 pi t), which is shared; cos(pi^2 t), private to "x"; and
        sin(sqrt(5) pi t), private to "y". And t, (n,), which is uniform on [-1, 1].

    Examples:
        >>> views, signals, t = make_synthetic(100, random_state=0)
        >>> list(views), views["x"].shape, signals.shape
        (['x', 'y'], (100, 20), (100, 3))
    """
    check_scalar(n, "n", (int, np.integer), min_val=1)
    rng = check_random_state(random_state)
    projections = rng.standard_normal((2, 2, N_COLUMNS))
    t = rng.uniform(-1, 1, n)
    signals = np.stack([np.sin(2 * np.pi * t), np.cos(np.pi**2 * t), np.sin(np.sqrt(5) * np.pi * t)], axis=1)
    correlated_noise = 0.02 * np.sin(3.6 * np.pi * t)[:, None]
    views = {
        name: signals[:, [0, private]] @ projection + rng.normal(0, NOISE_STD, (n, N_COLUMNS)) + correlated_noise
        for name, private, projection in zip("xy", (1, 2), projections, strict=True)
    }
    return Views(views), signals, t
