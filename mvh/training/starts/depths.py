"""Counts as the start sees them."""

import numpy as np

from mvh.families import Family, Multinomial


def at_mean_depth(family: Family, x: np.ndarray) -> np.ndarray:
    """A view's flattened rows. A multinomial's are scaled to the mean depth, and its empty ones become gaps."""
    table = x.reshape(len(x), -1)
    if not isinstance(family, Multinomial):
        return table
    seen = ~np.isnan(table)
    usual = np.nansum(table, axis=0, dtype=float) / np.maximum(seen.sum(axis=0), 1)
    totals = np.nansum(table, axis=1, dtype=float)
    return table * (seen @ usual / np.where(totals > 0, totals, np.nan)).astype(table.dtype)[:, None]
