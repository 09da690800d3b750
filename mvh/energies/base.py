"""`Energy`, the class that a model's author subclasses, and the checks on the states that callers pass with one."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.typing import ArrayLike

from mvh.errors import DivergenceError
from mvh.families.base import Family

State = dict[str, Array]
"""Block name -> values."""


class Blocks(Mapping[str, Family]):
    """An immutable, ordered, hashable mapping of names to families, so that compiled code can be keyed on it."""

    def __init__(self, blocks: Mapping[str, Family]) -> None:
        for name, family in blocks.items():
            if not isinstance(name, str) or not isinstance(family, Family):
                raise TypeError(f"Blocks map a name to a family such as mvh.Bernoulli(8); got {name!r}: {family!r}.")
        self._blocks = dict(blocks)

    def __getitem__(self, name: str) -> Family:
        return self._blocks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __or__(self, other: Mapping[str, Family]) -> "Blocks":
        return Blocks({**self, **other})

    def __repr__(self) -> str:
        return repr(self._blocks)


class Energy(nnx.Module):
    """A model: `p(s)` is proportional to `exp(-energy(s))` times each family's base measure.

    A subclass sets `visible` and `hidden` (name -> family) and defines `energy`. Everything else is derived.

    It may also set `inputs` (name -> family): blocks that are always given and never modelled, so that the model is
    `p(visible, hidden | inputs)`. They are keys of `s`, and may pass through any deterministic Flax network.

    Examples:
        >>> import mvh
        >>> from flax import nnx
        >>> class RBM(mvh.Energy):
        ...     def __init__(self, views, *, rngs):
        ...         self.visible, self.hidden = views, {"h": mvh.Bernoulli(4)}
        ...         self.own = nnx.Dict({name: mvh.Unary(family) for name, family in self.blocks.items()})
        ...         self.link = mvh.Coupling(views["x"], self.hidden["h"], rngs=rngs)
        ...
        ...     def energy(self, s):
        ...         return self.own["x"](s["x"]) + self.own["h"](s["h"]) + self.link(s["x"], s["h"])
        >>> list(RBM({"x": mvh.Bernoulli(6)}, rngs=nnx.Rngs(0)).blocks)
        ['x', 'h']
    """

    visible: Mapping[str, Family] = Blocks({})
    hidden: Mapping[str, Family] = Blocks({})
    inputs: Mapping[str, Family] = Blocks({})
    _normalisable: bool = False
    """Whether Z is finite for any parameters, so that a fit needn't check."""
    _initialize_takes_missing_values: bool = False
    """Whether version 0.1.0 initialised it from rows that were not imputed, as a fit that it began still must."""
    _shared_blocks: tuple[str, ...] = ()
    """Hidden blocks that a stack must not take for private ones, although they may touch only one modelled view."""

    def __setattr__(self, name: str, value: Any) -> None:
        frozen = name in ("visible", "hidden") or (name == "inputs" and _names_families(value))
        super().__setattr__(name, Blocks(value) if frozen else value)

    @property
    def blocks(self) -> Blocks:
        """The blocks that are modelled: the visible ones, then the hidden ones."""
        if clash := sorted(self.visible.keys() & self.hidden.keys()):
            raise ValueError(f"{clash[0]!r} names both a view and a hidden block. Rename one of them.")
        return Blocks({**self.visible, **self.hidden})

    def energy(self, s: State) -> Array:
        """The scalar energy of one example, given as block name -> array of shape `family.shape`."""
        raise NotImplementedError(f"{type(self).__name__} must define energy(self, s).")

    def penalty(self) -> Array | float:
        """Optional: a scalar function of the parameters, which training adds to the loss of every step."""
        return 0.0

    def constrain(self) -> None:
        """Optional: move the parameters back into their allowed set. Runs after each update."""

    def initialize(self, data: State) -> None:
        """Optional: set the parameters from training rows, name -> (rows, *shape), whose missing values are imputed.

        Defining it replaces the initialisers that terms bring; `mvh.extend.initialize_terms` runs those.
        """


def energies_in(model: nnx.Module) -> list[Energy]:
    """The model itself if it is an energy, and otherwise the outermost energies in it, such as a stack's layers."""
    return [x for x in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Energy)) if isinstance(x, Energy)]


def has_penalty(energy: Energy) -> bool:
    """Whether the energy's class defines `penalty` as a method that needs no arguments.

    An energy is free to use the name for something else: a number, a layer, a property, a method with arguments, or
    a method that `energy` itself calls.
    """
    defined = inspect.getattr_static(energy, "penalty")
    if defined is Energy.penalty or "penalty" in vars(energy) or not inspect.isroutine(defined):
        return False
    methods = (getattr(vars(cls).get("energy"), "__code__", None) for cls in type(energy).__mro__)
    if any(code is not None and "penalty" in code.co_names for code in methods):
        return False
    try:
        inspect.signature(energy.penalty).bind()
    except TypeError:
        return False
    return True


