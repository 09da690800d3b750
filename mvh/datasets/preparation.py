"""From each data set's original files to its arrays. A function takes the paths in the order of the catalogue."""

import gzip
import re
import warnings
import zipfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse
from scipy.io import arff, loadmat

from mvh.data.io.reading import require
from mvh.datasets.correlogram import autocorrelogram
from mvh.datasets.smallnorb import CATEGORIES, POSE

Arrays = dict[str, np.ndarray]

SMALLNORB_MEMBERS = r"smallNORB/test/\d+_(airplane|car)_\d+_lt\.jpg"
COREL_MEMBERS = r"(train|test)_jpeg/\d+\.jpeg|labels/\w+"
POSE_JUMP = 12.0
"""A frame starts a sequence if its pose is this many degrees from the last one. Other steps are all under 10."""
REAP_GENES, REAP_LEAST_CELLS, REAP_BINS = 2000, 20, 20
TARGET_COLUMNS = {"enb": 2, "wq": 14, "atp1d": 6, "oes10": 16, "jura": 3}


def members(archive: Path, pattern: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each matching file of a repository's zip archive, sorted by name.

    Names are relative to the archive's one top folder.
    """
    with zipfile.ZipFile(archive) as opened:
        for name, member in sorted((member.partition("/")[2], member) for member in opened.namelist()):
            if re.fullmatch(pattern, name):
                yield name, opened.read(member)


def smallnorb(archive: Path) -> Arrays:
    """Airplanes and cars, shrunk by means of 3 x 3 pixels, with the paper's numbers of training and test pairs.

    The files are numbered as the official test split's rows, which are sorted by instance, elevation, azimuth and
    lighting.
    """
    pictures: dict[str, list[np.ndarray]] = {toy: [] for toy in CATEGORIES}
    for name, content in members(archive, SMALLNORB_MEMBERS):
        pictures[name.split("_")[1]].append(np.asarray(Image.open(BytesIO(content))))
    arrays = {
        toy: np.rint(np.reshape(x, (-1, 32, 3, 32, 3)).mean(axis=(2, 4))).astype(np.uint8)
        for toy, x in pictures.items()
    }
    grid = np.meshgrid([0, 1, 2, 3, 5], range(9), range(0, 36, 2), range(6), indexing="ij")
    arrays |= {name: x.ravel().astype(np.uint8) for name, x in zip(POSE, grid, strict=True)}
    rows = np.random.RandomState(0).permutation(len(arrays["car"])).astype(np.int16)
    return arrays | {"train": rows[:1200], "test": rows[1200:4800]}


def corel5k(archive: Path) -> Arrays:
    """Each photo's autocorrelogram, and the tags that occur among both the training and the test photos."""
    files = dict(members(archive, COREL_MEMBERS))
    words = np.array(files["labels/words"].decode().split())
    arrays: dict[str, np.ndarray] = {}
    for part, labels in ("train", "training_label"), ("test", "test_label"):
        # A line has a photo's number, and then its tags' line numbers in the list of words.
        lines = [line.split() for line in files[f"labels/{labels}"].decode().splitlines()]
        photos = (Image.open(BytesIO(files[f"{part}_jpeg/{line[0]}.jpeg"])) for line in lines)
        arrays[f"{part}_image"] = np.array([autocorrelogram(photo) for photo in photos], np.float32)
        arrays[f"{part}_tags"] = tags = np.zeros((len(lines), len(words)), np.uint8)
        for row, line in zip(tags, lines, strict=True):
            row[np.array(line[1:], int) - 1] = 1
    used = arrays["train_tags"].any(axis=0) & arrays["test_tags"].any(axis=0)
    return arrays | {name: arrays[name][:, used] for name in ("train_tags", "test_tags")} | {"words": words[used]}


def mfeat(wheel: Path) -> Arrays:
    """Six views. The last column of each file is the digit."""
    arrays: dict[str, np.ndarray] = {}
    with zipfile.ZipFile(wheel) as opened:
        for view in "fou", "fac", "kar", "pix", "zer", "mor":
            with opened.open(f"mvlearn/datasets/UCImultifeature/mfeat-{view}.csv") as file:
                table = np.loadtxt(file, np.float32, delimiter=",", skiprows=1)
            arrays |= {view: table[:, :-1], "label": table[:, -1].astype(np.uint8)}
    return arrays


def breast_tcga(path: Path) -> Arrays:
    """Every table of the training and the test tumours."""
    parts = _read_r(path)["breast.TCGA"]
    return {
        f"{part}_{name}": np.asarray(x, str if name == "subtype" else float)
        for part in ("train", "test")
        for name, x in parts[f"data.{part}"].items()
    }


def nutrimouse(path: Path) -> Arrays:
    """Two views with their column names, and each mouse's diet and genotype."""
    found = _read_r(path)["nutrimouse"]
    arrays = {name: np.asarray(found[name], str) for name in ("diet", "genotype")}
    for view in "gene", "lipid":
        arrays |= {view: found[view].to_numpy(np.float32), f"{view}_names": np.asarray(found[view].columns, str)}
    return arrays


def brca_jive(path: Path) -> Arrays:
    """Three views with a tumour in each row, and the package's clusters."""
    found = _read_r(path)
    views = {str(name).lower(): np.asarray(x, np.float32).T for name, x in found["Data"].items()}
    return views | {"cluster": found["clusts"].astype(np.uint8)}


def citeseq(path: Path) -> Arrays:
    """Three assays, which R holds as sparse matrices with a cell in each column."""
    arrays = {}
    for name, matrix in _read_r(path)["CITEseq_example"].items():
        counts = sparse.csc_array((matrix.x, matrix.i, matrix.p), tuple(matrix.Dim))
        arrays[name.lower()] = counts.astype(np.uint16).T.toarray()
        arrays[f"{name.lower()}_names"] = np.asarray(matrix.Dimnames[0], str)
    return arrays


def reap_pbmc(*paths: Path) -> Arrays:
    """Two runs' genes and then their antibodies. The runs list the antibodies in different orders."""
    rna, adt = (pd.concat([_read_counts(path) for path in runs]) for runs in (paths[:2], paths[2:]))
    adt, counts = adt.loc[rna.index], sparse.csr_array(rna.to_numpy())
    totals = counts.sum(axis=1, dtype=np.int32)
    genes = _most_dispersed(counts, totals)
    return {
        "rna": counts[:, genes].toarray(),
        "adt": adt.to_numpy(),
        "rna_total": totals,
        "adt_total": adt.to_numpy().sum(axis=1, dtype=np.int32),
        "rna_names": np.asarray(rna.columns[genes], str),
        "adt_names": np.asarray(adt.columns, str),
        "batch": np.array([barcode.rpartition("-")[2] for barcode in rna.index]),
    }


def cite_mosaic(path: Path) -> Arrays:
    """Both assays for every cell. One that a cell lacks is NaN."""
    read = require("anndata", "datasets").io.read_elem
    with require("h5py", "datasets").File(path) as file:
        cells = read(file["obs"])
        arrays = {"cell_type": np.asarray(cells["celltype"], str), "batch": np.asarray(cells["batch"], str)}
        for view in "rna", "adt":
            table = read(file["mod"][view]).to_df().reindex(cells.index)
            arrays |= {view: table.to_numpy(np.float32), f"{view}_names": np.asarray(table.columns, str)}
    return arrays


def binary_density(*paths: Path) -> Arrays:
    """Files such as nips.train.data, as arrays such as "nips_train"."""
    return {path.stem.replace(".", "_"): np.loadtxt(path, np.uint8, delimiter=",") for path in paths}


def pose(path: Path) -> Arrays:
    """Frames in time order. The file doesn't say where its sequences start, so that is inferred."""
    found = loadmat(path)
    names = {"train_silhouette": "Y", "test_silhouette": "Y_test", "train_pose": "Z", "test_pose": "Z_test"}
    steps = np.linalg.norm(np.diff(found["Z"], axis=0, prepend=np.inf), axis=1)
    arrays = {name: found[key].astype(np.float32) for name, key in names.items()}
    return arrays | {"train_starts": np.flatnonzero(steps > POSE_JUMP)}


def emotions(*paths: Path) -> Arrays:
    """The training and the test file, whose last six columns are the labels."""
    arrays: dict[str, np.ndarray] = {}
    for part, path in zip(("train", "test"), paths, strict=True):
        found = _read_arff(path, targets=6)
        arrays |= {f"{part}_x": found.pop("x"), f"{part}_y": found.pop("y").astype(np.uint8), **found}
    return arrays


def multi_target(*paths: Path) -> Arrays:
    """Each file's inputs and targets, under its own name."""
    return {
        f"{path.stem}_{name}": x for path in paths for name, x in _read_arff(path, TARGET_COLUMNS[path.stem]).items()
    }


def _read_r(path: Path) -> dict[str, Any]:
    with warnings.catch_warnings():
        # A sparse matrix has no constructor, and comes as its slots. The text in these files is ASCII.
        warnings.filterwarnings("ignore", "Missing constructor")
        return require("rdata", "datasets").read_rda(path, default_encoding="ascii")


def _read_arff(path: Path, targets: int) -> Arrays:
    """Inputs "x" and targets "y", which are the last columns, and their names."""
    with path.open(encoding="utf-8") as file:
        table = pd.DataFrame(arff.loadarff(file)[0]).astype(np.float32)
    parts = {"x": table.iloc[:, :-targets], "y": table.iloc[:, -targets:]}
    names = {f"{name}_names": np.asarray(part.columns, str) for name, part in parts.items()}
    return {name: part.to_numpy() for name, part in parts.items()} | names


def _read_counts(path: Path) -> pd.DataFrame:
    """A table with a cell in each column, turned to have one in each row."""
    with gzip.open(path, "rt") as file:
        cells = next(file).split()
        lines = (line.partition("\t") for line in file)
        columns = {name: np.fromstring(counts, np.uint16, sep="\t") for name, _, counts in lines}
    return pd.DataFrame(np.array(list(columns.values())).T, cells, list(columns))


def _most_dispersed(counts: sparse.csr_array, totals: np.ndarray) -> np.ndarray:
    """The genes whose shares of a cell's molecules are most dispersed for their abundance, in their own order.

    The log ratio of variance to mean is standardised among genes of like means, by its median and deviation.
    """
    common = np.flatnonzero((counts > 0).sum(axis=0) >= REAP_LEAST_CELLS)
    shares = sparse.diags_array(1 / totals) @ counts[:, common]
    mean = shares.mean(axis=0)
    dispersion = pd.Series(np.log(shares.power(2).mean(axis=0) / mean - mean))
    alike = dispersion.groupby(pd.qcut(mean, REAP_BINS, labels=False, duplicates="drop"))
    excess = (dispersion - alike.transform("median")) / alike.transform("std")
    return np.sort(common[np.argsort(-excess.to_numpy(), kind="stable")[:REAP_GENES]])
