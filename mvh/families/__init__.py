"""Unit types: their supports, log-partitions, moments and samplers."""
