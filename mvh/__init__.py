"""Multi-view learning with energy-based models."""

from mvh._compat import serve_old_paths
from mvh._lazy import lazy_getattr

__version__ = "0.2.0"

_HOMES = {
    "Bernoulli": "families",
    "Binomial": "families",
    "Categorical": "families",
    "DoubleReLU": "families",
    "Family": "families",
    "Multinomial": "families",
    "Natural": "families",
    "Spin": "families",
    "Gaussian": "families",
    "NegativeBinomial": "families",
    "NoisyReLU": "families",
    "Ordinal": "families",
    "Poisson": "families",
    "TruncatedGaussian": "families",
    "Energy": "energies.base",
    "Coupling": "energies.terms",
    "Unary": "energies.terms",
    "describe": "energies.structure",
    "conditional": "energies.conditionals",
    "free_energy": "energies.marginals",
    "init_state": "inference.gibbs",
    "gibbs": "inference.gibbs",
    "log_partition": "inference.partition",
    "export": "inference.exporting",
    "CD": "training.contrastive",
    "PCD": "training.contrastive",
    "ParallelTempering": "training.contrastive",
    "MultiPrediction": "training.prediction",
    "ExactLikelihood": "training.exact_likelihood",
    "ScoreMatching": "training.score_matching",
    "PseudoLikelihood": "training.pseudo_likelihood",
    "train": "training.loop",
    "DivergenceError": "errors",
    "FitWarning": "errors",
    "Views": "data.views",
    "read_views": "data.io.files",
    "EnergyModel": "estimators.energy_model",
    "Stack": "estimators.stack",
    "load": "estimators.saving",
    "annotate": "estimators.annotation",
    "compare": "evaluation",
    "datasets": "datasets",
    "evaluation": "evaluation",
    "extend": "extend",
    "testing": "testing",
    "zoo": "zoo",
}

__all__ = list(_HOMES)
__getattr__ = lazy_getattr(__name__, _HOMES)
serve_old_paths()


def __dir__() -> list[str]:
    return __all__
