"""Which baselines a comparison fits when the user names none."""

from collections.abc import Iterable

from mvh.data.views import Views
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class
from mvh.schema.covariates import with_covariates


def suitable_baselines(names: Iterable[str], model: Estimator, views: Views) -> list[str]:
    """Those of the named baselines that apply to these views, as the model reads them, and are affordable on them.

    A baseline that is not always so says when it is, in a class method `_is_default_for(schema, n_rows)`.
    """
    schema = with_covariates(Estimator._encode_training(model, views)[0], model.covariates)
    tests = {name: getattr(model_class(name), "_is_default_for", None) for name in names}
    return [name for name, test in tests.items() if test is None or test(schema, views.shape[0])]
