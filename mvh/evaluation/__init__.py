"""Metrics, comparisons, plots and reports."""

from mvh._lazy import lazy_getattr

_HOMES = {
    "compare": "comparison",
    "average_precision": "metrics",
    "interval_coverage": "metrics",
    "precision_recall_area": "metrics",
    "precision_recall_curve": "metrics",
    "scaled_rmse": "metrics",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
