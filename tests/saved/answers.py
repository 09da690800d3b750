"""The data of the stored pickles, and the queries whose results were recorded with them."""

import numpy as np
import pandas as pd
from scipy import sparse

N_ROWS = 40


def training_views():
    """Two numeric views with two factors in common, made by arithmetic that is the same on every machine."""
    waves = (np.arange(1, N_ROWS + 1)[:, None] * [17, 29, 37, 43, 59, 71, 83] % 101) / 101 - 0.5
    values = 3 + 2 * waves[:, :2] @ [[1, -1, 0.5, 1, 0.25], [0.5, 1, -1, -0.5, 1]] + 0.4 * waves[:, 2:]
    return {
        "a": pd.DataFrame(values[:, :3], columns=["p", "q", "r"]),
        "b": pd.DataFrame(values[:, 3:], columns=["s", "t"]),
    }


def new_rows():
    return {"a": pd.DataFrame({"p": [3.23, 2.49, 2.24], "q": [2.61, 3.49, 4.05], "r": [3.31, 2.74, 2.6]})}


def _deviations(model):
    return model.predict(new_rows(), "b", return_std=True)[1]


QUESTIONS = {
    "mean": lambda model: model.predict(new_rows(), "b"),
    "std": _deviations,
    "features": lambda model: model.transform(new_rows()),
    "log_likelihood": lambda model: model.score_samples(new_rows()),
    "probabilities": lambda model: model.predict_proba(new_rows()),
}


def answer(model, question):
    """The numbers in a model's answer."""
    return pd.DataFrame(QUESTIONS[question](model)).select_dtypes("number").to_numpy().tolist()


def raw_views():
    """Name -> what a stored `Views` was made from."""
    numbers = np.arange(12.0).reshape(4, 3)
    frame = pd.DataFrame(
        {
            "amount": [1.5, np.nan, 3.5, 4.5],
            "colour": ["red", "blue", None, "red"],
            "size": pd.Categorical(["small", "large", "small", "small"], ["small", "large"], ordered=True),
        },
        index=["w", "x", "y", "z"],
    )
    other = pd.DataFrame(numbers[:3], index=["z", "x", "w"], columns=["p", "q", "r"])
    return {
        "arrays": {"flat": numbers, "images": np.arange(16, dtype=np.uint8).reshape(4, 2, 2)},
        "frames": {"mixed": frame, "partial": other, "series": frame["amount"]},
        "sparse": {"counts": sparse.csr_matrix(numbers % 3), "dense": numbers},
    }
