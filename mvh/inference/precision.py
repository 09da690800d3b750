"""Full-precision matrix products in the compiled programs that factorise a matrix.

By default a GPU rounds the operands of a matrix product to 10 bits of mantissa, and a TPU to 7. A Schur complement is
a small difference of large products, so that rounding can leave it with no Cholesky factor, or with a wrong one. Its
terms are derivatives of the whole energy, so the choice is made for an energy, and not product by product.
"""

import functools
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params

from mvh.energies.base import Energy
from mvh.energies.tracing import Step, trace
from mvh.inference.plan import gibbs_plan, graph_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LINEAR_ALGEBRA = frozenset(
    value for value in (*vars(jax.lax.linalg).values(), jax.lax.linear_solve_p) if isinstance(value, Primitive)
)


def precise_if_factorising(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make every product in a function ask for the highest precision, if an energy among its arguments `factorises`.

    The energy may be inside another argument, such as a stack of energies. Put this decorator below `jax.jit`, so
    that the choice is made once for each compilation.
    """

    @functools.wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        parts = jax.tree.leaves((args, kwargs), is_leaf=lambda part: isinstance(part, Energy))
        if not any(factorises(part) for part in parts if isinstance(part, Energy)):
            return function(*args, **kwargs)
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def factorises(energy: Energy) -> bool:
    """Whether the energy's own formula factorises a matrix, or inference would factorise a part of its Hessian."""
    model = graph_of(energy)
    if any(form.kind == "gaussian" for form in model.structure.forms):
        return True
    # Which blocks are solved together depends on which hidden block, if any, is free to be the mixture indicator.
    if any(gibbs_plan(model, model.hidden.keys() - {indicator}).dense for indicator in (*model.hidden, None)):
        return True
    return _has_linear_algebra(trace(energy).steps)


def _has_linear_algebra(steps: Iterable[Step | JaxprEqn]) -> bool:
    """Whether any of these operations, or of those in their loops, branches and calls, factorises or solves."""
    return any(
        step.primitive in _LINEAR_ALGEBRA
        or any(_has_linear_algebra(inner.eqns) for inner in jaxprs_in_params(step.params))
        for step in steps
    )
