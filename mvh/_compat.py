"""The module paths that pickles of earlier releases name, served from where their classes live now.

Pickle imports a class's module by name, so each old path must be importable. This is the one place in the engine
that names the zoo's modules. Never remove an entry; when a class that can be pickled moves again, point it there.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

_FACTORS = "mvh.zoo.factor_mixture.energy"
_CONDITIONAL = "mvh.zoo.conditional_rdbn.terms"
_TEMPORAL = "mvh.zoo.temporal_harmonium.energy"

MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "mvh.energies.conditioning": (_CONDITIONAL, {}),
    "mvh.energies.convolution": ("mvh.zoo.convolutional_harmonium", {}),
    "mvh.energies.factors": (_FACTORS, {"Factors": "FactorMixture"}),
    "mvh.energies.filters": ("mvh.energies.terms", {}),
    "mvh.energies.labels": (_FACTORS, {"LabelledFactors": "FactorMixture"}),
    "mvh.energies.networks": (_CONDITIONAL, {"Radial": "KernelRidgeLayer"}),
    "mvh.energies.sides": (_FACTORS, {}),
    "mvh.energies.windows": (_TEMPORAL, {}),
    "mvh.estimators.encoding": ("mvh.schema.encoding", {}),
    "mvh.estimators.limits": ("mvh.schema.limits", {}),
    "mvh.estimators.results": ("mvh.schema.results", {}),
    "mvh.estimators.schema": ("mvh.schema.schema", {}),
    "mvh.estimators.unsaved": ("mvh.estimators.settings", {}),
    "mvh.inference.tower": ("mvh.inference.stacked", {"Tower": "StackedEnergy", "Part": "StackLayer"}),
}
"""Old module -> the module that has its contents now, and old name -> new name for those that were renamed."""

HIDDEN_PREFIXES = ("shared", "hidden", "private_", "prototype")
"""The names of hidden blocks in stored models begin so. A view's blocks are named otherwise, to avoid a clash."""

_OF_EVERY_LAYER = "batch_size epochs families learning_rate optimizer random_state scale sweeps target trainer"
FIRST_ARGUMENTS = {
    "EnergyModel": f"energy options {_OF_EVERY_LAYER}",
    "ConvolutionalHarmonium": f"filter_size n_filters n_shared stride {_OF_EVERY_LAYER}",
    "GatedHarmonium": f"n_factors n_hidden {_OF_EVERY_LAYER}",
    "Harmonium": f"hidden_family n_hidden {_OF_EVERY_LAYER}",
    "MultimodalDBM": f"n_private n_shared {_OF_EVERY_LAYER}",
    "MultiViewHarmonium": f"hidden_family n_private n_shared {_OF_EVERY_LAYER}",
    "MultiWingHarmonium": f"hidden_family n_hidden {_OF_EVERY_LAYER}",
    "RBM": f"n_hidden {_OF_EVERY_LAYER}",
    "SpikeSlabHarmonium": f"n_hidden {_OF_EVERY_LAYER}",
    "CD": "k",
    "PCD": "chains k",
    "ParallelTempering": "chains k temperatures",
    "MultiPrediction": "entries likelihood noise sweeps weight",
}
"""The arguments that each layer and trainer had in version 0.1.0, whose checkpoints hold a hash of all of them.

Never add to this table: a new class or a new argument needs no entry.
"""


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an old path as a module that forwards every name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: types.ModuleType) -> None:
        home, renamed = MOVED[module.__name__]

        def forward(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(importlib.import_module(home), renamed.get(name, name))

        vars(module)["__getattr__"] = forward


def serve_old_paths() -> None:
    """Make the paths in `MOVED` importable. Nothing is imported until one is used."""
    sys.meta_path.append(_OldPaths())
