import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import mvh

KEY = jax.random.key(3)

WITHOUT_MVH = """
import pickle, sys
sys.modules["mvh"] = None
import jax, numpy as np

results = []
for blob, arguments, keyed in pickle.load(sys.stdin.buffer):
    function = jax.export.deserialize(blob)
    results.append(jax.tree.map(np.asarray, function.call(*[jax.random.key(3)] * keyed, arguments)))
pickle.dump(results, sys.stdout.buffer)
"""


class Assorted(mvh.Energy):
    """An input, interacting Gaussian units, no closed form for `odd`, and a block "gibbs"."""

    def __init__(self):
        self.inputs = {"u": mvh.Gaussian(2)}
        self.visible = {"x": mvh.Gaussian(2)}
        self.hidden = {"gibbs": mvh.Bernoulli(2), "odd": mvh.Bernoulli(2)}
        self.w = nnx.Param(jnp.array([[0.5, -1.0], [0.3, 0.2]]))

    def energy(self, s):
        x, field = s["x"], jnp.tanh(s["u"]) + s["x"]
        return x @ x + 0.5 * x[0] * x[1] - field @ self.w[...] @ s["gibbs"] + jnp.sin(s["odd"].sum())


class Lone(mvh.Energy):
    def __init__(self):
        self.visible = {"x": mvh.Gaussian(2)}

    def energy(self, s):
        return jnp.sum(2 * (s["x"] - 3) ** 2)


def test_another_process_gets_the_same_numbers_without_mvh(tmp_path):
    energy = Assorted()
    exported = mvh.export(energy)
    assert list(exported) == ["x", "gibbs", "gibbs_"]
    assert {function.platforms for function in exported.values()} == {("cpu", "cuda", "tpu")}
    rng = np.random.default_rng(0)
    state = {name: np.float32(rng.random((5, 2)) < 0.5) for name in ("gibbs", "odd")}
    state |= {name: np.float32(rng.normal(size=(5, 2))) for name in ("u", "x")}
    given = {name: {n: x for n, x in state.items() if n != name} for name in exported}
    calls = [(function.serialize(), given[name], name == "gibbs_") for name, function in exported.items()]
    command = [sys.executable, "-c", WITHOUT_MVH]
    done = subprocess.run(command, input=pickle.dumps(calls), stdout=subprocess.PIPE, cwd=tmp_path, check=True)
    found = dict(zip(exported, pickle.loads(done.stdout), strict=True))

    for name, x in mvh.gibbs(KEY, energy, state, steps=1).items():
        assert_allclose(found["gibbs_"][name], x, atol=1e-6)
    for name in ("x", "gibbs"):
        conditional = mvh.conditional(energy, name, state)
        assert_allclose(
            [found[name]["mean"], found[name]["variance"]], [conditional.mean, conditional.variance], atol=1e-6
        )
    root, field = found["x"]["scale_tril"], np.tanh(state["u"]) + state["x"]
    assert_allclose(root @ root.mT, [np.linalg.inv([[2, 0.5], [0.5, 2]])] * 5, atol=1e-6)
    assert_allclose(found["gibbs"]["field"], field @ np.asarray(energy.w[...]), atol=1e-6)


def test_one_export_takes_any_number_of_rows():
    exported = mvh.export(Lone(), platforms=["cpu"])
    assert list(exported) == ["x", "gibbs"]
    for rows in (1, 3):
        found = exported["x"].call({"x": np.zeros((rows, 2), np.float32)})
        expected = {"mean": 3.0, "variance": 0.25, "field": 12.0, "precision": 4.0}
        np.testing.assert_equal(jax.device_get(found), {key: np.full((rows, 2), x) for key, x in expected.items()})


def test_counts_keep_each_rows_own_total():
    class Words(mvh.Energy):
        def __init__(self):
            self.inputs, self.visible = {"u": mvh.Gaussian(2)}, {"x": mvh.Multinomial(2)}

        def energy(self, s):
            return -s["u"] @ s["x"]

    state = {"u": np.log(np.float32([[1, 3], [1, 1]])), "x": np.float32([[8, 0], [1, 5]])}
    assert_allclose(mvh.export(Words(), platforms=["cpu"])["x"].call(state)["mean"], [[2, 6], [3, 3]], rtol=1e-5)


@pytest.mark.parametrize("platforms", [(), ("gpu",), ("cpu", "cpu"), None])
def test_bad_platforms_are_refused(platforms):
    with pytest.raises(ValueError, match="platforms must be some of"):
        mvh.export(Lone(), platforms=platforms)
