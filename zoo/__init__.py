"""Ready-made models, and the baselines to judge them by."""

from importlib import import_module
from typing import Any

_HOMES = {
    "MultiViewHarmonium": "multi_view_harmonium",
    "MultiWingHarmonium": "multi_wing_harmonium",
    "Harmonium": "harmonium",
    "ContinuousMixture": "continuous_mixture",
    "StructureAdaptingHarmonium": "structure_adapting_harmonium",
    "RBM": "rbm",
    "RDBN": "rdbn",
    "DeepMultiWingHarmonium": "deep_multi_wing_harmonium",
    "ConditionalRDBN": "conditional_rdbn",
    "TemporalHarmonium": "temporal_harmonium",
    "MultimodalDBM": "multimodal_dbm",
    "GatedHarmonium": "gated_harmonium",
    "SpikeSlabHarmonium": "spike_slab_harmonium",
    "ConvolutionalHarmonium": "convolutional_harmonium",
    "CCA": "baselines.cca",
    "LinearGaussian": "baselines.linear_gaussian",
    "SharedGPLVM": "baselines.shared_gplvm",
    "FOLSGPLVM": "baselines.fols_gplvm",
    "GroupNMF": "baselines.group_nmf",
    "MeanBaseline": "baselines.mean",
    "RidgeBaseline": "baselines.ridge",
    "NeighborsBaseline": "baselines.neighbors",
    "KernelRidgeBaseline": "baselines.kernel_ridge",
    "BoostedTreesBaseline": "baselines.boosted_trees",
    "LogisticBaseline": "baselines.logistic",
    "RandomBaseline": "baselines.chance",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Import a model when it is first used. So is the module `terms`, which is not a model."""
    if name == "terms":
        return import_module(f"{__name__}.terms")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "terms"]
