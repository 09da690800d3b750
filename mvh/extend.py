"""What the author of a model needs beyond `mvh`. The zoo imports nothing else, so any of its models could be yours.

An energy needs none of this. These names are for a model with its own defaults, initialiser or estimator.
"""

from mvh._arrays import group_by_mask, one_blas_thread
from mvh._compiling import quick_jit
from mvh._encoded import Encoded
from mvh._folds import Grouping
from mvh._streams import Stream, summary
from mvh.energies.base import Blocks, State
from mvh.energies.linear_factors import LinearFactors, LinearParameters, has_size, suits_linear_factors
from mvh.energies.sole_terms import is_whole_energy, is_whole_penalty
from mvh.energies.terms import Filters, announce
from mvh.estimators.base import Estimator
from mvh.estimators.checks import progress_bar, warn
from mvh.estimators.energy_model import ModelSpec
from mvh.estimators.queries import log_likelihood
from mvh.estimators.sequences import Sequences
from mvh.estimators.stack_training import naming_layer
from mvh.estimators.train_config import TrainConfig, check_settings
from mvh.families.base import positive_integer
from mvh.inference.posterior import Moments, choose_method, posterior_for
from mvh.inference.rows import RowGroup, scan_rows
from mvh.inference.solver import Solver
from mvh.schema.limits import UnsuitableDataError, check_dense_size
from mvh.schema.requests import Column
from mvh.schema.schema import Schema
from mvh.training.initializers import Initializer, TermInitializer, initialize_terms, initializer_for
from mvh.training.linear_factors import VariationalEM
from mvh.training.mixtures import Mixture

__all__ = [  # noqa: RUF022  (in the order of the manual)
    # Declaring a model.
    "Estimator",
    "ModelSpec",
    "TrainConfig",
    "Schema",
    "Column",
    # Terms and their initialisers.
    "Blocks",
    "State",
    "Filters",
    "Mixture",
    "announce",
    "Initializer",
    "TermInitializer",
    "initializer_for",
    "initialize_terms",
    "is_whole_energy",
    "is_whole_penalty",
    # Generalised linear factors.
    "LinearFactors",
    "LinearParameters",
    "VariationalEM",
    "suits_linear_factors",
    "has_size",
    # Training rows.
    "Encoded",
    "Grouping",
    "Stream",
    "summary",
    "group_by_mask",
    # Inference.
    "posterior_for",
    "choose_method",
    "Moments",
    "log_likelihood",
    # Models of sequences.
    "Sequences",
    "Solver",
    "RowGroup",
    "scan_rows",
    # Checks and progress.
    "UnsuitableDataError",
    "positive_integer",
    "check_settings",
    "check_dense_size",
    "naming_layer",
    "warn",
    "progress_bar",
    "one_blas_thread",
    "quick_jit",
]
