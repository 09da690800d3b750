"""Export of an energy's conditionals and its Gibbs sweep as StableHLO, to run where mvh is not installed."""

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
    """Export an energy's conditionals and Gibbs sweep, with its parameters built in, for any number of rows.

    Exported code checks no values: where mvh would raise `DivergenceError`, it gives NaN.

    Args:
        energy: The model.
        platforms: Some of "cpu", "cuda", "rocm" and "tpu". The devices themselves need not be present.

    Returns:
        Name -> `jax.export.Exported`.

        Under a block's name is its conditional, if that has a closed form. It takes a dict of every other block and
        every input, each `(rows, *shape)`; a `Multinomial` block, or a model's only block, also takes its own values.
        It returns a dict with the `mean` and `variance` of `mvh.conditional`, and either the natural parameters, such
        as `field` and `precision`, or `scale_tril` for Gaussian units that interact.

        Under "gibbs" is one sweep, `(key, state) -> state`, as `mvh.gibbs` with `steps=1`. If a block has that name,
        underscores are appended to the sweep's name until it is unique.

    Examples:
        >>> import jax, mvh
        >>> from flax import nnx
        >>> energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(6)}, rngs=nnx.Rngs(0), n_hidden=3)
        >>> sweep = mvh.export(energy, platforms=["cpu"])["gibbs"]
        >>> state = mvh.init_state(jax.random.key(0), energy, 100)
        >>> sweep.call(jax.random.key(1), state)["x"].shape
        (100, 6)
    """
    forms = structure(energy).form
    families = {**energy.blocks, **inputs_of(energy)}
    targets = [platforms] if isinstance(platforms, str) else list(platforms or ())
    if not targets or len(set(targets)) < len(targets) or not set(targets) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be some of {_PLATFORMS}, each once; got {platforms!r}.")
    (rows,) = jax.export.symbolic_shape("rows")
    state = {name: jax.ShapeDtypeStruct((rows, *f.shape), jnp.result_type(float)) for name, f in families.items()}

    exported = {}
    for name, family in energy.blocks.items():
        if forms[name].kind == "generic":
            continue
        # A multinomial block's own values give its totals, and those of a model's only block give the number of rows.
        needs_itself = family.has_fixed_total or len(state) == 1
        arguments = {other: x for other, x in state.items() if other != name or needs_itself}
        function = jax.jit(functools.partial(_conditional, energy, name))
        exported[name] = jax.export.export(function, platforms=targets)(arguments)

    sweep_name = "gibbs"
    while sweep_name in families:
        sweep_name += "_"
    sweep = jax.jit(functools.partial(_sweep, energy))
    exported[sweep_name] = jax.export.export(sweep, platforms=targets)(jax.eval_shape(jax.random.key, 0), state)
    return exported


def _conditional(energy: Energy, name: str, state: State) -> dict[str, Array]:
    """The moments and parameters of a block's conditional, as plain arrays."""
    with jax.default_matmul_precision("highest"):
        distribution = conditional(energy, name, state)
        moments = {"mean": distribution.mean, "variance": distribution.variance}
    if structure(energy).form[name].kind == "gaussian":
        rows, size = distribution.mean.shape
        return moments | {"scale_tril": jnp.broadcast_to(distribution.scale_tril, (rows, size, size))}
    return moments | energy.blocks[name]._parameter_dict(naturals(energy, name, state)[0])


def _sweep(energy: Energy, key: Array, state: State) -> State:
    return gibbs(key, energy, state, steps=1)
