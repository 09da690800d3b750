"""Small files of counts, laid out as Cell Ranger writes them."""

import gzip
import io

import h5py
import numpy as np
import scipy.io
from scipy import sparse

FEATURES = [
    ("E1", "TP53", "Gene Expression"),
    ("E2", "TBCE", "Gene Expression"),
    ("E3", "TBCE", "Gene Expression"),
    ("E4", "CD4", "Gene Expression"),
    ("A1", "CD4", "Antibody Capture"),
    ("A2", "CD8", "Antibody Capture"),
]
BARCODES = [f"{a}{b}{c}-1" for a in "TAG" for b in "CA" for c in "GTAC"]
COUNTS = np.random.default_rng(0).poisson(2, (len(BARCODES), len(FEATURES)))


def write_folder(folder, *, prefix="", packed=".gz", features="features.tsv", fields=3, counts=COUNTS.T):
    matrix = io.BytesIO()
    scipy.io.mmwrite(matrix, sparse.coo_array(counts))
    contents = {
        "matrix.mtx": matrix.getvalue(),
        "barcodes.tsv": "".join(f"{barcode}\n" for barcode in BARCODES).encode(),
        features: "".join("\t".join(feature[:fields]) + "\n" for feature in FEATURES).encode(),
    }
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / f"{prefix}{name}{packed}").write_bytes(gzip.compress(content) if packed else content)
    return folder


def write_h5(path, *, version=3):
    matrix = sparse.csc_array(COUNTS.T)
    names = ("features/id", "features/name", "features/feature_type") if version == 3 else ("genes", "gene_names")
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        for name in ("data", "indices", "indptr", "shape"):
            group[name] = getattr(matrix, name)
        group["barcodes"] = np.array(BARCODES, "S")
        for name, values in zip(names, zip(*FEATURES, strict=True), strict=False):
            group[name] = np.array(values, "S")
    return path
