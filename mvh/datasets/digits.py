"""Real data that needs no download."""

import numpy as np
from sklearn.datasets import load_digits

from mvh.data.views import Views


def load_digit_halves() -> tuple[Views, np.ndarray]:
    """Return scikit-learn's 1,797 handwritten digits cut down the middle, and the digit each row shows.

    The views "left" and "right" are `(1797, 32)`: 8 rows of 4 pixels, with ink from 0 to 16. Rows are grouped by
    writer, so a slice tests on new writers and a shuffled split on new digits by the same ones.
    """
    digits = load_digits()
    halves = zip(("left", "right"), np.split(digits.images, 2, axis=2), strict=True)
    return Views({name: half.reshape(len(half), -1) for name, half in halves}), digits.target
