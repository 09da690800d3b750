"""Training's generator. Each test has a false-alarm rate of about 1e-4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mvh
from mvh.training.prng import FAST, fast_key

ALARM = 1e-4
SIDE = 512


def key(seed=0):
    return fast_key(jax.random.key(seed), [mvh.Bernoulli(1)])


def row(key):
    return jax.random.bits(key, (SIDE,), "uint32")


def nested(key, i):
    return jax.random.fold_in(jax.random.fold_in(jax.random.split(key)[1], i // 16), i % 16)


# Each gives (SIDE, SIDE) words. Keys made from small seeds differ in a few low bits, which is the hard case.
SOURCES = {
    "one array": lambda: jax.random.bits(key(), (SIDE, SIDE), "uint32"),
    "split keys": lambda: jax.vmap(row)(jax.random.split(key(), SIDE)),
    "folded keys": lambda: jax.vmap(lambda i: row(nested(key(), i)))(jnp.arange(SIDE)),
    "seeds": lambda: jax.vmap(lambda seed: row(jax.random.fold_in(key(seed), 0)))(jnp.arange(SIDE)),
}


@pytest.fixture(scope="module", params=SOURCES)
def words(request):
    return np.asarray(jax.jit(SOURCES[request.param])())


def test_words_are_uniform_in_every_byte(words):
    assert stats.kstest(words.ravel() / 2**32, "uniform").pvalue > ALARM
    for shift in range(0, 32, 4):
        assert stats.chisquare(np.bincount((words.ravel() >> min(shift, 24)) & 255)).pvalue > ALARM / 8


def test_no_lag_along_or_across_streams_is_correlated(words):
    z = (words / 2**32 - 0.5) * 12**0.5
    correlations = np.fft.irfft2(np.abs(np.fft.rfft2(z)) ** 2).ravel()[1:] / z.size
    # The three lags that are their own mirror image have twice the variance.
    assert np.sort(np.abs(correlations))[-4] * SIDE < stats.norm.isf(ALARM / z.size)
    assert stats.kstest(correlations[: SIDE * SIDE // 4] * SIDE, "norm").pvalue > ALARM


def test_neighbours_are_independent_bit_by_bit(words):
    for a, b in (words[:, ::2], words[:, 1::2]), (words[::2], words[1::2]):
        a, b = (np.unpackbits(x.ravel().view("uint8")).reshape(-1, 32).astype("float32") * 2 - 1 for x in (a, b))
        assert np.abs(a.T @ b).max() / len(a) ** 0.5 < stats.norm.isf(ALARM / 4 / 32**2)


def test_draws_fit_their_laws_at_full_resolution():
    u, z = (np.asarray(draw(key(1), (2**18,)), float) for draw in (jax.random.uniform, jax.random.normal))
    assert stats.kstest(u, "uniform").pvalue > ALARM and stats.kstest(z, "norm").pvalue > ALARM
    # As with JAX's own generator, all 23 bits of the mantissa are random.
    assert stats.chisquare(np.bincount((u * 2**23).astype(int) & 63)).pvalue > ALARM and (u * 2**23 % 1 == 0).all()


def test_an_element_depends_only_on_the_key_and_its_position():
    whole = np.asarray(jax.random.bits(key(), (6, 4, 5), "uint32"))
    np.testing.assert_array_equal(jax.random.bits(key(), (2, 20), "uint32"), whole[:2].reshape(2, 20))
    keys = jax.random.split(key(), 2**16)
    assert len(np.unique(jax.random.key_data(keys), axis=0)) == 2**16
    np.testing.assert_array_equal(jax.vmap(row)(keys[:3])[2], row(keys[2]))
    assert (whole != jax.random.bits(jax.random.key(1, impl=FAST), whole.shape, "uint32")).all()


def test_wide_words_have_independent_halves():
    with jax.enable_x64():
        words = np.asarray(jax.random.bits(key(), (2**16,), "uint64"))
    cells = (words >> 60 << 4) | (words >> 28 & 15)
    assert stats.chisquare(np.bincount(cells.astype(int), minlength=256)).pvalue > ALARM


def test_a_users_family_keeps_the_key_that_all_of_jax_accepts():
    class Own(mvh.Poisson):
        pass

    given = jax.random.key(0)
    assert fast_key(given, [mvh.Bernoulli(1), Own(1)]) is given
    assert fast_key(jax.random.key(0, impl="rbg"), [mvh.Poisson(1)]).dtype == key().dtype


def test_counts_fit_their_law_with_the_fast_key():
    rates = np.float32([0.3, 12, 40])
    draws = jax.jit(mvh.Poisson(3).sample)(key(), mvh.Natural(jnp.broadcast_to(np.log(rates), (20_000, 3))))
    law, jitter = stats.poisson(rates), np.random.default_rng(0).random(draws.shape)
    assert stats.kstest((law.cdf(draws - 1) + jitter * law.pmf(draws)).ravel(), "uniform").pvalue > ALARM
