"""Text files, as people save them, must read like the clean one."""

import gzip
import warnings

import numpy as np
import pandas as pd
import pytest

from mvh.data import capacity
from mvh.data.io.files import read_views

CLEAN = """Sample ID,weight,change,smoker,city
001,71.25,-2.5,yes,Zürich
002,1068.5,,no,Köln
010,76.125,0.25,no,Zürich
"""
EXPECTED = pd.DataFrame(
    {
        "weight": [71.25, 1068.5, 76.125],
        "change": [-2.5, np.nan, 0.25],
        "smoker": [1.0, 0.0, 0.0],
        "city": pd.Categorical(["Zürich", "Köln", "Zürich"]),
    },
    index=pd.Index(["001", "002", "010"], name="Sample ID"),
)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_views({"a": path}, **options)["a"]

    return read


def notes(frame):
    return " ".join(frame.attrs["notes"])


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "declared separator": "sep=:\n" + CLEAN.replace(",", ":"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1068", "1.068"),
    "thousands spaces": EUROPEAN.replace("1068", "1\u202f068"),
    "thousands commas": CLEAN.replace("1068.5", '"1,068.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "brackets": CLEAN.replace("-2.5", "(2.5)"),
    "trailing minus": CLEAN.replace("-2.5", "2.5-"),
    "percent and currency": CLEAN.replace(",0.25", ",25%").replace("-2.5", "-250%").replace("71.25", "$71.25"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank lines": "\n" + CLEAN.replace("\n", "\n  \n"),
    "empty rows": CLEAN.replace("\n", "\n,,,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "code fence": f"```csv\n{CLEAN}```\n",
    "true and false": CLEAN.replace("yes", "TRUE").replace("no", "False"),
    **{f"gap {gap}": CLEAN.replace(",,", f",{gap},") for gap in ("NA", "n/a", "NaN", "NULL", "None", "#N/A", "-", ".")},
}


@pytest.mark.parametrize("variant", SAME)
def test_saved_another_way_reads_the_same(read, variant):
    pd.testing.assert_frame_equal(read(SAME[variant]), EXPECTED)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252"),
        ("Report,,,,\n,,,,\n" + CLEAN, "skipped row 1 above"),
        ("# Exported: 2024, May\n# Rows: 3\n" + CLEAN, "skipped row 1, 2 above"),
        ("Exported,2024\n" + CLEAN, "skipped row 1 above"),
        ("Who,Values,Values,Other,Other\n" + CLEAN, "skipped row 1 above"),
        (CLEAN.replace("city\n", "city\n,kg,kg,,\n"), "row 2, which has no id"),
        (CLEAN + "Total,1215.875,-2.25,,\n", "row 5, 'Total'"),
        (CLEAN + "\nSource: the clinic\n", "row 6 below"),
    ],
)
def test_what_is_skipped_or_assumed_is_reported(read, content, warning):
    with pytest.warns(UserWarning, match=warning):
        pd.testing.assert_frame_equal(read(content), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("71.25", "about 71"), r"a.csv: row 2, column 'weight' is 'about 71'.*--text weight"),
        (CLEAN.replace("0.25", "#DIV/0!"), r"row 4, column 'change' is '#DIV/0!'"),
        (CLEAN.replace("0.25", "1_2"), r"row 4, column 'change' is '1_2'"),
        (CLEAN.replace("0.25", "10³"), r"row 4, column 'change'"),
        (CLEAN.replace("0.25", "-inf"), r"row 4, column 'change' is '-inf', which is infinite"),
        (CLEAN.replace("0.25", '"0,25"'), r"row 4, column 'change' is '0,25', but the column's decimal mark"),
        (CLEAN.replace("010", "001"), r"duplicate id '001', in row 2 and row 4"),
        (CLEAN.replace("010", ""), r"row 4 has values but no id"),
        (CLEAN.replace("change", "weight "), r"more than one column is named 'weight'"),
        (CLEAN.replace("change", ""), r"column 3 has values but no name in row 1"),
        (CLEAN.replace("1068.5", "1,068.5"), r"row 3 has 6 cells, but the header has 5"),
        (CLEAN.replace("Köln", '"Köln'), r"row 3 has a quotation mark"),
        ("id,x\na,1,5\nb,2,5\n", r"row 2 has 3 cells, but the header has 2"),
        ('id,x\na,"1,234"\nb,"2,500"\n', r"could be 1234 or 1.234.*--decimal"),
        ("id;x\na;1.234\nb;2.500\n", r"could be 1.234 or 1234.*--decimal"),
        ("3,7,5\n4,2,2\n1,0,9\n", r"could be a header or data.*--header 1.*--header 0"),
        (CLEAN.replace("Köln", "東京、").replace("ü", "u").encode("shift_jis"), r"row 3 isn't UTF-8.*--encoding"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR\x01\x02", "isn't a text file"),
        ("s1,cat\ns2,dog\ns3,cat\n", "could be a header or data"),
        ("0.5,oops,1.5\n2.5,3.5,1.2\n1.1,2.2,3.3\n", "could be a header or data"),
        ("id,x\na,<0.1\nb,<0.1\nc,<0.1\nd,0.5\n", r"row 2, column 'x' is '<0.1'.*first of 3"),
        ("x,y\n1.5,2,5\n3.5,4,5\n", "row 2 has 3 cells"),
        ("", "empty"),
        (" \n,,\n", "empty"),
        ("id,x\n", "no data"),
        ("id\na\nb\n", "no column is left"),
    ],
)
def test_ambiguous_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read("id;x\na;1.234\n", decimal=",").x.tolist() == [1234]
    assert read("id;x\na;1.234\n", decimal=".").x.tolist() == [1.234]
    assert read("id;x;y\na;1.234;2,5\n").x.tolist() == [1234]
    assert read("id;x\na;311,026\nb;1 172,842\n").x.tolist() == [311.026, 1172.842]
    assert read("3,7\n4,2\n", header=0).to_numpy().tolist() == [[3, 7], [4, 2]]
    assert list(read("3,7\n4,2\n", header=1).columns) == ["3", "7"]
    assert read("id,c\na,Москва\n".encode("cp1251"), encoding="cp1251").c.tolist() == ["Москва"]
    assert read("id,stage\na,1\nb,2\nc,X\n", text="Stage").stage.tolist() == ["1", "2", "X"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "Sampel ID"}, "Did you mean 'Sample ID'"),
        ({"text": ["citty"]}, "Did you mean 'city'"),
        ({"transpose": {"b": True}}, "'b', which has no file"),
        ({"transpose": "a"}, "True, False, or a dict"),
        ({"decimal": ";"}, "decimal must be"),
        ({"header": 40}, "row 40 is empty"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"id": 0}, "id must be"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('"x","y"\n"a",1.5,2\n"b",3.5,4\n', "a.csv"),
        ('"x" "y"\n"a" 1.5 2\n"b" 3.5 4\n', "a.txt"),
        ("# id x y\na 1.5 2\nb 3.5 4\n", "a.txt"),
        (",x,y\na,1.5,2\nb,3.5,4\n", "a.csv"),
        ("#id\tx\ty\na\t1.5\t2\nb\t3.5\t4\n", "a.tsv"),
        ("id    x  y\n a  1.5  2\n b  3.5  4\n", "a.txt"),
    ],
)
def test_headers_of_r_and_friends(read, content, name):
    assert read(content, name).to_dict("index") == {"a": {"x": 1.5, "y": 2}, "b": {"x": 3.5, "y": 4}}


