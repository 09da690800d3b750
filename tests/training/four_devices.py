"""What test_sharding.py runs in a process with four CPU devices."""

import copy
import pickle
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from sklearn.base import clone

import mvh
from mvh.estimators.devices import on_devices
from mvh.inference.placement import row_sharding
from mvh.training import loop
from mvh.training.loop import take_steps
from mvh.zoo.factor_mixture import components
from tests.training.helpers import KEY, DataEnergy, Squares, Wings

RNG = np.random.default_rng(0)
DATA = {"x": RNG.random((103, 24)) < 0.3}
POINTS = {"x": RNG.normal(size=(103, 2))}
ENERGY = Wings({"x": mvh.Bernoulli(24)}, rngs=nnx.Rngs(0), n_hidden=12)
SGD = optax.sgd(0.02)


def trained(energy, data, **settings):
    """The parameters and losses; and the last call of the compiled steps, with its results."""
    spy = mock.Mock(wraps=take_steps)
    with mock.patch.object(loop, "with_effort", return_value=spy):
        energy, history = mvh.train(KEY, energy, data, **{"optimizer": SGD, "steps": 12} | settings)
    assert not any(x.committed for x in jax.tree.leaves(energy))
    return np.concatenate([*map(np.ravel, jax.tree.leaves(energy)), history["loss"]]), spy.call_args.args


def check_training(trainer, batch_size, *, gathers=False):
    (one, plain), (four, split) = (
        trained(ENERGY, DATA, trainer=trainer, batch_size=batch_size, devices=devices) for devices in (None, 4)
    )
    assert_allclose(four, one, atol=2e-5)
    assert {shard.data.shape[1:] for shard in split[2].values["x"].addressable_shards} == {(-(-batch_size // 4), 24)}
    whole, part = (take_steps.lower(*arguments).compile() for arguments in (plain, split))
    flops = part.cost_analysis()["flops"], whole.cost_analysis()["flops"]
    assert flops[0] < 0.35 * flops[1], flops
    kinds = re.findall(r" (all-[\w-]+|collective-permute|reduce-scatter)\(", part.as_text())
    assert set(kinds) == ({"all-reduce", "all-gather"} if gathers else {"all-reduce"}), kinds
    return take_steps(*split)[0].carry


def check_chains_and_batches():
    chains = check_training(mvh.ParallelTempering(temperatures=3, chains=20), 37)
    assert {shard.data.shape for shard in chains["x"].addressable_shards} == {(3, 5, 24)}
    check_training(mvh.PCD(), 37, gathers=True)  # 37 chains are whole between chunks.


def check_fewer_rows_than_devices_sharded_data_and_divergence():
    energy, settings = Squares({"x": mvh.Gaussian(2)}), {"trainer": DataEnergy(noise=1.0), "batch_size": 3}
    rows = RNG.normal(size=(8, 2)).astype(np.float32)
    one, _ = trained(energy, {"x": rows}, **settings)
    four, arguments = trained(energy, {"x": by_rows(rows)}, **settings)
    assert len(arguments[2].values["x"].devices()) == 4
    assert_allclose(four, one, atol=1e-5)
    with pytest.raises(mvh.DivergenceError, match="in block 'x'"):
        trained(energy, {"x": 1e10 * rows}, **settings, devices=4)


def by_rows(tree):
    return jax.device_put(tree, NamedSharding(jax.make_mesh((4,), ("a",)), PartitionSpec("a")))


def check_gibbs():
    state, clamp = mvh.init_state(KEY, ENERGY, 8), {"x": RNG.random((8, 24)) < 0.5}
    found = mvh.gibbs(KEY, ENERGY, by_rows(state), steps=3, clamp=by_rows(clamp))
    for name, x in mvh.gibbs(KEY, ENERGY, state, steps=3, clamp=clamp).items():
        assert_allclose(found[name], x, atol=1e-5)
        assert {len(shard.data) for shard in found[name].addressable_shards} == {2}


def check_a_model(folder):
    devices, data = jax.devices()[1:], POINTS
    model = mvh.EnergyModel(Squares, trainer=DataEnergy(), epochs=3, devices=devices, random_state=0)
    for _ in range(2):  # The second fit is read from the checkpoint.
        model.set_params(checkpoint=folder / "fit").fit(data)
    assert clone(model).devices == devices
    assert copy.deepcopy(model).devices == ["cpu:1", "cpu:2", "cpu:3"]
    assert_allclose(copy.deepcopy(model).fit(data).history_["loss"], model.history_["loss"])
    model.set_params(trainer=None, checkpoint=None).save(folder / "model")
    (folder / "pickle").write_bytes(pickle.dumps(model))


def check_prediction():
    rows = RNG.normal(size=(300, 2)) @ RNG.normal(size=(2, 6)) + RNG.normal(size=(300, 6))
    gaps = {"x": np.where(RNG.random(rows.shape) < 0.2, np.nan, rows)}
    model = mvh.zoo.Harmonium(2, hidden_family="gaussian").fit({"x": rows})
    one = model.impute(gaps)["x"]
    assert_allclose(model.set_params(devices=4).impute(gaps)["x"], one, atol=1e-4)
    assert len(row_sharding(on_devices(model.energy_, model.devices)).device_set) == 4


def check_the_initialiser_uses_the_chosen_device():
    used = []

    def analyse(table, count, analyse=components._analyse_on_device):
        found = analyse(table, count)
        used.extend(found[0].devices())
        return found

    rows = RNG.normal(size=(60, 2)) @ RNG.normal(size=(2, 6)) + RNG.normal(size=(60, 6))
    views = {"x": rows[:, :3], "y": rows[:, 3:]}
    on_host = mvh.zoo.MultiViewHarmonium(1, 1, random_state=0).fit(views)
    with mock.patch.multiple(components, _LEAST_DEVICE_WORK=0, _analyse_on_device=analyse):
        model = clone(on_host).set_params(devices=jax.devices()[2:]).fit(views)
    assert set(used) == {jax.devices()[2]}
    assert not any(x.committed for x in jax.tree.leaves(model.energy_))
    assert_allclose(model.predict(views, "y"), on_host.predict(views, "y"), atol=1e-3)


def main(folder):
    check_chains_and_batches()
    check_fewer_rows_than_devices_sharded_data_and_divergence()
    check_gibbs()
    check_prediction()
    check_the_initialiser_uses_the_chosen_device()
    check_a_model(Path(folder))
