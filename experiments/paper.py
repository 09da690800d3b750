"""Run the three experiments of Kang and Choi (2011), and write one page with their results beside ours.

An interrupted run resumes. Each experiment has a folder under --out, and the page is paper.html there.
"""

import base64
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import annotation
import common
import norb
import pandas as pd
import synthetic


class Experiment(NamedTuple):
    """One of the paper's experiments. `published` is model -> its result, as the paper gives it."""

    script: ModuleType
    title: str
    about: str
    picture: str
    published: dict[str, str]


def _by_depth(model: str, *results: str) -> dict[str, str]:
    return {f"{layers}-layer {model}": result for layers, result in enumerate(results, 2)}


EXPERIMENTS = (
    Experiment(
        synthetic,
        "Synthetic signals",
        "The absolute correlation of each true signal with its feature. The paper gives pictures, and no figures.",
        "latents.png",
        {"multi-view harmonium": "exact", "FOLS-GPLVM": "correct, less exact"}
        | dict.fromkeys(("MWH", "shared GPLVM", "CCA"), "fails"),
    ),
    Experiment(
        norb,
        "smallNORB",
        "Cars from airplanes: the RMSE of pixels. Unless --data had the official training split, the toys are others"
        " than the paper's.",
        "cars.png",
        _by_depth("RDBN", ".0958", ".0936", ".0923")
        | _by_depth("MWH", ".0973", ".1377", ".1379")
        | {"FOLS-GPLVM": ".2489", "shared GPLVM": ".2089", "random": ".5205"},
    ),
    Experiment(
        annotation,
        "Image annotation",
        "Tags from colours. The paper's measure is curve_area. Its photos were not available, and had 59 tags, where"
        " Corel5k has 260, so only the order of the models compares.",
        "precision_recall.png",
        _by_depth("RDBN", ".0565", ".0598", ".0620")
        | _by_depth("MWH", ".0251")
        | {"FOLS-GPLVM": ".0267", "shared GPLVM": ".0180", "random": ".0190"},
    ),
)


def section(experiment: Experiment, folder: Path) -> str:
    """An experiment's table of medians over seeds, where its rows were run, and its picture."""
    heading = f"<h2>{experiment.title}</h2><p>{experiment.about}</p>"
    if not (folder / "results.csv").exists():
        return f"{heading}<p>No rows have been run.</p>"
    rows = common.read_results(folder / "results.csv")
    table = rows.pivot_table("value", ["recipe", "model"], "metric", aggfunc="median", sort=False)
    table["seeds"] = rows.groupby(["recipe", "model"])["seed"].nunique()
    table.insert(0, "published", [experiment.published.get(model, "") for _, model in table.index])
    origins = pd.DataFrame(rows[["commit", "hardware"]].drop_duplicates()).to_html(index=False, border=0)
    picture = base64.b64encode((folder / experiment.picture).read_bytes()).decode()
    figures = table.rename_axis(columns=None).to_html(float_format="{:.4f}".format, na_rep="", border=0)
    return f'{heading}{figures}<img alt="{experiment.title}" src="data:image/png;base64,{picture}">{origins}'


def main(argv: list[str] | None = None) -> None:
    args = common.parse(common.parser("paper", __doc__), argv)
    shared = [f"--seed={args.seed}", f"--seeds={len(args.seeds)}", f"--only={args.only.pattern}"]
    shared += ["--quick"] * args.quick + [f"--data={args.data}"] * bool(args.data)
    shared += [f"--model={spec}" for spec in args.model]
    sections = []
    for experiment in EXPERIMENTS:
        folder = args.out.expanduser() / experiment.script.__name__
        experiment.script.main([*shared, f"--out={folder}"])
        sections.append(section(experiment, folder))
    title = "Kang and Choi (2011), repeated"
    style = "body{font-family:sans-serif;max-width:60em;margin:auto} img{width:100%} td,th{padding:0 .6em}"
    caution = "<p><b>This is a quick run on generated data. It says nothing about the paper.</b></p>" * args.quick
    page = args.out.expanduser() / "paper.html"
    head = f'<!doctype html><meta charset="utf-8"><title>{title}</title><style>{style}</style>'
    page.write_text(f"{head}<h1>{title}</h1>{caution}{''.join(sections)}", encoding="utf-8")
    common.say(f"Wrote {page}")


if __name__ == "__main__":
    main()
