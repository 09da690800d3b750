"""Models that have no energy, behind the same estimator interface, to compare the energy-based models with.

| Models | Base class | Built on |
|---|---|---|
| `mean`, `chance` | `Estimator` | |
| `ridge`, `kernel_ridge`, `neighbors` | `per_task` | |
| `boosted_trees`, `logistic` | `per_column`, `per_task` | |
| `cca`, `linear_gaussian` | `linear`, `latent` | `factor_model`, `canonical`, `factor_em`, `bayesian` |
| `shared_gplvm`, `fols_gplvm` | `gplvm`, `latent` | `gaussian_process` |
| `group_nmf` | `latent` | |

All but the first two treat the data as one matrix (`columns`). Those that predict classes by least squares calibrate
their probabilities (`calibration`).
"""
