"""Save a small file of each model in the current format: `python -m tests.saved.make_files`.

Run it once for each new format. Never regenerate an existing folder.
"""

import json
import warnings
from pathlib import Path

import numpy as np

import mvh
from mvh.estimators.saving import FORMAT
from tests.saved.answers import answer, new_rows
from tests.saved.make_pickles import cases

NEED_CODE = ("energy-model", "not-saved")


def main():
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir()
    predicted = {}
    for name, (model, views, questions) in cases().items():
        if name not in NEED_CODE:
            model.set_params(random_state=0).fit(views).save(folder / f"{name}.mvh")
            predicted[name] = {q: np.round(answer(model, q), 5).tolist() for q in ("mean", "std") if q in questions}
    (folder / "expected.json").write_text(json.dumps({"a": new_rows()["a"].to_dict("list"), "predicted": predicted}))


if __name__ == "__main__":
    warnings.simplefilter("ignore", mvh.FitWarning)
    main()
