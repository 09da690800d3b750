"""One BLAS thread, for runs of many small factorisations.

NumPy, SciPy and XLA each keep a pool of threads that spin while they wait. Taking turns on matrices of a few hundred
rows, the pools get in each other's way: on two cores the default fit took over twice as long.
"""

import contextlib
import functools
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  # Its BLAS must be loaded for the controller to find it.
from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context manager, or a decorator once called. It puts the previous limits back."""
    with _controller().limit(limits=1, user_api="blas"):
        yield
