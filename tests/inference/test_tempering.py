import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from mvh.energies.binding import bind
from mvh.families import Bernoulli, Categorical, Gaussian, NoisyReLU, Poisson
from mvh.inference.tempering import tempered_sweep
from tests.inference.likelihood_models import Pairwise, joint, with_weights

CHAINS = 500


@jax.jit(static_argnums=2)
def run(model, betas, steps):
    """Every chain starts at its families' first values."""
    bound = bind(model)
    first = {name: f.values()[0] if f.n_values else 0.0 for name, f in model.blocks.items()}
    replicas = {name: jnp.broadcast_to(first[name], (len(betas), CHAINS, *f.shape)) for name, f in model.blocks.items()}
    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(lambda replicas, key: tempered_sweep(key, bound, replicas, betas)[::2], replicas, keys)


def assert_follows(model, state):
    """Each element's mean and mean square lie within 4.5 standard errors of the truth."""
    states, log_p = joint(model)
    p = special.softmax(log_p)
    for name, x in state.items():
        for power in (1, 2):
            mean = p @ states[name] ** power
            stderr = np.sqrt(p @ (states[name] ** power - mean) ** 2 / CHAINS)
            assert np.all(np.abs((np.asarray(x).reshape(CHAINS, -1) ** power).mean(0) - mean) < 4.5 * stderr), name


def test_every_temperature_keeps_its_distribution():
    views = {"g": Gaussian(1), "r": NoisyReLU(1), "k": Poisson(1), "c": Categorical(1, classes=2)}
    model = Pairwise(views, {"h": Bernoulli(1)}, [(name, "h") for name in views])
    betas = np.array([1.0, 0.4, 0.0])
    replicas, swap_rate = run(model, betas, 15)
    assert 0.2 < swap_rate[-1] < 1
    for i, beta in enumerate(betas):  # With unit precisions, the path to the neutral base scales every parameter.
        assert_follows(jax.tree.map(lambda p, beta=beta: beta * p, model), {name: x[i] for name, x in replicas.items()})


def test_swaps_cross_a_barrier_that_gibbs_cannot():
    model = with_weights(Pairwise({"v": Bernoulli(6)}, {"h": Bernoulli(6)}, [("v", "h")]), np.full((6, 6), 3.0))
    model.bias["v"][...], model.bias["h"][...] = jnp.full(6, -9.0), jnp.full(6, -8.8)
    replicas, _ = run(model, np.linspace(1, 0, 6), 120)
    assert_follows(model, {name: x[0] for name, x in replicas.items()})
    alone, swap_rate = run(model, np.ones(1), 120)
    assert alone["v"].mean() < 0.02
    assert not swap_rate.any()


def test_replicas_must_match_the_betas():
    model = Pairwise({"v": Bernoulli(2)}, {}, [])
    with pytest.raises(ValueError, match="one row for each beta"):
        tempered_sweep(jax.random.key(0), bind(model), {"v": np.zeros((3, 5, 2))}, np.array([1.0, 0.5]))