def test_a_first_row_of_numbers(read):
    assert read("0.5,1.5\n2.5,3.5\n").to_numpy().tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert read("a,0.5,1.5\nb,2.5,3.5\n").index.tolist() == ["a", "b"]
    assert read("0,1,2\n5,6,7\n").to_numpy().tolist() == [[5, 6, 7]]
    assert list(read("site,2019,2020,2021\na,1.5,2.5,3.5\n").columns) == ["2019", "2020", "2021"]


def test_one_column_keeps_its_missing_values_in_place(read):
    with pytest.warns(UserWarning, match="first: row 3"):
        np.testing.assert_array_equal(read("x\n1,5\n\n2,25\n").x, [1.5, np.nan, 2.25])


def test_without_ids_an_empty_row_keeps_its_place(read):
    with pytest.warns(UserWarning, match="1 sample with no values"):
        np.testing.assert_array_equal(read("x,y\n1.5,2\n,\n\n3.5,4\n").x, [1.5, np.nan, 3.5])


def test_short_rows_end_in_missing_values_and_are_reported(read):
    with pytest.warns(UserWarning, match="row 3 ended early"):
        frame = read("sample\tsex\tage\tdied\nH1\tm\t75.5\tTRUE\nH2\tf\nH3\tf\t60\tFALSE\n", "a.txt")
    assert frame.sex.tolist() == ["m", "f", "f"]
    np.testing.assert_array_equal(frame[["age", "died"]], [[75.5, 1], [np.nan, np.nan], [60, 0]])


def test_none_and_minus_are_categories_among_text(read):
    frame = read("id,drug,test\na,None,+\nb,aspirin,-\nc,NA,-\n")
    assert frame.drug.tolist()[:2] == ["None", "aspirin"] and pd.isna(frame.drug["c"])
    assert frame.test.tolist() == ["+", "-", "-"]


@pytest.mark.parametrize(
    ("content", "ids", "rule"),
    [
        (",x\n7,1.5\n3,2.5\n", ["7", "3"], "header is blank"),
        ("patientID,x\n7,1.5\n3,2.5\n", ["7", "3"], "id-like"),
        ("id,x\n10.0,1.5\n200.0,2.5\n", ["10", "200"], "id-like"),
        ("id,x\n1.1E+05,1.5\n1.2E+05,2.5\n", ["1.1E+05", "1.2E+05"], "id-like"),
        ("tube,x\n07,1.5\n13,2.5\n", ["07", "13"], "unique text"),
        ("who,x\nNA,1.5\nbo,2.5\n", ["NA", "bo"], "unique text"),
        ("x,sample_id\n1.5,b\n2.5,a\n", ["b", "a"], "column 'sample_id'"),
        ("x\n1.5\n2.5\n", [0, 1], "by position"),
    ],
)
def test_id_rules_say_which_applied(read, content, ids, rule):
    frame = read(content)
    assert frame.index.tolist() == ids and frame.x.tolist() == [1.5, 2.5]
    assert rule in notes(frame)


