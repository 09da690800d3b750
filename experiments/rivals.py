"""The rows that the paper's two tables share. Layers are counted as the paper counts them, the visible one included."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import common
import numpy as np
from sklearn.base import clone

import mvh
from mvh import zoo

SWEEPS, SWEEP_ROWS = (10, 100), 500
"""The claim that 10 sweeps suffice is tested on this many of the test rows."""


def paper_recipe(rate: float, epochs: int, families: Any) -> dict[str, Any]:
    """Algorithm 1 in each layer, and the three steps of section 3.3."""
    training = {"trainer": mvh.CD(1), "optimizer": "sgd", "learning_rate": rate, "epochs": epochs, "batch_size": 100}
    return training | {"fine_tune": False, "inference": "gibbs", "sweeps": 10, "families": families}


def kept_arrays(results: common.Results, seed: int) -> dict[str, dict[str, np.ndarray]]:
    """A label for each finished row of one seed -> the arrays that it kept. Variants of a model are left out."""
    table = results.table
    keys = table.loc[table["seed"] == seed, ["recipe", "model"]].drop_duplicates().to_numpy() if len(table) else []
    found = {f"{model} ({recipe})": results.arrays(recipe=recipe, model=model, seed=seed) for recipe, model in keys}
    return {label: arrays for label, arrays in found.items() if arrays and "," not in label}


@dataclasses.dataclass
class Runs:
    """One seed's rows. A model is fitted when a row first needs it, so a row's seconds may include a shared fit."""

    results: common.Results
    train: mvh.Views
    test: mvh.Views
    measure: Callable[[Any, mvh.Views], common.Outcome]
    seed: int
    quick: bool

    def baselines(self) -> None:
        """Each is tuned on the training rows."""
        models = {
            "random": zoo.RandomBaseline(),
            "mean": zoo.MeanBaseline(),
            "ridge": zoo.RidgeBaseline(),
            "neighbours": zoo.NeighborsBaseline(),
            "kernel ridge": zoo.KernelRidgeBaseline(),
        }
        for name, model in models.items():
            self._row("baseline", name, self._fitter("baseline", name, model))

    def own(self, models: Mapping[str, Any]) -> None:
        """The user's models, from --model."""
        for name, model in models.items():
            self._row("yours", name, self._fitter("yours", name, model))

    def gplvms(self) -> None:
        """The paper's 200 iterations are their default, so one run serves both recipes."""
        shared, fols = zoo.SharedGPLVM(), zoo.FOLSGPLVM()
        if self.quick:
            shared, fols = zoo.SharedGPLVM(2, steps=3), zoo.FOLSGPLVM(2, 1, steps=3)
        for name, model in (("shared GPLVM", shared), ("FOLS-GPLVM", fols)):
            self._row("rival", name, self._fitter("rival", name, model))

    def paper(self, rdbn: Any, wings: Mapping[str, Any]) -> None:
        """A greedy stack contains the shallower ones, so one RDBN is trained for all depths."""
        deepest, fewer = self._fitter("paper", "RDBN", rdbn), dataclasses.replace(self, test=self.test[:SWEEP_ROWS])
        for depth in range(1, len(rdbn.hidden_family) + 1):
            self._row("paper", f"{depth + 1}-layer RDBN", deepest, depth)
        for name, model in wings.items():
            self._row("paper", name, self._fitter("paper", name, model))
        for depth, sweeps in itertools.product((1, 2), SWEEPS):
            fewer._row("paper", f"{depth + 1}-layer RDBN, {sweeps} sweeps", deepest, depth, sweeps=sweeps)

    def defaults(self) -> None:
        """`RDBN()`, the same with its top cut off, and the same trained at other depths."""
        if self.quick:
            fit = self._fitter("default", "RDBN", zoo.RDBN((4, 2), 2, hidden_family="bernoulli", fine_tune=1))
            return self._row("default", "3-layer RDBN", fit)
        fit = self._fitter("default", "3-layer RDBN", zoo.RDBN())
        self._row("default", "3-layer RDBN", fit)
        self._row("default", "3-layer RDBN, top removed", fit, 1)
        for name, cls, depths in (("RDBN", zoo.RDBN, (1, 3)), ("MWH", zoo.DeepMultiWingHarmonium, (1, 2, 3))):
            for depth in depths:
                label = f"{depth + 1}-layer {name}"
                self._row("default", label, self._fitter("default", label, cls((None,) * depth)))

    def _fitter(self, recipe: str, name: str, model: Any) -> Callable[[], Any]:
        """Fit once, when first asked. A stack resumes from a checkpoint, and is saved for its other rows."""
        path = self.results.file(".mvh", recipe=recipe, model=name, seed=self.seed)

        @functools.cache
        def fit() -> Any:
            fresh = clone(model).set_params(random_state=self.seed)
            if not isinstance(fresh, mvh.Stack):
                return fresh.fit(self.train)
            if path.exists():
                return mvh.load(path)
            fresh.set_params(checkpoint=path.with_suffix(".checkpoint")).fit(self.train).save(path)
            path.with_suffix(".checkpoint").unlink(missing_ok=True)
            return fresh

        return fit

    def _row(self, recipe: str, name: str, fit: Callable[[], Any], depth: int | None = None, **changes: Any) -> None:
        def outcome() -> common.Outcome:
            model = copy.copy(fit()) if depth is None else fit().truncate(depth)
            return self.measure(model.set_params(**changes), self.test)

        self.results.run(outcome, recipe=recipe, model=name, seed=self.seed)
