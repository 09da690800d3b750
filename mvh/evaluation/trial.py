"""A fitted model beside baselines on held-out rows, for a report that was given no comparison."""

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class
from mvh.evaluation.comparison import compare, score_model, tabulate
from mvh.evaluation.sheets import read_view
from mvh.evaluation.tasks import plan

BASELINES = ("KernelRidgeBaseline", "NeighborsBaseline", "RidgeBaseline", "MeanBaseline")
HELD_OUT = 0.2
MIN_ROWS = 20


def refit_without_some(model: Estimator, views: Views) -> tuple[Estimator, Views, Views]:
    """A copy of the model fitted on most of the rows; those rows; and the others."""
    if (n := views.shape[0]) < MIN_ROWS:
        raise ValueError(f"Holding rows out takes {MIN_ROWS} or more of them.")
    held = np.random.default_rng(0).permutation(n) < HELD_OUT * n
    for name in (name for name in views if model.schema_.views[model.schema_.view_name(name)].classes):
        layout, _, values = read_view(model, views, name)
        members = values[:, layout.where("class")] == 1
        held[members[:, members.any(axis=0) & ~members[~held].any(axis=0)].argmax(axis=0)] = False  # Every class stays.
    copy = clone(model)
    if "checkpoint" in copy.get_params():
        copy.set_params(checkpoint=None)
    return copy.fit(views[~held]), views[~held], views[held]


def beside_baselines(model: Estimator, train: Views, test: Views) -> pd.DataFrame:
    """The comparison of a model, as it was fitted, with baselines fitted now on `train`."""
    name, target = type(model).__name__, model.schema_.target
    options = {"families": model.families, "target": model.target, "random_state": 0, "progress": model.progress}
    baselines = {other: model_class(other)(**options) for other in BASELINES if other != name}
    tasks = None
    if target is not None and len(train) > 1:
        tasks = [([view for view in test if str(view) != str(target)], target)]
    rows = score_model(name, model, test, plan([model], train, test, tasks, None), np.nan)
    rows += compare(baselines, train, test, tasks=tasks).itertuples(index=False, name=None)
    return tabulate(rows, {name: model} | baselines)
