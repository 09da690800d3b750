import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import mvh
from mvh._snapshot import Snapshot
from mvh.training.batches import BatchLoader
from mvh.training.loop import TrainLoop
from tests.energies.helpers import Formula, G, half
from tests.training.helpers import KEY, DataEnergy, Squares

X = np.random.default_rng(0).normal([1, -2], 1, (40, 2)).astype("float32")
SGD = optax.sgd(0.1)


def train(energy, data=X, **changes):
    options = {"trainer": DataEnergy(), "optimizer": SGD, "steps": 7, "batch_size": 40} | changes
    return mvh.train(KEY, energy, {"x": data}, **options)


def test_a_users_trainer_takes_exactly_the_steps_of_gradient_descent():
    start = Squares({"x": G})
    energy, history = train(start)
    np.testing.assert_allclose(energy.mean[...], (1 - 0.9**7) * X.mean(0), rtol=1e-5)
    losses = [0.5 * np.sum((X - (1 - 0.9**t) * X.mean(0)) ** 2) / 40 for t in range(7)]
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-5)
    assert list(history["step"]) == [1, 2, 3, 4, 5, 6, 7]
    assert not start.mean[...].any()


class Bounded(Squares):
    def __init__(self, views):
        super().__init__(views)
        self.shift, self.plain, self.order = nnx.Variable(jnp.ones(2)), np.full(2, 0.5), np.array([1, 0])

    def energy(self, s):
        return super().energy({"x": s["x"][self.order] + self.shift[...] * self.plain})

    def constrain(self):
        self.mean[...] /= jnp.maximum(jnp.linalg.norm(self.mean[...]), 1e-6)


def test_only_params_move_and_the_constraint_holds_even_for_their_average():
    loop = TrainLoop(
        KEY, BatchLoader({"x": G}, {"x": X}, 4, 0), DataEnergy(), optax.adamw(0.3, weight_decay=0.1), average=True
    )
    *_, (state, _) = loop.advance(loop.begin(Bounded({"x": G})), 0, 200)
    target = X.mean(0)[::-1] + 0.5
    for energy in (state.model, state.result()):
        assert np.linalg.norm(energy.mean[...]) == pytest.approx(1, abs=1e-5)
        np.testing.assert_array_equal([energy.shift[...], energy.plain, energy.order], [[1, 1], [0.5, 0.5], [1, 0]])
    np.testing.assert_allclose(state.result().mean[...], target / np.linalg.norm(target), atol=0.1)


def test_one_trace_serves_any_number_of_steps_and_equal_trainers():
    chex.clear_trace_counter()

    class Counted(DataEnergy):
        @chex.assert_max_traces(n=1)
        def loss(self, *arguments):
            return super().loss(*arguments)

    for steps in (3, 250):
        train(Squares({"x": G}), trainer=Counted(), steps=steps)


def test_compiled_code_is_not_reused_for_other_settings_or_redefined_code():
    def define():
        return lambda x: x

    function = define()
    assert Snapshot(DataEnergy(function)) == Snapshot(DataEnergy(function))
    assert Snapshot(DataEnergy(function)) != Snapshot(DataEnergy(define()))
    assert Snapshot(mvh.MultiPrediction(likelihood=mvh.PCD(1))) != Snapshot(mvh.MultiPrediction(likelihood=mvh.PCD(2)))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(n=st.integers(1, 30), size=st.integers(1, 40), first=st.integers(0, 9))
def test_each_epoch_holds_every_row_once_wherever_the_stream_is_entered(n, size, first):
    loader = BatchLoader({"x": mvh.Gaussian(1)}, {"x": np.arange(n, dtype="float32")[:, None]}, size, 3)
    stream = loader.batches(0, 10 * n).values["x"]
    assert (np.sort(stream.reshape(-1, n), axis=1) == np.arange(n)).all()
    np.testing.assert_array_equal(loader.batch(first).values["x"], stream[first])


def test_a_runaway_names_the_step_the_parameter_and_a_remedy():
    """The mean is multiplied by -9 each step, so the loss passes 1e15 at the ninth."""
    with pytest.raises(mvh.DivergenceError, match=r"at step 9\. The loss .* parameter, mean, .*Lower the learning"):
        train(Squares({"x": G}), optimizer=optax.sgd(10.0), steps=50)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [(mvh.PCD(), r"at step 1\..*\['x', 'h'\].*Bound"), (mvh.CD(), r"by step 7.*\['x', 'h'\].*Bound")],
    ids=["PCD", "CD"],
)
def test_an_improper_gaussian_coupling_is_never_returned(trainer, message):
    """Each conditional is fine, and CD's single sweeps stay finite."""
    energy = Formula(lambda p, x, h: half(x) + half(h) - 1.2 * x @ h + p.a @ x, {"x": G}, {"h": G})
    with pytest.raises(mvh.DivergenceError, match=message):
        train(energy, trainer=trainer)


def test_a_parameter_held_twice_is_refused_rather_than_untied():
    energy = Squares({"x": G})
    energy.first = energy.second = mvh.Unary(G)
    with pytest.raises(ValueError, match=r"both first\.bias and second\.bias"):
        train(energy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainer": mvh.PCD}, "trainer must be an object"),
        ({"optimizer": "adam"}, "Optax transformation"),
        ({"steps": 0}, "steps must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"data": X[:, :1]}, r"data\['x'\] has shape"),
        ({"data": X * np.inf}, "no infinities"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        train(Squares({"x": G}), **change)
