"""Models that have no energy, behind the same estimator interface, to compare the energy-based models with.

| Models | Base class | Built on |
|---|---|---|
| `mean`, `chance` | `Estimator` | |
| `ridge`, `kernel_ridge`, `neighbors` | `per_task` | |
| `cca`, `linear_gaussian` | `linear`, `latent` | `factor_model`, `canonical`, `factor_em`, `bayesian` |
| `shared_gplvm`, `fols_gplvm` | `gplvm`, `latent` | `gaussian_process` |
| `group_nmf` | `latent` | |

All but the first two treat the data as one matrix (`columns`) and calibrate their class probabilities (`calibration`).
"""
