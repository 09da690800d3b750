"""An energy made conditional on covariates, by shifting the fields of its visible blocks.

With z the covariates' design vector, a block x gets the term `-x . b(z)`. That alone would leave the hidden units
reading the covariates' effect off x, so it comes with one of two corrections:

- If x is coupled only to one categorical hidden unit k, the change in each component's log normaliser is added back.
  The distribution of k is then the same for all z, and `p(x | k, z)` is the old one with its field shifted.
- Otherwise the energy is evaluated at `x - d(z)`, where d is the covariates' effect on the mean of x. The hidden units'
  fields then have the same mean for all z. This is the first correction to first order in the couplings.

Both are linear in each block, so the energy keeps its structure, and any exact inference that it had.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from mvh.energies.base import Energy, State, has_penalty, inputs_of
from mvh.energies.family_parameters import with_learned
from mvh.energies.one_hot import is_one_class
from mvh.energies.structure import structure
from mvh.families import Family, Gaussian

DESIGN = "covariate design:"
"""The name of the input block that holds the covariates' design vector. No view's block can have it."""


class Shift(nnx.Module):
    """The effects of the covariates on one block. Each is a matrix (1 + design columns, size), an intercept first.

    The field's is an estimate plus a trained correction, so that weight decay pulls it towards the estimate.
    """

    def __init__(self, family: Family, n_columns: int) -> None:
        self.family = family
        self.on_mean = nnx.Variable(jnp.zeros((1 + n_columns, family.size)))
        self.on_field = nnx.Variable(jnp.zeros((1 + n_columns, family.size)))
        self.correction = nnx.Param(jnp.zeros((1 + n_columns, family.size)))

    def mean(self, design: Array) -> Array:
        """d(z), in the block's shape. For a block with a fixed total, it is the change in the proportions."""
        return self._at(design, self.on_mean[...])

    def field(self, design: Array) -> Array:
        """b(z), in the block's shape."""
        return self._at(design, self.on_field[...] + self.correction[...])

    def _at(self, design: Array, weights: Array) -> Array:
        return (weights[0] + jnp.dot(design, weights[1:], precision="highest")).reshape(self.family.shape)


class WithCovariates(Energy):
    """An energy with the covariates' design as one more input. Make one with `with_shifts`.

    Attributes that it lacks are read from `model`, the energy at the covariates' average.
    """

    def __init__(self, model: Energy, n_columns: int, names: Collection[str]) -> None:
        self.model = model
        self.visible = model.visible
        self.hidden = model.hidden
        self.inputs = inputs_of(model) | {DESIGN: Gaussian(n_columns)}
        self._normalisable = model._normalisable
        self._shared_blocks = model._shared_blocks
        self.shifts = nnx.Dict({name: Shift(model.visible[name], n_columns) for name in names})
        self.indicators = tuple((name, _indicator_of(model, name)) for name in names)
        """Each shifted block, with the categorical hidden unit that is its only neighbour, or None."""

    def energy(self, s: State) -> Array:
        moved = dict(s)
        total = jnp.zeros(())
        for name, indicator in self.indicators:
            shift, x = self.shifts[name], s[name]
            field = shift.field(s[DESIGN])
            size = x.sum() if shift.family.has_fixed_total else 1.0
            total -= jnp.sum(x * field)
            if indicator is None:
                moved[name] = x - size * shift.mean(s[DESIGN])
            else:
                total += size * (s[indicator].ravel() @ self._normaliser_changes(s, name, indicator, field))
        own = {**inputs_of(self.model), **self.model.blocks}
        return total + self.model.energy({name: moved[name] for name in own})

    def _normaliser_changes(self, s: State, name: str, indicator: str, shift: Array) -> Array:
        """For each class of the indicator, how much a shift of its field adds to the block's log normaliser."""
        model = self.model
        family = with_learned(model, {name: model.visible[name]})[name]
        others = {block: f._reference_state() for block, f in model.blocks.items()}
        others |= {block: s[block] for block in inputs_of(model)}

        def change(k: Array) -> Array:
            state = others | {indicator: k.reshape(model.hidden[indicator].shape)}
            natural = family._natural_from_gradient(jax.grad(lambda x: -model.energy(state | {name: x})))
            if family.has_fixed_total:  # For each count.
                return jax.nn.logsumexp(natural.field + shift) - jax.nn.logsumexp(natural.field)
            shifted = natural._replace(field=natural.field + shift)
            return jnp.sum(family.log_partition(shifted) - family.log_partition(natural))

        return jax.vmap(change)(jnp.eye(model.hidden[indicator].size))

    def constrain(self) -> None:
        self.model.constrain()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)


class PenalisedWithCovariates(WithCovariates):
    """The same, for an energy that has a penalty."""

    def penalty(self) -> Array | float:
        return self.model.penalty()


def with_shifts(energy: Energy, n_columns: int, names: Collection[str]) -> WithCovariates:
    """Make an energy conditional on a design vector of this length, with a shift of zero for these visible blocks.

    Raises:
        ValueError: if one of the blocks can't be shifted.
    """
    title = type(energy).__name__
    remedy = f"or give {title}'s constructor an argument `covariates`, and condition on them in the energy itself."
    for name in names:
        if name not in energy.visible:
            raise ValueError(
                f"covariates can't be taken out of {name!r}, an input of {title} that isn't Gaussian. Make it a"
                f" covariate too, fit it with families={{{name!r}: 'gaussian'}}, {remedy}"
            )
        family = energy.visible[name]
        if family._has_field_bounds or not (family._is_bounded or structure(energy).form[name].kind == "independent"):
            raise ValueError(
                f"covariates can't shift the field of {name!r} ({type(family).__name__}) in {title}, because a shift"
                f" could leave it with no distribution. Use another family for it, {remedy}"
            )
    return (PenalisedWithCovariates if has_penalty(energy) else WithCovariates)(energy, n_columns, names)


def _indicator_of(energy: Energy, name: str) -> str | None:
    """The single categorical hidden unit given which a block's units are independent of all else, if there is one."""
    graph = structure(energy)
    near = graph.neighbours[name] & energy.blocks.keys()
    if len(near) != 1 or graph.form[name].kind != "independent":
        return None
    (other,) = near
    return other if other in energy.hidden and is_one_class(energy.hidden[other]) else None
