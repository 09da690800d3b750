"""Trainers and the one training loop."""
