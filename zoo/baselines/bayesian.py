"""The factor model in NumPyro, and draws from the posterior of its parameters by NUTS or SVI."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import scipy.linalg
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoNormal

from mvh import DivergenceError
from mvh.zoo._linalg import fill
from mvh.zoo.baselines.factor_em import Priors
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel

_SVI_STEPS_PER_DRAW = 5


def factor_model(x: np.ndarray, layout: FactorLayout, priors: Priors, noise: np.ndarray | None) -> None:
    """The NumPyro model of some rows, with the factors and the missing values integrated out.

    Args:
        x: (rows, columns), with NaN for missing values.
        layout: which factors load on which columns.
        priors: the priors of the parameters.
        noise: (columns,), fixed noise variances; or None to give them a prior too.
    """
    deviation = np.sqrt(priors.variance)
    mean = numpyro.sample("mean", dist.Normal(priors.mean, deviation).to_event(1))
    variance = numpyro.sample("noise", dist.InverseGamma(1.0, priors.rate).to_event(1)) if noise is None else noise
    loadings = jnp.zeros((len(deviation), layout.n_factors))
    for site, (columns, factors) in _loading_sites(layout).items():
        prior = dist.Normal(0.0, deviation[columns, None]).expand((len(columns), len(factors)))
        loadings = loadings.at[np.ix_(columns, factors)].set(numpyro.sample(site, prior.to_event(2)))

    observed = ~np.isnan(x)
    with numpyro.plate("rows", len(x)):
        if observed.all():
            numpyro.sample("views", dist.LowRankMultivariateNormal(mean, loadings, variance), obs=x)
        else:
            # A missing value becomes an independent normal, observed at its mean, where its density is 1. So it adds
            # nothing to the log-likelihood.
            masked = dist.LowRankMultivariateNormal(
                mean * observed, loadings * observed[..., None], jnp.where(observed, variance, 1 / (2 * np.pi))
            )
            numpyro.sample("views", masked, obs=fill(x, 0.0))


def site_values(model: FactorModel, layout: FactorLayout) -> dict[str, np.ndarray]:
    """Express a model's parameters as values of the NumPyro sites."""
    loadings = {site: model.loadings[np.ix_(*where)] for site, where in _loading_sites(layout).items()}
    return {"mean": model.mean, "noise": model.noise, **loadings}


def from_site_values(values: dict[str, np.ndarray], layout: FactorLayout, mode: FactorModel) -> FactorModel:
    """Make a model from one posterior draw.

    Its factors are rotated to match those of `mode`. That leaves its distribution unchanged, and lets the factors of
    different draws be averaged.
    """
    loadings = np.zeros_like(mode.loadings)
    for site, where in _loading_sites(layout).items():
        loadings[np.ix_(*where)] = values[site]
    for factors in layout.subspaces():
        loadings[:, factors] @= scipy.linalg.orthogonal_procrustes(loadings[:, factors], mode.loadings[:, factors])[0]
    return FactorModel(values["mean"].astype(float), loadings, values.get("noise", mode.noise).astype(float))


def draw_posterior(
    model: Callable[[], None], initial: dict[str, np.ndarray], method: str, n_draws: int, seed: int, progress: bool
) -> dict[str, np.ndarray]:
    """Draw from the posterior of a NumPyro model.

    Args:
        model: the model, with its data bound.
        initial: the initial value of each site.
        method: "nuts", which warms up for as many steps as it draws, or "svi", which fits a mean-field normal guide.
        n_draws: the number of draws.
        seed: the random seed.
        progress: whether to show NumPyro's progress bar.

    Returns:
        Site -> (n_draws, *shape of the site). NUTS adds "diverging", a flag for each transition.
    """
    strategy = init_to_value(values={site: jnp.asarray(value) for site, value in initial.items()})

    def nuts(key: jax.Array) -> dict[str, jax.Array]:
        kernel = NUTS(model, init_strategy=strategy, max_tree_depth=8)
        chain = MCMC(kernel, num_warmup=n_draws, num_samples=n_draws, progress_bar=progress)
        chain.run(key)
        return chain.get_samples() | {"diverging": chain.get_extra_fields()["diverging"]}

    def svi(key: jax.Array) -> dict[str, jax.Array]:
        fit_key, draw_key = jax.random.split(key)
        steps = _SVI_STEPS_PER_DRAW * n_draws
        guide = AutoNormal(model, init_loc_fn=strategy, init_scale=0.03)
        fit = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, steps)), Trace_ELBO())
        params = fit.run(fit_key, steps, progress_bar=progress).params
        return guide.sample_posterior(draw_key, params, sample_shape=(n_draws,))

    run = nuts if method == "nuts" else svi
    with jax.default_matmul_precision("highest"):
        # Compiling the whole run at once is quicker, but a progress bar needs the loop to be in Python.
        draws = (run if progress else jax.jit(run))(jax.random.key(seed))
    if not all(np.isfinite(values).all() for values in draws.values()):
        raise DivergenceError(f"inference={method!r} gave non-finite draws. Raise regularization, or use 'fast'.")
    return {site: np.asarray(values) for site, values in draws.items()}


def _loading_sites(layout: FactorLayout) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the site of each block of loadings that isn't empty, with the indices of its columns and factors."""
    sites = {}
    for view, columns in layout.views.items():
        sites[f"shared_{view}"] = columns, np.arange(layout.n_shared)
        sites[f"private_{view}"] = columns, layout.private(view)
    return {site: (columns, factors) for site, (columns, factors) in sites.items() if len(factors)}
