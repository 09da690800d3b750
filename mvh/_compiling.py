"""How hard XLA optimises a program for a CPU.

An energy's programs have hundreds of small kernels, and XLA spends about 15 ms on each. On small data that is most of
a fit. Without optimisation they compile two to six times faster. Matrix products and factorisations are library calls,
which lose nothing by it, but elementwise arithmetic takes about four times as long. So it suits a program that runs
only a few times, or that is mostly linear algebra. Results differ only by rounding.

Accelerators keep XLA's defaults, and an option that is set in the environment variable `XLA_FLAGS` is left as it is.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])

_QUICK = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
_OPTIMISED = {"xla_backend_optimization_level": 1}
"""The levels above this one take a quarter longer to compile, and make a training step no faster."""


def quick_jit(function: Function, static_argnums: int | tuple[int, ...] = ()) -> Function:
    """`jax.jit` for a function that runs once or twice, such as an initialiser: it compiles quickly and runs slower.

    Inside another JAX transformation it is an ordinary `jax.jit`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(quick_jit(jnp.full, static_argnums=0)(2, 1.5))
        [1.5 1.5]
    """
    program = jax.jit(function, static_argnums=static_argnums)

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        # Only the outermost program takes compiler options. While one is being traced, even a constant is a tracer.
        is_nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((arguments, jax.device_put(0))))
        return (program if is_nested else with_effort(program, static_argnums, quick=True))(*arguments)

    return cast(Function, run)


@functools.lru_cache(maxsize=256)
def with_effort(program: Any, static_argnums: int | tuple[int, ...], *, quick: bool) -> Any:
    """A jitted function that compiles quickly, or else runs quickly. It can't be called inside another.

    The two forms of a program share its trace. `static_argnums` must be those of the program.
    """
    if jax.default_backend() != "cpu":
        return program
    options = {
        name: value
        for name, value in (_QUICK if quick else _OPTIMISED).items()
        if name not in os.environ.get("XLA_FLAGS", "") and _is_known(name, value)
    }
    return jax.jit(program, static_argnums=static_argnums, compiler_options=options) if options else program


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    """Whether this release of XLA has an option. It promises none of them, and refuses those that it has dropped."""
    try:
        jax.jit(lambda: (), compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