def test_row_numbers_lose_to_a_real_id(read):
    with pytest.warns(UserWarning, match="left out 'the unnamed first column'"):
        assert read('"","sample_id","x"\n"1","b",1.5\n"2","a",2.5\n').x.to_dict() == {"b": 1.5, "a": 2.5}


def test_an_id_never_silently_becomes_a_feature(read):
    with pytest.warns(UserWarning, match="left out 'Sample ID'"):
        frame = read(CLEAN, id=False)
    assert list(frame.columns) == list(EXPECTED.columns) and isinstance(frame.index, pd.RangeIndex)
    with pytest.warns(UserWarning, match="'MRN', is used as a feature.*--id MRN"):
        read("MRN,x\n" + "".join(f"{500 + 7 * i},0.5\n" for i in range(9)))
    with pytest.warns(UserWarning, match="left out 'owner'"):
        assert list(read("id,owner,x\n" + "".join(f"{i},p{i},0.5\n" for i in range(30))).columns) == ["x"]


def test_measurements_with_id_like_names_stay(read):
    assert read("case,x\n1,1.5\n0,2.5\n1,3.5\n", id=False)["case"].tolist() == [1, 0, 1]
    assert list(read("index,ID1,lipid,cell\n0.5,3,4,T\n1.5,5,6,T\n").columns) == ["index", "ID1", "lipid", "cell"]


def test_labels_that_differ_only_in_case_are_kept_and_pointed_out(read):
    with pytest.warns(UserWarning, match="'AA' and 'Aa' count as different"):
        assert read("id,gene\na,AA\nb,Aa\n").gene.tolist() == ["AA", "Aa"]


def test_dates_are_left_out(read):
    with pytest.warns(UserWarning, match="left out 'seen': dates"):
        assert list(read("id,seen,x\na,31.01.2024,1\nb,01.02.2024,2\n").columns) == ["x"]


def test_dates_that_lost_their_format_are_pointed_out(read):
    with pytest.warns(UserWarning, match="'start date' is used as numbers"):
        read("id,start date\na,45294\nb,45303\n")


def test_features_in_rows(read):
    turned = (
        ",001,002,010\nweight,71.25,1068.5,76.125\nchange,-2.5,NA,0.25\nsmoker,yes,no,no\ncity,Zürich,Köln,Zürich\n"
    )
    pd.testing.assert_frame_equal(read(turned, transpose=True), EXPECTED.rename_axis(None))
    assert read("gene,101,7\nA,5,0\nB,1,0\n", transpose=True).A.to_dict() == {"101": 5, "7": 0}
    with pytest.raises(ValueError, match="column 3, row 'weight' is 'oops'"):
        read(turned.replace("1068.5", "oops"), transpose=True)
    with pytest.raises(ValueError, match="duplicate id '001', in column 2 and column 4"):
        read(turned.replace("010", "001"), transpose=True)


def test_files_that_cannot_be_paired(tmp_path):
    files = {
        "ids": "id,x\na,1.5\nb,2.5\n",
        "turned": ",a,b\ny,1.5,2.5\n",
        "two": "z\n1.5\n2.5\n",
        "three": "w\n1.5\n2.5\n3.5\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)

    def read(*names, **options):
        return read_views({name: tmp_path / name for name in names}, **options)

    with pytest.raises(ValueError, match="--transpose"):
        read("ids", "turned")
    assert read("ids", "turned", transpose={"turned": True})["turned"].y.to_dict() == {"a": 1.5, "b": 2.5}
    with pytest.raises(ValueError, match="ids in 'ids' but none in 'two'"):
        read("ids", "two")
    with pytest.raises(ValueError, match="'two' has 2, 'three' has 3"):
        read("two", "three")
    with pytest.raises(FileNotFoundError, match="Did you mean 'three'"):
        read("thre")


def test_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_TEXT_BYTES", 1000)
    large = b"x,y\n" + b"1,2\n" * 1000
    for content in (large, gzip.compress(large)):
        with pytest.raises(ValueError, match="more than 1,000 bytes"):
            read(content)


def test_a_wide_table_with_a_short_header(read):
    values = np.arange(3 * 900).reshape(3, 900) / 8
    header = "\t".join(f"g{j}" for j in range(900))
    with warnings.catch_warnings(action="error"):
        frame = read("\n".join([header, *("\t".join([f"s{i}", *map(str, row)]) for i, row in enumerate(values))]))
    np.testing.assert_array_equal(frame, values)
    assert frame.columns[-1] == "g899"
