"""The baselines that a report compares a model with, by their class names."""

MEAN_BASELINE = "MeanBaseline"
"""The model that predicts the training mean. A model that does no better has learned nothing."""
MEAN_BASELINE_ALIASES = ("mean",)
"""Other names by which that model is recognised, in a comparison that has lost its record of the classes."""
REPORT_BASELINES = ("KernelRidgeBaseline", "NeighborsBaseline", "RidgeBaseline", MEAN_BASELINE)
"""The models that a report fits when it is given no comparison."""
