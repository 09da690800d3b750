"""The baselines' class probabilities against the class frequencies."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss

from mvh import zoo
from mvh.zoo.baselines.calibration import _best_weight

MODELS = [
    zoo.RidgeBaseline(),
    zoo.NeighborsBaseline(),
    zoo.KernelRidgeBaseline(),
    zoo.CCA(),
    zoo.LinearGaussian(),
    zoo.GroupNMF(),
    zoo.SharedGPLVM(steps=40),
]


def classes(separation, width):
    """80 training rows and 600 test rows of four equally common classes."""
    rng, labels = np.random.default_rng(0), np.tile(np.arange(4), 170)
    x = 10 + separation * rng.normal(size=(4, width))[labels] + rng.normal(size=(680, width))
    return pd.DataFrame(x).add_prefix("x"), pd.DataFrame({"c": np.array(list("ABCD"))[labels]})


@pytest.mark.parametrize("blank", MODELS, ids=lambda model: type(model).__name__)
def test_many_weak_columns_give_no_worse_log_loss_than_the_frequencies(blank):
    x, c = classes(0.15, 40)
    model = clone(blank).set_params(random_state=0).fit({"x": x[:80], "c": c[:80]})
    # A weight chosen on n rows costs about 1 / 2n, and a GPLVM holds out 16.
    assert log_loss(c[80:], model.predict_proba({"x": x[80:]}, "c")) < np.log(4) + 0.05


def test_a_class_that_its_own_view_reveals_is_not_shrunk_for_a_useless_other_view():
    (x, c), noise = classes(3, 5), classes(0, 3)[0]
    table = x.join(c)
    model = zoo.NeighborsBaseline(random_state=0).fit({"table": table[:80], "noise": noise[:80]})
    block = next(name for name in model.schema_.groups["table"] if model.schema_.blocks[name].discrete)
    given = model._encode({"table": table[80:], "noise": noise[80:]})
    given[block] = np.full_like(given[block], np.nan)
    within = model._infer(given, (block,), False)[block][0].reshape(600, 4)
    across = model.predict_proba({"noise": noise[80:]}, "table")
    assert log_loss(c[80:], within) < np.log(4) / 4
    assert log_loss(c[80:], across) < np.log(4) + 0.05


def test_the_weight_is_the_fraction_of_values_that_only_the_frequencies_get_right():
    own = np.repeat([0.0, 1.0], [9, 29])
    assert _best_weight(own, 1 - own) == pytest.approx((9 + 1) / (38 + 2), abs=1e-4)
