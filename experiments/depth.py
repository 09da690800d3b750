"""How much is left for an RDBN's upper layers to learn, on smallNORB and Corel5k. No test row is used.

An upper layer can only predict one view's private units from another's. Here `RDBN` with one hidden layer is fitted to
three quarters of the training rows, and kernel ridge takes the upper layers' place. It is scored on the last quarter.
"""

import functools

import common
import numpy as np
from conditional import TASKS
from sklearn.metrics import r2_score

import mvh
from mvh import zoo


def predictable(x: np.ndarray, y: np.ndarray, held: np.ndarray) -> float:
    """The share of the variance of `y`, in the held rows, that kernel ridge predicts from `x`."""
    model = zoo.KernelRidgeBaseline(families="gaussian").fit({"x": x[~held], "y": y[~held]})
    return r2_score(y[held], model.predict({"x": x[held]}, "y"), multioutput="variance_weighted")


def measure(views: mvh.Views, given: str, seed: int, quick: bool) -> dict[str, float]:
    (wanted,) = set(views) - {given}
    x, y = np.asarray(views[given], float), np.asarray(views[wanted], float)
    held = np.random.default_rng(seed).permutation(len(x)) % 4 == 0
    model = zoo.RDBN((4,), 2, fine_tune=1) if quick else zoo.RDBN((None,))
    model.set_params(random_state=seed).fit(views[~held])
    features, names = np.asarray(model.transform(views)), model.get_feature_names_out()
    private = {view: features[:, [name.startswith(f"private_{view}") for name in names]] for view in views}
    errors = y - model.predict({given: views[given]}, wanted)
    return {
        "view, by the first layer": 1 - np.mean(errors[held] ** 2) / y[held].var(axis=0).mean(),
        "view, by kernel ridge": predictable(x, y, held),
        "private units, from private units": predictable(private[given], private[wanted], held),
        "first layer's errors, from private units": predictable(private[given], errors, held),
    }


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("depth", __doc__, models=False), argv)
    data = {task: script.load(args)[0] for task, (script, _) in TASKS.items()}
    results = common.Results(args, *(x for views in data.values() for x in views.values()))
    for seed in args.seeds:
        for task, (_, given) in TASKS.items():
            results.run(functools.partial(measure, data[task], given, seed, args.quick), data=task, seed=seed)
    print(results.summary("data"))


if __name__ == "__main__":
    main()
