import dataclasses
import itertools
import json
import pickle

import jax
import numpy as np
import pytest

from mvh.families import (
    Bernoulli,
    Binomial,
    Categorical,
    DoubleReLU,
    Gaussian,
    Multinomial,
    Poisson,
    Spin,
    TruncatedGaussian,
)
from mvh.families.base import n_states, states
from mvh.families.names import FAMILIES, from_json, to_json
from tests.families.helpers import TABLE, every_family


def test_the_table_covers_every_family():
    with_own_files = {DoubleReLU, Multinomial, FAMILIES["negative_binomial"], FAMILIES["ordinal"], Spin}
    assert {type(row[0]) for row in TABLE} | with_own_files == set(FAMILIES.values())


@every_family
def test_a_family_is_an_immutable_value(family):
    copies = from_json(json.loads(json.dumps(to_json(family)))), pickle.loads(pickle.dumps(family))
    assert {family, *copies} == {family}
    assert jax.tree.leaves(family) == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        family.unit_shape = (1,)


def test_families_differ_by_kind_shape_and_options():
    families = [Gaussian(2), Gaussian((2, 1)), Gaussian(2, learn_variance=False), TruncatedGaussian(2)]
    families += [Bernoulli(2), Poisson(2), Binomial(2, trials=1), Binomial(2, trials=2)]
    families += [Spin(2), DoubleReLU(2), DoubleReLU(2, learn_variance=False), Multinomial(2), Multinomial(2, total=2)]
    assert len(set(families)) == len(families)
    assert [from_json(to_json(family)) for family in families] == families
    assert repr(Categorical((2, 3), classes=4)) == "Categorical((2, 3), classes=4)"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bernoulli(0), "positive number of units"),
        (lambda: Gaussian(2.5), "positive number of units"),
        (lambda: Binomial(2, trials=0), "trials must be a positive integer"),
        (lambda: Categorical(2, classes=2.0), "classes must be a positive integer"),
        (lambda: Multinomial(2, total=0), "total must be a positive integer"),
        (lambda: from_json({"family": "gamma", "shape": [2]}), "does not describe a family"),
        (lambda: from_json({"family": "binomial", "shape": [2]}), "does not describe a family"),
        (lambda: states(Poisson(1), np.arange(2)), "too many states"),
        (lambda: states(Bernoulli(40), np.arange(2)), "too many states"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("family", "values"),
    [(Bernoulli((2, 2)), [0, 1]), (Binomial(3, trials=2), [0, 1, 2]), (Categorical(2, classes=3), np.eye(3))],
    ids=["bernoulli", "binomial", "categorical"],
)
def test_states_lists_the_product(family, values):
    expected = np.array(list(itertools.product(values, repeat=np.prod(family.unit_shape))))
    assert n_states(family) == len(expected)
    np.testing.assert_array_equal(
        jax.jit(states)(family, np.arange(len(expected))), expected.reshape(-1, *family.shape)
    )


def test_state_counts_do_not_overflow():
    assert n_states(Bernoulli(500)) == 2**500
    assert n_states(Gaussian(1)) is None
