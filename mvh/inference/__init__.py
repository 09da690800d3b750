"""Sampling, posterior means and normalising constants."""
