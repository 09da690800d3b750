"""Declaring an energy, and deriving its structure, its conditionals and its marginals."""
