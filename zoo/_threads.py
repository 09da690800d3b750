"""Running independent pieces of NumPy work side by side.

On matrices of a few hundred rows, one factorisation gains little from several BLAS threads, but several factorisations
can run at once, since NumPy releases the interpreter's lock. Each piece is computed as it would be alone, so results
don't depend on the number of threads.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_LEAST_WORK = 5e6
"""With fewer multiplications in a piece, the threads would spend their time waiting for the interpreter."""
_MAX_THREADS = 5
"""One for each fold of a cross-validation. Every thread holds the temporaries of its own piece."""
_THREAD_NAME = "mvh-worker"


def concurrently(function: Callable[[Item], Result], items: Sequence[Item], work: float) -> list[Result]:
    """Apply a function to each item, on several threads if that pays. A call inside another uses no more threads.

    Args:
        function: it must not change anything that another item reads.
        items: its arguments.
        work: about how many multiplications one item takes.
    """
    is_nested = threading.current_thread().name.startswith(_THREAD_NAME)
    n_threads = 1 if is_nested or work < _LEAST_WORK else min(len(items), _MAX_THREADS, _most_threads())
    if n_threads <= 1:
        return list(map(function, items))
    # scikit-learn changes the warning filters while it checks an array, and threads may restore them out of turn.
    with warnings.catch_warnings(), ThreadPoolExecutor(n_threads, _THREAD_NAME) as pool:
        return list(pool.map(function, items))


def _most_threads() -> int:
    """OpenMP's limit, which scikit-learn follows too. `OMP_NUM_THREADS` sets it, as joblib does in its workers."""
    return min((library["num_threads"] for library in _openmp().info()), default=1)


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
