"""An energy's conditionals and its Gibbs sweep as StableHLO, to run where mvh is not installed."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.export import Exported

from mvh.energies.base import Energy, State, inputs_of
from mvh.energies.conditionals import conditional, naturals
from mvh.energies.structure import structure
from mvh.inference.gibbs import gibbs

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(energy: Energy, *, platforms: Sequence[str] = ("cpu", "cuda", "tpu")) -> dict[str, Exported]:
    """Name -> `jax.export.Exported`, with the parameters built in, for any number of rows.

    Under a block's name is its conditional, if that has a closed form. It takes a dict of every other block and every
    input; a `Multinomial` or lone block also takes its own values. It gives a dict of the `mean` and `variance` of
    `mvh.conditional`, and the natural parameters, such as `field` and `precision`; or `scale_tril` for Gaussian units
    that interact.

    Under "gibbs" is one sweep, `(key, state) -> state`, as `mvh.gibbs` with `steps=1`. If a block has that name, the
    sweep's gains underscores until it is free.

    Exported code checks no values: where mvh would raise `DivergenceError`, it gives NaN.
    """
    forms, families = structure(energy).form, {**energy.blocks, **inputs_of(energy)}
    chosen = [platforms] if isinstance(platforms, str) else list(platforms or ())
    if not chosen or len(set(chosen)) < len(chosen) or not set(chosen) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be some of {_PLATFORMS}, each once; got {platforms!r}.")
    (rows,) = jax.export.symbolic_shape("rows")
    state = {name: jax.ShapeDtypeStruct((rows, *f.shape), jnp.result_type(float)) for name, f in families.items()}

    exported = {}
    for name in energy.blocks:
        if forms[name].kind != "generic":
            given = {
                other: x for other, x in state.items() if other != name or families[name]._has_fixed_total
            } or state
            function = jax.jit(functools.partial(_conditional, energy, name))
            exported[name] = jax.export.export(function, platforms=chosen)(given)
    sweep_name = "gibbs"
    while sweep_name in families:
        sweep_name += "_"
    sweep = jax.jit(functools.partial(_sweep, energy))
    exported[sweep_name] = jax.export.export(sweep, platforms=chosen)(jax.eval_shape(jax.random.key, 0), state)
    return exported


def _conditional(energy: Energy, name: str, state: State) -> dict[str, Array]:
    with jax.default_matmul_precision("highest"):
        law = conditional(energy, name, state)
        moments = {"mean": law.mean, "variance": law.variance}
    if structure(energy).form[name].kind == "gaussian":
        return moments | {"scale_tril": jnp.broadcast_to(law.scale_tril, (*law.mean.shape, law.mean.shape[1]))}
    return moments | energy.blocks[name]._named(naturals(energy, name, state)[0])


def _sweep(energy: Energy, key: Array, state: State) -> State:
    return gibbs(key, energy, state, steps=1)
