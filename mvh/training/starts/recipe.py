"""The whole start of a harmonium with Gaussian hidden units: a sample of rows, a plan, and then the parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from mvh._folds import Grouped, grouping_of
from mvh.families import Family
from mvh.training.starts.discrete import Calibration, calibrate, set_discrete_units, two_valued
from mvh.training.starts.factor_plan import FactorPlan, plan_factors, plan_labelled_factors
from mvh.training.starts.factor_terms import calibrate_factors, start_factors, widen_factors
from mvh.training.starts.marginals import sample_size, spaced_rows
from mvh.training.starts.targets import Completed, complete_target, labelled_count, target_sample


@dataclasses.dataclass(frozen=True)
class FactorRecipe:
    """How to start an energy that has a `factors` term."""

    plan: FactorPlan
    sample: Completed
    target: tuple[str, ...]
    keeps_sample: bool
    """Whether there are so many rows that another sample might lose the labelled ones."""
    calibrations: Mapping[str, Calibration] = dataclasses.field(default_factory=dict)
    """For the yes/no and class views."""

    def calibrated(self, blank: Any) -> "FactorRecipe":
        """The recipe with its `calibrations` cross-validated, on copies of an energy of the planned sizes.

        With a target, the other views keep their gains, which were chosen for predicting it.
        """
        if not (blocks := two_valued(blank.factors)):
            return self

        def started(rows: Grouped) -> Any:
            energy = nnx.clone(blank)
            dataclasses.replace(self, sample=self.sample._replace(data=rows)).from_sample(energy)
            return energy

        calibrations, margins = calibrate(started, blocks, spaced_rows(self.sample.data), self.target or blocks)
        plan = self.plan._replace(scores={**self.plan.scores, **margins})
        return dataclasses.replace(self, plan=plan, calibrations=calibrations)

    def from_sample(self, energy: Any) -> None:
        """Start from the rows that the plan saw."""
        start_factors(energy.factors, self.sample.data, self.plan.smoothing)
        widen_factors(energy.factors, self.sample.variances)
        if self.calibrations:
            set_discrete_units(energy.factors, grouping_of(self.sample.data).n_rows, self.calibrations)

    def corrections(self, energy: Any) -> dict[str, np.ndarray]:
        """Those of `calibrate_factors`. The energy must have been started."""
        return calibrate_factors(energy.factors, self.sample.data, self.plan.smoothing, self.sample.variances)

    def from_rows(self, energy: Any, data: dict[str, np.ndarray]) -> None:
        """Start from these rows, whose gaps are NaN."""
        if self.keeps_sample or (self.target and not labelled_count(data, self.target)):
            self.from_sample(energy)
        else:
            dataclasses.replace(self, sample=complete_target(energy.visible, data, self.target)).from_sample(energy)


def recipe_for(
    views: Mapping[str, Family],
    data: Mapping[str, Any],
    n_shared: int | None,
    n_private: Mapping[str, int],
    prototypes: bool,
    target: tuple[str, ...],
    label: str | None,
) -> FactorRecipe:
    """Plan a start around the sizes that are given. `label` is the target's block, if prototypes are to carry it."""
    sample = complete_target(views, target_sample(views, data, target) if target else spaced_rows(data), target)
    if label:
        others = {name: family for name, family in views.items() if name != label}
        plan = plan_labelled_factors(others, sample.data, sample.data[label], n_shared, n_private)
    else:
        plan = plan_factors(views, sample.data, n_shared, prototypes, target)
    many = bool(target) and sample_size(data) < len(data[target[0]])
    # Filled-in labels are a function of the other views, so predicting those is too easy to count.
    return FactorRecipe(plan._replace(score=plan.score if sample.score is None else sample.score), sample, target, many)
