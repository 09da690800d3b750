"""Models without an energy, behind the same interface."""
