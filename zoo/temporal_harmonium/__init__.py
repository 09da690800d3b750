"""A multi-view harmonium for time series, after the conditional RBM of Taylor, Hinton and Roweis (2007)."""

from mvh.zoo.temporal_harmonium.model import TemporalEnergy, TemporalHarmonium

__all__ = ["TemporalEnergy", "TemporalHarmonium"]
