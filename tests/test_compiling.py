"""The compiler's effort changes how long a program takes, and nothing else."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import mvh
from mvh import _compiling
from mvh.extend import quick_jit
from mvh.training import loop
from mvh.training.batches import BatchLoader, checked_streams

X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def no_flags(monkeypatch):
    """The suite's own XLA_FLAGS would leave no option to set."""
    monkeypatch.setenv("XLA_FLAGS", "")
    _compiling.with_effort.cache_clear()
    yield
    _compiling.with_effort.cache_clear()


def test_a_quick_function_works_inside_any_transformation(no_flags):
    power = quick_jit(lambda x, n: jnp.sum(x**n), static_argnums=1)
    assert_allclose(power(X, 2), np.sum(X**2), rtol=1e-6)
    assert_allclose(jax.vmap(lambda x: power(x, 2))(X), np.sum(X**2, axis=1), rtol=1e-6)
    assert_allclose(jax.grad(power)(X, 3), 3 * X**2, rtol=1e-6)
    assert_allclose(jax.jit(lambda: power(X, 2))(), np.sum(X**2), rtol=1e-6)  # No argument is a tracer here.
    assert jax.eval_shape(lambda: power(X, 2)).shape == ()


def test_an_option_that_xla_lacks_is_left_out(no_flags, monkeypatch):
    monkeypatch.setattr(_compiling, "_QUICK", {"xla_no_such_option": True})
    assert_allclose(quick_jit(jnp.negative)(X), -X)


def test_the_users_flags_and_other_backends_are_left_alone(no_flags, monkeypatch):
    program = jax.jit(jnp.negative)
    assert _compiling.with_effort(program, (), quick=False) is not program
    _compiling.with_effort.cache_clear()
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert _compiling.with_effort(program, (), quick=False) is program
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert _compiling.with_effort(program, (), quick=True) is program


def test_training_changes_program_at_a_fixed_step_and_goes_on_as_before(no_flags, monkeypatch):
    energy = mvh.zoo.RBM.Energy({"x": mvh.Bernoulli(4)}, rngs=nnx.Rngs(0), n_hidden=2)
    rows = checked_streams(energy, {"x": np.random.default_rng(0).random((40, 4)) < 0.3})
    settings = jax.random.key(0), BatchLoader(energy.visible, rows, 10, 0), mvh.ExactLikelihood(), optax.sgd(0.1)
    efforts = []

    def spy(*arguments, quick):
        efforts.append(quick)
        return _compiling.with_effort(*arguments, quick=quick)

    def losses(quick_steps):
        run = loop.TrainLoop(*settings, quick_steps=quick_steps)
        return np.concatenate([part for _, part in run.advance(run.begin(energy), 0, 300)])

    monkeypatch.setattr(loop, "with_effort", spy)
    assert_allclose(losses(150), losses(0), atol=1e-4)
    assert efforts == [True, True, False, False, False, False]


def test_a_fit_without_the_suites_flags_gives_the_same_predictions():
    code = (
        "import mvh, numpy as np;"
        "rng = np.random.default_rng(0); z = rng.normal(size=(80, 2));"
        "views = {name: z @ rng.normal(size=(2, 3)) + rng.normal(size=(80, 3)) for name in 'xy'};"
        "found = mvh.zoo.MultiViewHarmonium(2, 1, epochs=3, optimizer='sgd', random_state=0).fit(views)"
        ".predict(views, 'y')[:, 0]"
    )
    script = [sys.executable, "-c", f"{code}; print(*found)"]
    plain = subprocess.run(script, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=True)
    exec(code, names := {})
    assert_allclose(np.array(plain.stdout.split(), float), names["found"], atol=1e-4)
