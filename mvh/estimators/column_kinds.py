"""Which of a view's columns go into which block, and the checks that a block's columns must pass."""

from collections.abc import Sequence

import numpy as np

from mvh.data.containers import Table
from mvh.data.messages import count, listing
from mvh.estimators.survey import Survey
from mvh.families import Binomial, Categorical, Family
from mvh.families.names import FAMILIES

Part = tuple[Family, np.ndarray]
"""A family, and the flat column of each of its units."""

_LEAST_COUNT_COLUMNS = 10


def parts_of(table: Table, found: Survey, request: str | None, supported: Sequence[str] | None) -> list[Part]:
    """Group a view's columns by kind."""
    is_label = found.is_label
    numeric = ~is_label & ~found.empty
    varying = ~found.constant & ~found.empty
    kinds = np.full(table.width, "", object)
    if request is not None:
        kinds[numeric] = request
    elif found.binary[numeric].all():
        kinds[numeric] = "bernoulli"
    else:
        kinds[numeric] = "gaussian"
        is_table = table.is_frame
        are_counts = not is_label.any() and np.all((found.whole & (found.low >= 0))[numeric])
        flags = np.array([dtype.kind == "b" for dtype in table.dtypes])
        if found.binary[numeric & varying].all() and (numeric & varying).any():
            kinds[numeric] = np.where(found.binary[numeric], "bernoulli", "")
        elif (is_table or is_label.any()) and (flags.any() or not are_counts):
            kinds[numeric & varying & found.binary] = "bernoulli"
    if request is None and supported is not None:
        fallback = "gaussian" if "gaussian" in supported else next((s for s in supported if s != "categorical"), "")
        if fallback:
            kinds[[kind not in ("", *supported) for kind in kinds]] = fallback
    for position, labels in found.classes.items():
        kinds[position] = len(labels) if len(labels) > 1 else ""

    # Columns without information are left out where that costs the view nothing: not its shape, and not its last block.
    discrete = np.array([kind != "" and (isinstance(kind, int) or FAMILIES[kind].discrete) for kind in kinds])
    kinds[~varying & ~discrete] = ""
    distinct = list(dict.fromkeys(kinds[kinds != ""]))
    if not distinct or (len(distinct) == 1 and len(table.shape) > 1):
        kind = distinct[0] if distinct else (supported or ["gaussian"])[0]
        stray = (kinds != kind) & ~found.empty & (is_label | isinstance(kind, int) | (kind == "bernoulli"))
        if not distinct or not stray.any():
            return [(_family(kind, table.shape or (1,), found, kinds != ""), np.arange(table.width))]
    return [(_family(k, (int(np.sum(kinds == k)),), found, kinds == k), np.flatnonzero(kinds == k)) for k in distinct]


def _family(kind: str | int, shape: tuple[int, ...], found: Survey, columns: np.ndarray) -> Family:
    """`kind` is a family's name, or a number of classes."""
    if isinstance(kind, int):
        return Categorical(shape, classes=kind)
    if kind == "binomial":
        return Binomial(shape, trials=int(found.high[columns].max(initial=1)))
    return FAMILIES[kind](shape)


def family_notes(table: Table, found: Survey, columns: np.ndarray) -> list[str]:
    """Notes on those of these columns, inferred to be Gaussian, that the family suits badly."""
    low, mean, high, std = (x[columns] for x in (found.low, found.mean, found.high, found.std))
    # A Gaussian of this mean and deviation has at least 5% of its mass below zero.
    skewed = (low >= 0) & (mean < 1.645 * std) & (high - mean > 2 * (mean - low))
    if len(columns) >= _LEAST_COUNT_COLUMNS and np.all(found.whole[columns] & (low >= 0)) and skewed.mean() > 0.5:
        return [
            f"View {table.name!r} looks like raw counts, and is fitted as Gaussian. So predictions can be negative, and"
            " the leading factor may only be each row's total, such as its sequencing depth. Divide each row by its"
            f" total and take log1p, or pass families={{{table.name!r}: 'multinomial'}} (--family)."
        ]
    if not skewed.any():
        return []
    return [
        f"View {table.name!r} has {count(skewed.sum(), 'positive, skewed column')} fitted as Gaussian, so predictions"
        f" can be negative: {listing(map(table.column, columns[skewed]))}. Fit the log1p of such a column, and undo"
        " it with expm1."
    ]


def check_resolution(table: Table, found: Survey, columns: np.ndarray) -> None:
    """Refuse unscaled columns whose variation float32 would round away."""
    for position in columns[found.std[columns] < 1e-6 * np.abs(found.mean[columns])]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} varies by only {found.std[position]:.3g} around"
            f" {found.mean[position]:.3g}, which float32 can't resolve. Subtract the offset, or fit it as Gaussian with"
            " scale=True."
        )


def check_bag(table: Table, found: Survey, columns: np.ndarray) -> None:
    """Refuse a multinomial view whose shares or totals could never be known."""
    if len(columns) < 2:
        raise ValueError(
            f"View {table.name!r} has one column of counts, and the multinomial family shares a total among several."
            f" Use families={{{table.name!r}: 'poisson'}}."
        )
    for position in columns[found.empty[columns]]:
        raise ValueError(
            f"Column {table.column(position)!r} of view {table.name!r} is empty, so no row of this multinomial view"
            " has a known total. Leave the column out, or fill it with 0."
        )