def total_penalty(model: nnx.Module) -> Array | float:
    """The sum of the penalties of the energies in a model."""
    total: Array | float = 0.0
    for energy in filter(has_penalty, energies_in(model)):
        value = energy.penalty()
        is_number = isinstance(value, jax.Array | np.ndarray | np.number | float | int)
        if not is_number or jnp.shape(value) != () or jnp.iscomplexobj(value):
            got = f"an array of shape {jnp.shape(value)}" if is_number else type(value).__name__
            raise ValueError(
                f"{type(energy).__name__}.penalty must return a real scalar, which training adds to the loss; it"
                f" returned {got}. Sum its terms, or rename the method if it is something else."
            )
        total = total + value
    return total


def inputs_of(energy: Energy) -> Blocks:
    """The energy's input blocks.

    An energy is free to use the attribute for something else: a layer, a size, or some of its visible blocks.
    """
    inputs = energy.inputs
    if not _names_families(inputs) or inputs.keys() <= energy.visible.keys():
        return Blocks({})
    if clash := sorted(inputs.keys() & energy.blocks.keys()):
        role = "visible" if clash[0] in energy.visible else "hidden"
        raise ValueError(f"{clash[0]!r} is both an input and a {role} block. Take it out of one of the two.")
    return Blocks(inputs)


def doubled_inputs(energy: Energy) -> list[str]:
    """The blocks that are named in `inputs` and in `visible` alike, and are therefore modelled."""
    if _names_families(energy.inputs) and energy.inputs.keys() < energy.visible.keys():
        return list(energy.inputs)
    return []


def _names_families(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) > 0 and all(isinstance(f, Family) for f in value.values())


def concrete(x: Any) -> np.ndarray | None:
    """The array's values, or None while tracing or if other processes hold part of it."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def laid_out_freely(x: Any) -> Any:
    """The same shards, on a mesh whose axes are left to the compiler. `jax.make_mesh` makes them explicit."""
    if isinstance(x, jax.core.Tracer) or not isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
        return x
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(x, NamedSharding(mesh, sharding.spec))


def check_names(names: Iterable[str], blocks: Blocks, argument: str) -> None:
    """Refuse a name that is not a block's."""
    for name in names:
        if name not in blocks:
            raise ValueError(f"`{argument}` names {name!r}, which is not a block. The blocks are {list(blocks)}.")


def checked_state(state: Mapping[str, ArrayLike], blocks: Blocks, needed: Collection[str], argument: str) -> State:
    """The needed blocks as finite float arrays that share a leading batch axis."""
    if not isinstance(state, Mapping):
        raise TypeError(f"`{argument}` must map block names to arrays; got {type(state).__name__}.")
    check_names(state, blocks, argument)
    checked = {}
    for name in needed:
        wanted = f"(rows, {', '.join(map(str, blocks[name].shape))})"
        if name not in state:
            raise ValueError(f"`{argument}` lacks the block {name!r}. Give it an array of shape {wanted}.")
        x = jnp.asarray(laid_out_freely(state[name]), float)
        checked[name] = x
        if x.shape[1:] != blocks[name].shape or x.shape[0] == 0:
            raise ValueError(
                f"{argument}[{name!r}] has shape {x.shape}, but {blocks[name]!r} needs {wanted}, with at least one row."
            )
        if (values := concrete(x)) is not None and not np.isfinite(values).all():
            raise ValueError(
                f"{argument}[{name!r}] holds NaN or infinity in row {np.argwhere(~np.isfinite(values))[0, 0]}. Fill "
                "gaps first; to sample those of a visible block, leave them out of the `clamp` of mvh.gibbs."
            )
    rows = {name: x.shape[0] for name, x in checked.items()}
    if len(set(rows.values())) > 1:
        raise ValueError(f"The blocks in `{argument}` must have the same number of rows; got {rows}.")
    return checked


def require_known(x: np.ndarray, subject: str) -> None:
    """Refuse missing values in the rows of an input."""
    if x.size and not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(
            f"{subject} holds NaN or infinity in row {np.argwhere(~np.isfinite(x))[0, 0]}. An input is never inferred: "
            "fill its gaps, or make it a visible block."
        )


def require_proper(proper: ArrayLike, subject: str) -> None:
    """Raise unless every row's flag is set."""
    if (flags := concrete(proper)) is not None and not flags.all():
        raise DivergenceError(
            f"{subject} is not a distribution in row {np.argmin(flags)}: a precision is not positive, or the energy is "
            "not finite. Check the parameters for NaN, give each continuous block a positive quadratic term, and keep "
            "couplings between unbounded blocks small."
        )
