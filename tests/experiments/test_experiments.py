"""The paper's three experiments, at the size of --quick, and what they share."""

import argparse
import importlib
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mvh


@pytest.fixture
def script(monkeypatch):
    monkeypatch.delenv("MVH_DATA", raising=False)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module


@pytest.mark.parametrize(
    ("name", "only", "picture", "metric", "better", "worse"),
    [
        ("norb", "baseline|paper 2-layer RDBN ", "cars.png", "rmse", "mean", "ridge"),
        ("annotation", "baseline|default", "precision_recall.png", "curve_area", "ridge", "mean"),
        ("synthetic", "default|CCA|FOLS", "latents.png", "private_x", "multi-view harmonium", "CCA"),
    ],
)
@pytest.mark.slow
def test_quick(script, tmp_path, capsys, name, only, picture, metric, better, worse):
    arguments = ["--quick", "--out", str(tmp_path), "--only", only]
    script(name).main(arguments)
    table = pd.read_csv(tmp_path / "results.csv")
    values = table[table["metric"] == metric].set_index("model")["value"]
    assert len(values) >= 4 and np.isfinite(values).all() and "diverged" not in set(table["metric"])
    assert values[better] > values[worse]
    assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG") and worse in capsys.readouterr().out
    script(name).main(arguments)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "results.csv"), table)


def test_results_resume_and_record_divergence(script, tmp_path, capsys):
    common, calls = script("common"), []
    args = common.parse(common.parser("trial", ""), ["--out", str(tmp_path)])

    def measure():
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        if len(calls) == 4:
            raise mvh.DivergenceError("It diverged at step 3.")
        return {"error": len(calls), "curve": np.arange(3)}

    def run():
        results = common.Results(args, np.ones(2))
        for seed in range(3):
            results.run(measure, model="NA", seed=seed)
        return results

    with pytest.raises(KeyboardInterrupt):
        run()
    results = run()
    assert run().table[["metric", "value"]].to_numpy().tolist() == [["error", 1], ["error", 3], ["diverged", 1]]
    assert len(calls) == 4 and "step 3" in results.table["note"].iloc[-1]
    assert "2.0000 (1.0000 to 3.0000)" in results.summary("model")
    assert results.arrays(model="NA", seed=0)["curve"].tolist() == [0, 1, 2]
    with pytest.raises(SystemExit, match="2"):
        common.Results(args, np.zeros(2))
    assert "other data" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "advice"), [("norb", "cs.nyu.edu"), ("annotation", "tags.txt")])
def test_without_data_it_says_what_to_get(script, tmp_path, capsys, monkeypatch, name, advice):
    def offline(name):
        raise OSError("The download failed.")

    monkeypatch.setattr(mvh.datasets, "fetch", offline)
    for arguments in [], ["--data", str(tmp_path)]:
        with pytest.raises(SystemExit, match="2"):
            script(name).main([*arguments, "--out", str(tmp_path / "out")])
        assert advice in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_norb_reads_originals_and_prepared_files(script, tmp_path):
    poses = np.array([[4, 0, 2 * (i % 8), 0] for i in range(16)], "<i4")
    pictures = np.broadcast_to(np.arange(16, dtype=np.uint8)[:, None, None, None], (16, 2, 96, 96))
    for part, x in {"dat": pictures, "cat": np.repeat([2, 4], 8).astype("<i4"), "info": poses}.items():
        header = [0x1E3D4C55 if part == "dat" else 0x1E3D4C54, x.ndim, *x.shape, *[1] * (3 - x.ndim)]
        path = tmp_path / f"smallnorb-5x46789x9x18x6x2x96x96-training-{part}.mat"
        path.write_bytes(struct.pack(f"<{len(header)}i", *header) + x.tobytes())
    args = argparse.Namespace(quick=False, data=tmp_path)
    train, test = script("norb").load(args)
    assert (train["car"].shape, test["car"].shape) == ((2, 1024), (6, 1024))
    assert np.allclose(test["car"] - test["airplane"], 8 / 255)

    images = np.full((5, 32, 32), 255, np.uint8)
    np.savez(tmp_path / "smallnorb.npz", airplane=images, car=images, train=[0, 1], test=[2, 3, 4])
    assert np.array_equal(script("norb").load(args)[1]["car"], np.ones((3, 1024)))


def test_annotation_reads_photos_and_prepared_files(script, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in "red", "green", "blue", "gray":
        Image.new("RGB", (20, 20), name).save(tmp_path / "photos" / f"{name}.png")
    (tmp_path / "tags.txt").write_text("red, warm, bright\ngreen, cool, bright\nblue, cool\n")
    args = argparse.Namespace(quick=False, data=tmp_path)
    train, test = script("annotation").load(args)
    assert (train["image"].shape, test["tags"].shape) == ((2, 192), (1, 3))

    parts = {"train": 3, "test": 2}
    np.savez(
        tmp_path / "corel5k.npz", **{f"{p}_{v}": np.ones((n, 4)) for p, n in parts.items() for v in ("image", "tags")}
    )
    assert script("annotation").load(args)[1].shape == (2,)


def test_a_signal_counts_only_in_its_own_unit(script):
    signals = np.random.default_rng(0).standard_normal((500, 3))
    match, swapped = script("synthetic").match, -signals[:, [1, 0, 2]]
    assert np.allclose(match(swapped, ["shared_0", "shared_1", "shared_2"], signals)[1], -1)
    assert (np.abs(match(swapped, ["shared_0", "private_x_0", "private_y_0"], signals)[1][:2]) < 0.2).all()


def test_the_paper_page_has_a_users_model_and_the_published_figures(script, tmp_path):
    (tmp_path / "mine.py").write_text("from mvh import zoo\nmine = zoo.CCA(3)\n")
    only = r"mine|baseline random"
    script("paper").main(["--quick", "--out", str(tmp_path), "--only", only, "--model", f"{tmp_path}/mine.py:mine"])
    page = (tmp_path / "paper.html").read_text()
    assert page.count("<th>mine [") == page.count("data:image/png") == 3 and "<td>.5205</td>" in page
