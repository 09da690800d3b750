"""Headers of numbers, rows of statistics, mixed units and classes that look like missing values."""

import warnings

import numpy as np
import pandas as pd
import pytest

from mvh.data.io.files import read_views

LINES = ["HeLa", "MCF7", "A549", "K-562", "Jurkat", "U2OS", "PC-3", "22Rv1"]
NUMBERED = [f"L{i}" for i in range(8)]
SAMPLES = "id,x,y\na,1,2\nb,3,5\nc,2,2\nd,6,3\n"
REGIONS = "id,region,x\na,NA,1.5\nb,EU,2.5\nc,NA,0.5\nd,,3\ne,APAC,1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.csv").write_text(content, encoding="utf-8")
        return read_views({"a": tmp_path / "a.csv"}, **options)["a"]

    return read


def responses(labels, width, seed=0):
    values = np.random.default_rng(seed).uniform(size=(len(labels), width))
    return "".join(f"{label},{','.join(f'{x:.3f}' for x in row)}\n" for label, row in zip(labels, values, strict=True))


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("cell line,0.01,0.1,1,10,100", NUMBERED),
        ("cell line,0.5,0.25", NUMBERED),
        ("cell line,0.1,0.1,0.5,0.5", NUMBERED),
        ("tissue,0.7,0.2,0.4", ["lung", "skin"] * 4),
        ("line,0.01,0.1,1,10,100", LINES),
        ("line,0.2,0.4,0.6", LINES),
        ("line,0,0.1,0.3,1", LINES),
        ("line,0.05,0.1,0.4,0.5,0.9", LINES),
        ("line,450.5,632.8", LINES),
    ],
)
def test_a_header_of_doses_never_becomes_a_sample(read, header, labels):
    content = f"{header}\n{responses(labels, header.count(','))}"
    with pytest.raises(ValueError, match=r"row 1 .* could be a header or data.*--header 1"):
        read(content)
    if labels[0] != labels[2] and "0.1,0.1" not in header:
        assert read(content, header=1).index.tolist() == labels


def test_doses_without_ids_or_down_the_first_column(read):
    rows = [line.split(",") for line in f"dose,0.01,0.1,1,10\n{responses(NUMBERED, 4)}".splitlines()]
    with pytest.raises(ValueError, match="could be a header or data"):
        read("\n".join(",".join(row[1:]) for row in rows))
    with pytest.raises(ValueError, match="'dose', could name the features"):
        read("\n".join(map(",".join, zip(*rows, strict=True))), transpose=True)


@pytest.mark.parametrize("labels", [NUMBERED, LINES])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 9])
def test_measurements_without_a_header_are_read_as_data(read, labels, width):
    for seed in range(5):
        assert read(responses(labels, width, seed)).index.tolist() == labels


def test_a_rare_class_in_the_first_row_makes_no_header(read):
    assert len(read("widow,bad,0.5,0.2\n" + "single,bad,0.7,0.1\nmarried,good,0.3,0.9\n" * 4)) == 9


@pytest.mark.parametrize(
    "footer",
    [
        "Mean,3,3\nSD,2.16,1.41\n",
        ",,\nAverage:,3,3\n,,\nStd. Dev.,2.16,1.41\nN,4,4\n",
        "Mean (n=4),3,3\nSEM,1.08,0.71\nMedian,2.5,2.5\n",
        "mean,3,3\nstd,2.16,1.41\nmin,1,2\n25%,1.75,2\nmax,6,5\n",
    ],
)
def test_statistics_below_a_mean_are_skipped(read, footer):
    with pytest.warns(UserWarning, match="sums up the others"):
        assert read(SAMPLES + footer).index.tolist() == list("abcd")


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (SAMPLES + "Min,1,2\nMax,6,5\n", "'Min', 'Max'"),
        (SAMPLES + "Mean,3,3\nLOD,0.1,0.1\n", "'Mean'"),
        (SAMPLES.replace("c,", "Subtotal,4,7\nc,"), "'Subtotal'"),
    ],
)
def test_other_statistics_stay_and_are_named(read, content, kept):
    with pytest.warns(UserWarning, match=f"kept {kept} among the samples"):
        read(content)


def test_south_dakota_is_a_sample(read):
    assert "SD" in read("state,x\nRI,1.5\nSC,2.5\nSD,3.5\nTN,4.5\n").index
    with warnings.catch_warnings(action="ignore"):
        assert read("state,x\nRI,1.5\nSC,2.5\nSD,3.5\nTotal,7.5\n").index.tolist() == ["RI", "SC", "SD"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["25%", "30", "40%"], "row 3, column 'rate' is '30', but row 2 is '25%'"),
        (["25", "30", "40 %"], "row 4, column 'rate' is '40 %', but row 2 is '25'"),
        (["$25", "€30", "$40"], "row 3, column 'rate' is '€30'"),
    ],
)
def test_mixed_units_are_refused(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read("id,rate\na,{}\nb,{}\nc,{}\n".format(*cells))


def test_zero_and_missing_values_need_no_percent_sign(read):
    np.testing.assert_array_equal(read("id,rate\na,25%\nb,0\nc,NA\n").rate, [0.25, 0, np.nan])


def test_na_is_a_class_if_the_column_is_named_as_text(read):
    region = read(REGIONS, text="region").region
    assert region.dropna().to_dict() == {"a": "NA", "b": "EU", "c": "NA", "e": "APAC"}
    plain = read(REGIONS)
    assert plain.region.dropna().tolist() == ["EU", "APAC"]
    assert "--text region" in " ".join(plain.attrs["notes"])


def test_na_is_missing_among_numbered_classes(read):
    assert read("id,stage\na,1\nb,NA\nc,2\n", text="stage").stage.isna().tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", ["object", "string", "category"])
def test_na_is_a_class_in_parquet(tmp_path, dtype):
    pd.DataFrame({"region": pd.Series(["NA", "EU", None, "NA"], dtype=dtype), "x": 1.5}).to_parquet(tmp_path / "a.pq")
    assert read_views({"a": tmp_path / "a.pq"})["a"].region.dropna().to_dict() == {0: "NA", 1: "EU", 3: "NA"}
