"""A user's own Markov kernels, and the energy that carries them to wherever chains are run."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
from jax import Array

from mvh._snapshot import Snapshot
from mvh.energies.base import Energy, State, check_names, inputs_of


class Kernel(Protocol):
    """A Markov transition for one block of one chain. Any object with these two methods is a kernel.

    Both methods run inside `jit` and `vmap`. The kernel holds settings only.
    """

    def init(self, x: Array) -> Any:
        """What the kernel carries from step to step, for a chain that starts at `x`: a pytree of arrays, or None."""

    def step(self, key: Array, log_density: Callable[[Array], Array], x: Array, state: Any) -> tuple[Array, Any]:
        """Move `x` in a way that leaves `log_density` invariant.

        Args:
            key: A JAX random key for this step alone.
            log_density: The block's unnormalised conditional log density, `shape` -> scalar. It changes from step to
                step, so its values must not be kept in `state`.
            x: The block's current values, in its family's `shape`. They need not be those that the last step returned.
            state: From `init`, or from the previous step.

        Returns:
            The new values; and the next state, with the structure, shapes and dtypes of `state`.
        """


Sampler = Mapping[str, Kernel]
"""Block name -> the kernel to use in place of the derived one."""


class Sampled(Energy):
    """The same distribution as a model, with a user's kernels on some blocks. Make one with `with_sampler`.

    Those blocks are opaque to the structure analysis. No algorithm then finds a closed form for them, so wherever they
    are free they must be sampled, and `bind` hands their kernels to the sweep that does it.
    """

    def __init__(self, model: Energy, sampler: Sampler) -> None:
        self.model = model
        self.visible = model.visible
        self.hidden = model.hidden
        self.inputs = inputs_of(model)
        self.snapshot = Snapshot(dict(sampler))

    def energy(self, s: State) -> Array:
        return self.model.energy({name: _own_kernel(x) if name in self.snapshot.value else x for name, x in s.items()})


@jax.custom_jvp
def _own_kernel(x: Array) -> Array:
    """The identity. The analysis assumes nothing about a function that has a custom derivative."""
    return x


_own_kernel.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def with_sampler(energy: Energy, sampler: Sampler | None) -> Energy:
    """Check a caller's `sampler`, and attach it to an energy.

    Returns:
        An energy that shares this one's parameters; or the energy itself, if there are no kernels.
    """
    if sampler is None:
        return energy
    if not isinstance(sampler, Mapping):
        raise ValueError(
            f"`sampler` must map block names to kernels, as in {{{next(iter(energy.blocks))!r}: kernel}}; got"
            f" {sampler!r}."
        )
    for name in sampler.keys() & inputs_of(energy).keys():
        raise ValueError(f"`sampler` names the input {name!r}, but an input is never sampled. Leave it out.")
    check_names(sampler, energy.blocks, "sampler")
    for name, kernel in sampler.items():
        if isinstance(kernel, type) or not all(callable(getattr(kernel, method, None)) for method in ("init", "step")):
            raise ValueError(
                f"sampler[{name!r}] must be an object with the methods init(x) and step(key, log_density, x, state);"
                f" got {kernel!r}."
            )
    return Sampled(energy, sampler) if sampler else energy


def without_sampler(energy: Energy) -> Energy:
    """The energy that `with_sampler` was given."""
    return energy.model if isinstance(energy, Sampled) else energy


def sampler_of(energy: object) -> Sampler:
    """The kernels that `with_sampler` attached to an energy. There may be none."""
    return energy.snapshot.value if isinstance(energy, Sampled) else {}
