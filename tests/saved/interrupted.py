"""The fits that the stored checkpoints are from, and how they were stored.

`python -m tests.saved.interrupted FOLDER` writes the installed mvh's. Never regenerate an existing folder.
"""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import mvh
from mvh.training.loop import TrainLoop
from tests.saved.answers import answer, training_views

STEPS_BEFORE_INTERRUPTION = 100


def early_stopping(path):
    """It is interrupted while rows are held out."""
    return mvh.zoo.RBM(2, batch_size=10, learning_rate=0.02, checkpoint=path, random_state=0)


def stack(path):
    """Its layer and that layer's trainer are among its settings. Every epoch has its own order of rows."""
    layer = mvh.zoo.RBM(2, trainer=mvh.MultiPrediction(), batch_size=10, learning_rate=0.02, epochs=60)
    return mvh.Stack([layer], checkpoint=path, random_state=0)


FITS = {"early-stopping": early_stopping, "stack": stack}


def interrupt(model):
    """Fit a model until Ctrl-C, some way into its steps."""
    advance = TrainLoop.advance

    def advance_until_ctrl_c(loop, state, start, stop):
        for state_so_far, losses in advance(loop, state, start, stop):
            yield state_so_far, losses
            start += len(losses)
            if start > STEPS_BEFORE_INTERRUPTION:
                raise KeyboardInterrupt

    with mock.patch.object(TrainLoop, "advance", advance_until_ctrl_c), contextlib.suppress(KeyboardInterrupt):
        model.fit(training_views())


def outcome(model):
    """What a finished fit predicts, and its held-out scores."""
    return {"mean": answer(model, "mean"), "scores": list(map(float, model.history_.get("validation_score", ())))}


def main(folder):
    folder.mkdir()
    for name, make in FITS.items():
        interrupt(make(folder / f"{name}.ckpt"))
    unbroken = {name: outcome(make(None).fit(training_views())) for name, make in FITS.items()}
    (folder / "expected.json").write_text(json.dumps(unbroken) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mvh.FitWarning)
    main(Path(sys.argv[1]))
