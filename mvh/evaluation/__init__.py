"""Metrics, comparisons, plots and reports."""

from mvh._lazy import lazy_getattr

_HOMES = {
    "compare": "comparison",
    "differences": "significance",
    "factor_associations": "factor_tables",
    "factor_stability": "factor_tables",
    "average_precision": "metrics",
    "interval_coverage": "metrics",
    "precision_recall_area": "metrics",
    "precision_recall_curve": "metrics",
    "scaled_rmse": "metrics",
    "plot_explained_variance": "factor_plots",
    "plot_associations": "factor_plots",
    "plot_stability": "factor_plots",
    "plot_latents": "factor_plots",
    "plot_top_weights": "factor_plots",
    "plot_learning_curve": "plots",
    "plot_missing": "plots",
    "plot_precision_recall": "plots",
    "plot_predictions": "plots",
    "plot_images": "image_plots",
    "plot_weight_images": "image_plots",
    "write_report": "report",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
