"""Factors that each learn which views they touch, after Kang and Choi (2013)."""

from mvh.zoo.structure_adapting_harmonium.model import StructureAdaptingHarmonium
from mvh.zoo.structure_adapting_harmonium.term import SwitchedFactors

__all__ = ["StructureAdaptingHarmonium", "SwitchedFactors"]
