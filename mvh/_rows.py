"""Grouping rows by their pattern of flags."""

import numpy as np


def alike(flags: np.ndarray) -> list[np.ndarray]:
    """The numbers of the equal rows of a boolean table, group by group, in order of first appearance."""
    if len(flags) and (flags == flags[0]).all():
        return [np.arange(len(flags))]
    groups: dict[bytes, list[int]] = {}
    for i, row in enumerate(np.packbits(flags, axis=1)):
        groups.setdefault(row.tobytes(), []).append(i)
    return [np.array(rows) for rows in groups.values()]
