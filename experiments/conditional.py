"""The conditional RDBN beside the joint one, on the splits and measures of norb.py and annotation.py.

Reads the data of those two scripts. Writes results.csv. An interrupted fit resumes from its checkpoint.
"""

import functools
from collections.abc import Callable
from typing import Any

import annotation
import common
import norb
import numpy as np
from sklearn.base import clone

import mvh
from mvh import zoo

TASKS = {"smallNORB": (norb, "airplane"), "Corel5k": (annotation, "image")}


def models(given: str, quick: bool) -> dict[str, Any]:
    """Label -> model. The one without landmarks shows what the perceptron does alone."""
    small: dict[str, Any] = {"n_shared": 9, "n_private": 2, "fine_tune": 1} if quick else {}
    return {
        "kernel ridge": zoo.KernelRidgeBaseline(),
        "conditional RDBN": zoo.ConditionalRDBN(inputs=given, **small),
        "conditional RDBN, no landmarks": zoo.ConditionalRDBN(inputs=given, n_landmarks=0, **small),
        "joint RDBN": zoo.RDBN(**small),
    }


def outcome(model: Any, train: mvh.Views, test: mvh.Views, measure: Callable[..., common.Outcome]) -> common.Outcome:
    """The task's own measures, without its pictures and curves."""
    return {name: x for name, x in measure(model.fit(train), test).items() if not np.ndim(x)}


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("conditional", __doc__), argv)
    data = {task: script.load(args) for task, (script, _) in TASKS.items()}
    results = common.Results(args, *(x for pair in data.values() for views in pair for x in views.values()))
    for seed in args.seeds:
        for task, (script, given) in TASKS.items():
            for name, model in (models(given, args.quick) | common.user_models(args, seed)).items():
                fresh = clone(model).set_params(random_state=seed)
                if isinstance(fresh, mvh.Stack):
                    fresh.set_params(checkpoint=results.file(".checkpoint", data=task, model=name, seed=seed))
                train, test = data[task]
                run = functools.partial(outcome, fresh, train, test, script.measure)
                results.run(run, data=task, model=name, seed=seed)
    print(results.summary("data", "model"))


if __name__ == "__main__":
    main()
