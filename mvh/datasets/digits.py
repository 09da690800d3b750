"""The left and right halves of handwritten digits: two views of real data that need no download."""

import numpy as np
from sklearn.datasets import load_digits

from mvh.data.views import Views


def load_digit_halves() -> tuple[Views, np.ndarray]:
    """Load scikit-learn's 1,797 handwritten digits, cut down the middle.

    The rows are grouped by writer, so a slice tests on new writers, and a shuffled split on new digits by the same
    writers.

    Returns:
        The views "left" and "right", each (1797, 32): 8 rows of 4 pixels, with ink from 0 to 16. And the digit that
        each row shows, (1797,).

    Examples:
        >>> views, digits = load_digit_halves()
        >>> list(views), views["left"].shape, digits[:3].tolist()
        (['left', 'right'], (1797, 32), [0, 1, 2])
    """
    digits = load_digits()
    halves = zip(("left", "right"), np.split(digits.images, 2, axis=2), strict=True)
    return Views({name: half.reshape(len(half), -1) for name, half in halves}), digits.target
