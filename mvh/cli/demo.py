"""The `demo` command: predict the right half of a handwritten digit from its left."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mvh.cli.arguments import BASELINES, DEFAULT_MODEL
from mvh.cli.console import say
from mvh.cli.fitting import run_comparison
from mvh.cli.paths import check_outputs, make_folder
from mvh.cli.reporting import print_scores, report
from mvh.data.io.atomic import atomic_write
from mvh.data.views import Views
from mvh.datasets.digits import load_digit_halves
from mvh.estimators.base import Estimator
from mvh.estimators.registry import model_class
from mvh.evaluation.splits import hold_out

MODELS = (DEFAULT_MODEL, *BASELINES)


def demo(args: Namespace) -> None:
    """Compare the default model with baselines, and write a picture of its predictions and a report."""
    folder = make_folder(args.output)
    picture = folder / "predicted-halves.png"
    page = folder / "report.html"
    check_outputs([picture, page], [])
    say(
        "Handwritten digits, cut down the middle. Each model predicts one half from the other; lower errors are better."
    )
    views, digits = load_digit_halves()
    models = {name: model_class(name)(random_state=args.seed) for name in MODELS}
    held = hold_out(models.values(), views, args.seed)
    train = views[~held]
    test = views[held]
    comparison, fitted = run_comparison(models, train, test)
    print_scores(comparison)
    first_of_each_digit = np.unique(digits[held], return_index=True)[1]
    _draw(fitted, test[first_of_each_digit], picture)
    say(f"Wrote {picture}.")
    report(
        page,
        model=next(iter(fitted.values())),
        comparison=comparison,
        title="Halves of handwritten digits",
        train=train,
        test=test,
        labels=digits[~held],
        image_shapes=dict.fromkeys(views, (8, 4)),
    )
    say("Next, your own files: mvh fit a=a.csv b=b.csv --report report.html")


def _draw(fitted: dict[str, Estimator], examples: Views, path: Path) -> None:
    """Draw a row of digits for the truth and for each model, with given halves in grey and predicted ones in blue."""
    rows = {"truth": examples["right"]} | {name: model.predict(examples, "right") for name, model in fitted.items()}
    figure = Figure(figsize=(9, 0.75 * len(rows) + 0.5), layout="constrained")
    figure.suptitle("The first held-out example of each digit: left half given (grey), right half predicted (blue)")
    for axes, (name, halves) in zip(figure.subplots(len(rows), examples.shape[0]), rows.items(), strict=True):
        for ax, left, right in zip(axes, examples["left"], halves, strict=True):
            colours = "Greys" if name == "truth" else "Blues"
            ax.imshow(left.reshape(8, 4), cmap="Greys", vmin=0, vmax=16, extent=(0, 4, 0, 8))
            ax.imshow(right.reshape(8, 4), cmap=colours, vmin=0, vmax=16, extent=(4, 8, 0, 8))
            ax.set(xlim=(0, 8), xticks=[], yticks=[])
        axes[0].set_ylabel(name, rotation=0, ha="right", va="center")
    with atomic_write(path) as temporary:
        figure.savefig(temporary, dpi=130)
