"""Generators, loaders and features."""
