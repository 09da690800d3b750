"""Trainers, initialisers, and the training loop that runs them on one device or many."""
