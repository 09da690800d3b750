"""The exponential-family harmonium of Welling, Rosen-Zvi and Hinton (2005)."""

from mvh.zoo.multi_wing_harmonium import MultiWingEnergy, MultiWingHarmonium


class HarmoniumEnergy(MultiWingEnergy):
    """`U(v) + U(h) - v'Wh`, where v is every visible unit."""

    _shared = "hidden"


class Harmonium(MultiWingHarmonium):
    """One table and one block of `n_hidden` units. Several views count as one table, side by side."""

    Energy = HarmoniumEnergy
