"""The linear models in NumPyro, and their posteriors by NUTS and SVI."""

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

from mvh.errors import DivergenceError
from mvh.zoo.baselines.columns import fill
from mvh.zoo.baselines.factor_em import Priors
from mvh.zoo.baselines.factor_model import FactorLayout, FactorModel

_SVI_STEPS_PER_DRAW = 5


def factor_model(x: np.ndarray, layout: FactorLayout, priors: Priors, noise: np.ndarray | None) -> None:
    """The NumPyro model of rows `x`, with the factors and the gaps summed out. `noise` is sampled if it is None."""
    deviation = np.sqrt(priors.variance)
    mean = numpyro.sample("mean", dist.Normal(priors.mean, deviation).to_event(1))
    variance = numpyro.sample("noise", dist.InverseGamma(1.0, priors.rate).to_event(1)) if noise is None else noise
    loadings = jnp.zeros((len(deviation), layout.n_factors))
    for site, (columns, factors) in _loading_sites(layout).items():
        prior = dist.Normal(0.0, deviation[columns, None]).expand((len(columns), len(factors)))
        loadings = loadings.at[np.ix_(columns, factors)].set(numpyro.sample(site, prior.to_event(2)))

    seen = ~np.isnan(x)
    with numpyro.plate("rows", len(x)):
        if seen.all():
            numpyro.sample("views", dist.LowRankMultivariateNormal(mean, loadings, variance), obs=x)
        else:
            # A gap becomes an independent normal of density 1 at its mean, so it adds nothing to the likelihood.
            law = dist.LowRankMultivariateNormal(
                mean * seen, loadings * seen[..., None], jnp.where(seen, variance, 1 / (2 * np.pi))
            )
            numpyro.sample("views", law, obs=fill(x, 0.0))


def site_values(model: FactorModel, layout: FactorLayout) -> dict[str, np.ndarray]:
    """A fitted model as values of the NumPyro sites."""
    loadings = {site: model.loadings[np.ix_(*where)] for site, where in _loading_sites(layout).items()}
    return {"mean": model.mean, "noise": model.noise, **loadings}


def from_site_values(values: dict[str, np.ndarray], layout: FactorLayout, mode: FactorModel) -> FactorModel:
    """One posterior draw as a model. Its factors are rotated onto the mode's, which leaves its law unchanged."""
    loadings = np.zeros_like(mode.loadings)
    for site, where in _loading_sites(layout).items():
        loadings[np.ix_(*where)] = values[site]
    for factors in filter(len, [np.arange(layout.n_shared), *map(layout.private, layout.views)]):
        loadings[:, factors] @= scipy.linalg.orthogonal_procrustes(loadings[:, factors], mode.loadings[:, factors])[0]
    return FactorModel(values["mean"].astype(float), loadings, values.get("noise", mode.noise).astype(float))


def draw_posterior(
    model: Callable[[], None], start: dict[str, np.ndarray], method: str, n_draws: int, seed: int, progress: bool
) -> dict[str, np.ndarray]:
    """Site -> draws. NUTS warms up for as long as it samples; SVI fits a mean-field normal guide."""
    strategy = init_to_value(values={site: jnp.asarray(value) for site, value in start.items()})

    def nuts(key: jax.Array) -> dict[str, jax.Array]:
        kernel = NUTS(model, init_strategy=strategy, max_tree_depth=8)
        chain = MCMC(kernel, num_warmup=n_draws, num_samples=n_draws, progress_bar=progress)
        chain.run(key)
        return chain.get_samples() | {"diverging": chain.get_extra_fields()["diverging"]}

    def svi(key: jax.Array) -> dict[str, jax.Array]:
        (fit_key, draw_key), steps = jax.random.split(key), _SVI_STEPS_PER_DRAW * n_draws
        guide = AutoNormal(model, init_loc_fn=strategy, init_scale=0.03)
        fit = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, steps)), Trace_ELBO())
        params = fit.run(fit_key, steps, progress_bar=progress).params
        return guide.sample_posterior(draw_key, params, sample_shape=(n_draws,))

    run = nuts if method == "nuts" else svi
    with jax.default_matmul_precision("highest"):  # one compilation is quicker, but a bar needs the loop in Python
        draws = (run if progress else jax.jit(run))(jax.random.key(seed))
    if not all(np.isfinite(values).all() for values in draws.values()):
        raise DivergenceError(f"inference={method!r} gave non-finite draws. Raise regularization, or use 'fast'.")
    return {site: np.asarray(values) for site, values in draws.items()}


def _loading_sites(layout: FactorLayout) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    sites = {}
    for view, columns in layout.views.items():
        sites[f"shared_{view}"] = columns, np.arange(layout.n_shared)
        sites[f"private_{view}"] = columns, layout.private(view)
    return {site: where for site, where in sites.items() if len(where[1])}
