"""Whether scikit-learn should treat a model as a classifier before it has been fitted."""

import inspect
from collections.abc import Mapping
from typing import Any

from mvh.data.views import Views
from mvh.estimators.survey import looks_like_classes
from mvh.families import Categorical


def will_classify(target: object, families: Any) -> bool:
    """Whether an unfitted model with these arguments is expected to take its target as one column of classes.

    scikit-learn asks this to choose between stratified and plain folds. It then stratifies any `y` of whole numbers,
    which fails for amounts such as prices. Tags are given no data, so `y` is looked for in the function that asks.
    """
    if target is None:
        return False
    if isinstance(families, Mapping):
        families = next((family for view, family in families.items() if str(view) == str(target)), None)
    if isinstance(families, str):
        return families.lower() in ("categorical", "bernoulli")
    if families is not None:
        return families is Categorical or isinstance(families, Categorical)
    if (y := _target_being_split()) is None:
        return True
    table = Views({"y": y})._tables["y"]
    return table.width == 1 and (table.dtypes[0].kind not in "iuf" or looks_like_classes(table))


def _target_being_split() -> Any:
    """The `y` of the nearest caller in `sklearn.model_selection`; None if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection") and "y" in frame.f_locals:
            return frame.f_locals["y"]
        frame = frame.f_back
    return None
