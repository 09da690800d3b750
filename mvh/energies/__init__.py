"""Declaring an energy, and what follows from its structure."""
