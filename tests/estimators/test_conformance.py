"""Every registered model, at a tiny size, through `mvh.testing`; and every energy of the zoo."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from flax import nnx

import mvh
from mvh.estimators.registry import model_class, model_names
from mvh.testing import energy as energies
from mvh.testing import estimator as estimators
from mvh.testing.estimator import scrambled
from mvh.testing.estimator_case import EstimatorCase
from mvh.testing.estimator_data import LABEL, ROWS, awkward
from mvh.testing.soundness import fault_of

EVERYTHING = ("std", "transform", "sample", "score_samples")
NO_LIKELIHOOD = EVERYTHING[:3]
CHECK_OF = {"std": "deviations", "transform": "transform", "sample": "sample", "score_samples": "likelihood"}


class Case(NamedTuple):
    arguments: dict
    answers: tuple[str, ...]
    """The optional calls that the model answers. It must refuse the others."""
    least_score: float = 0.5
    X: dict | None = None


# Compiling takes time in proportion to the blocks, so most energy models get only some of the awkward views.
AMOUNTS = {name: x for name, x in awkward(0).items() if name in ("größe/a", "shared")}
LABELLED = AMOUNTS | {LABEL: awkward(0)[LABEL]}
RUNS = {"run": np.arange(ROWS) // 25} | AMOUNTS
BRIEFLY = {"trainer": mvh.CD(), "epochs": 300, "learning_rate": 0.02}
BY_PREDICTION = BRIEFLY | {"trainer": mvh.MultiPrediction(sweeps=4), "learning_rate": 0.03}
GREEDY = {"fine_tune": False}
MODELS = {
    "multi-view-harmonium": Case({"n_shared": 2, "n_private": 1}, EVERYTHING),
    "multi-wing-harmonium": Case({"n_hidden": 2}, EVERYTHING, X=AMOUNTS),
    "harmonium": Case({"n_hidden": 2}, EVERYTHING, X=AMOUNTS),
    "continuous-mixture": Case(
        {"n_hidden": 2, "n_points": 64, "epochs": 300, "learning_rate": 0.02}, EVERYTHING, 0.2, LABELLED
    ),
    "structure-adapting-harmonium": Case({"n_factors": 3}, EVERYTHING),
    "rbm": Case({"n_hidden": 4, **BRIEFLY}, EVERYTHING, 0.2),
    "rdbn": Case({"n_shared": (2, 2), "n_private": 2, **GREEDY}, NO_LIKELIHOOD, X=AMOUNTS),
    "deep-multi-wing-harmonium": Case({"n_hidden": (3, 2), **GREEDY}, NO_LIKELIHOOD, 0.2, AMOUNTS),
    "conditional-rdbn": Case({"n_shared": (2, 2), "n_private": 2, "epochs": 0, **GREEDY}, NO_LIKELIHOOD, X=AMOUNTS),
    "temporal-harmonium": Case({"n_shared": 2, "n_private": 1, "lags": 1, "sequences": "run"}, EVERYTHING, X=RUNS),
    "multimodal-dbm": Case({"n_shared": 4, "n_private": 4, **BY_PREDICTION}, EVERYTHING, 0.2, AMOUNTS),
    "gated-harmonium": Case({"n_hidden": 3, "n_factors": 2, **BRIEFLY}, EVERYTHING, 0.2, AMOUNTS),
    "spike-slab-harmonium": Case({"n_hidden": 2, **BRIEFLY}, EVERYTHING, 0.2, LABELLED),
    "convolutional-harmonium": Case({"n_filters": 1, "stride": 2, "n_shared": 3, **BRIEFLY}, EVERYTHING, 0.2, AMOUNTS),
    "cca": Case({"n_components": 2}, EVERYTHING),
    "linear-gaussian": Case({"n_shared": 2, "n_private": 1}, EVERYTHING),
    "shared-gplvm": Case({"n_components": 2, "steps": 20}, ("std", "transform")),
    "fols-gplvm": Case({"n_shared": 2, "n_private": 1, "steps": 20}, ("std", "transform")),
    "group-nmf": Case({"n_shared": 3, "n_private": 1, "steps": 50, "scale": True}, ("transform",)),
    "mean-baseline": Case({}, ("std",), -0.01),
    "ridge-baseline": Case({}, ("std",)),
    "neighbors-baseline": Case({}, ("std",)),
    "kernel-ridge-baseline": Case({}, ("std",)),
    "boosted-trees-baseline": Case({}, ("std",), 0.3),
    "logistic-baseline": Case({}, ("std",)),
    "random-baseline": Case({}, ("std",), -2),
}

VIEWS = {"x": mvh.Gaussian(1), "y": mvh.Bernoulli(1)}
ENERGIES = {
    "multi-view-harmonium": (VIEWS, {"n_shared": 1, "n_private": {"x": 1}, "n_prototypes": 2}),
    "multi-wing-harmonium": (VIEWS | {"y": mvh.Poisson(1)}, {"n_hidden": 2, "hidden_family": "bernoulli"}),
    "harmonium": ({"x": mvh.Bernoulli(3)}, {"n_hidden": 1, "hidden_family": "truncated_gaussian"}),
    "continuous-mixture": (VIEWS, {"n_hidden": 1, "n_points": 3, "layers": (2,)}),
    "structure-adapting-harmonium": (VIEWS, {"n_factors": 1}),
    "rbm": ({"x": mvh.Bernoulli(4)}, {"n_hidden": 3}),
    "conditional-rdbn": ({"u": mvh.Gaussian(2)} | VIEWS, {"n_shared": 2, "n_private": 1, "n_landmarks": 2}),
    "temporal-harmonium": (VIEWS, {"lags": 1, "n_shared": 1, "n_private": {"x": 1}}),
    "multimodal-dbm": (VIEWS, {"n_shared": 2, "n_private": 2}),
    "gated-harmonium": (VIEWS | {"y": mvh.Gaussian(1)}, {"n_hidden": 2, "n_factors": 2}),
    "spike-slab-harmonium": (VIEWS, {"n_hidden": 2}),
    "convolutional-harmonium": (
        VIEWS | {"y": mvh.Bernoulli((2, 3))},
        {"n_filters": 1, "filter_size": 2, "n_shared": 1},
    ),
}


def test_the_tables_have_every_model_and_energy():
    assert sorted(MODELS) == sorted(model_names())
    assert {model_class(name).Energy for name in ENERGIES} == {
        cls.Energy for cls in map(model_class, MODELS) if hasattr(cls, "Energy")
    }


@pytest.mark.filterwarnings("ignore::mvh.errors.FitWarning")  # The fits are brief, and their scores are tested.
@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_the_contract(name):
    case = MODELS[name]
    estimator = model_class(name)(**case.arguments)
    trial = EstimatorCase(
        estimator.set_params(sweeps=3) if "sweeps" in estimator.get_params() else estimator, case.X, 0
    )
    passed = estimators.CHECKS.run(trial, name)
    model, test = trial.model, trial.test

    assert "größe/a" in test, "It fell back on easier data."
    assert {"families", "scale", "target", "random_state", "progress"} <= model.get_params().keys()
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)
    refused = set(EVERYTHING) - set(case.answers)
    not_run = {"units"} if name == "continuous-mixture" else set()  # It has no Gaussian columns to rescale.
    assert set(estimators.CHECKS) - set(passed) == {CHECK_OF[call] for call in refused} | not_run
    assert trial.refusals.keys() == refused and all(words.endswith(" can.") for words in trial.refusals.values())

    assert model.score(test) > case.least_score
    if case.least_score > 0 and LABEL in test:
        known = test[LABEL]["kind"].notna()
        assert np.mean((trial.labelled.predict(test) == test[LABEL])[known]) > 0.7
    if "transform" in case.answers:
        stems = ("shared", "hidden", "factor", *(f"private_{view}_" for view in test))
        assert all(feature.startswith(stems) for feature in model.get_feature_names_out())
    if "score_samples" in case.answers:
        mismatched = trial.scored(test) | {"shared": scrambled(test["shared"])}
        assert trial.usual["score_samples"].mean() > model.score_samples(mismatched).mean()


@pytest.mark.parametrize("name", ENERGIES)
def test_an_energy_agrees_with_enumeration_and_quadrature(name):
    views, options = ENERGIES[name]
    examination = energies.EnergyVariants(model_class(name).Energy(views, rngs=nnx.Rngs(0), **options), 0)
    optional = {"initialize", "update_groups"}
    if name == "structure-adapting-harmonium":  # Its factors can't be summed out in closed form beside a binary view.
        optional |= {"free_energy", "log_partition"}
    assert set(energies.CHECKS) - set(energies.CHECKS.run(examination, name)) <= optional
    assert examination.perturbed is not examination.constrained
    assert not fault_of(examination.constrain(examination.given.perturbed(2))), "Z must be finite at any parameters."
