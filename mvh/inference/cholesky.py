"""The inverse of a Cholesky factor, in a form that is safe to map over rows on a CPU.

jaxlib divides a batch of factorisations among XLA's threads, and waits for them on one of those same threads. If a
program has as many independent batches as there are cores, such as one for each layer of a stack, every thread may be
waiting, and the program never ends (seen with jaxlib 0.10.2). So on a CPU the matrices are taken one at a time, and
the derivative needs only products.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular


def inverse_cholesky(matrices: Array) -> Array:
    """The lower-triangular R with `R @ matrix @ R.T` the identity, (..., n, n). NaN unless it is positive definite."""
    if not matrices.size:
        return matrices
    return _of_matrix(matrices) if matrices.ndim == 2 else jax.vmap(inverse_cholesky)(matrices)


def _by_solving(matrix: Array) -> Array:
    return solve_triangular(jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


@jax.custom_jvp
def _of_matrix(matrix: Array) -> Array:
    return jax.lax.platform_dependent(matrix, cpu=sequential_vmap(_by_solving), default=_by_solving)


@_of_matrix.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = _of_matrix(*primals)
    with jax.default_matmul_precision("highest"):
        whitened = factor @ ((tangents[0] + tangents[0].T) / 2) @ factor.T
        lower_half = jnp.tri(len(factor), dtype=factor.dtype) - jnp.eye(len(factor), dtype=factor.dtype) / 2
        return factor, -(whitened * lower_half) @ factor
