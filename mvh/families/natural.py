"""The parameters of a block's conditional distribution."""

from typing import Any, NamedTuple, cast

from jax import Array


class Natural(NamedTuple):
    """Natural parameters of independent units: p(x) is proportional to base(x) exp(field x - precision x^2 / 2).

    Both have the shape of the values, after any batch axes. `precision` is None unless the family is `quadratic`.
    """

    field: Array
    precision: Array | None = None


class _Extended(NamedTuple):
    field: Array
    precision: Array | None
    extra: Any


def extended(natural: Natural, extra: Any) -> Natural:
    """These parameters and some more arrays of their shape, which only the family that made them reads."""
    return cast(Natural, _Extended(natural.field, natural.precision, extra))


def extra_of(natural: Natural) -> Any:
    """What `extended` added, or None."""
    return getattr(natural, "extra", None)
