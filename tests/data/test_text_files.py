"""Compressed files, encodings and long cells."""

import bz2
import csv
import gzip
import lzma

import pytest

from mvh.data.io.files import read_views

PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "two gzip members": lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]),
    "bzip2 level 1": lambda data: bz2.compress(data, 1),
    "bzip2 level 5": lambda data: bz2.compress(data, 5),
    "bzip2 level 9": bz2.compress,
    "xz": lzma.compress,
}
WESTERN = ["Zürich", "µg", "€", "5 °C", "São Paulo", "Šibenik", "œuf", "É", "a\u2013b"]


def read(folder, content, name="a.csv", **options):
    (folder / name).write_bytes(content)
    return read_views({"a": folder / name}, **options)["a"]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.bz2", "a"])
@pytest.mark.parametrize("packer", PACKERS)
def test_compression_is_told_from_the_contents_whatever_the_name(tmp_path, packer, name):
    assert read(tmp_path, PACKERS[packer](b"id,x\na,1\nb,3\nc,2\n"), name).x.to_dict() == {"a": 1, "b": 3, "c": 2}


@pytest.mark.parametrize("packer", ["gzip", "bzip2 level 5", "xz"])
def test_a_compressed_file_that_was_cut_short(tmp_path, packer):
    with pytest.raises(ValueError, match="cut short"):
        read(tmp_path, PACKERS[packer](b"id,x\na,1\nb,3\n")[:-6])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_option(tmp_path, encoding):
    for word in [*WESTERN, "Москва", "東京", "😀"]:
        assert read(tmp_path, f"id,c\na,{word}\n".encode(encoding)).c.tolist() == [word]


@pytest.mark.parametrize("word", WESTERN)
def test_one_accent_in_a_short_windows_file(tmp_path, word):
    with pytest.warns(UserWarning, match="Windows-1252.*in row 2"):
        assert read(tmp_path, f"id,c\na,{word}\n".encode("cp1252")).c.tolist() == [word]


def test_the_warning_shows_what_another_code_page_turned_into(tmp_path):
    with pytest.warns(UserWarning, match="gives 'Ìîñêâà' in row 2.*--encoding"):
        read(tmp_path, "id,c\na,Москва\n".encode("cp1251"))


def test_a_byte_order_mark_outranks_the_option(tmp_path):
    assert read(tmp_path, "id,c\na,Köln\n".encode("utf-16"), encoding="cp1251").c.tolist() == ["Köln"]


@pytest.mark.parametrize(("mark", "options"), [(b"", {"encoding": "UTF8"}), (b"\xef\xbb\xbf", {})])
def test_no_other_encoding_stands_in_for_the_stated_one(tmp_path, mark, options):
    with pytest.raises(ValueError, match="row 3 isn't UTF-8"):
        read(tmp_path, mark + "id,c\na,Bonn\nb,Köln\n".encode("cp1252"), **options)


def test_unmarked_utf_16_that_starts_in_another_script_asks_for_its_encoding(tmp_path):
    content = "名,x\na,1.5\nb,2.5\n".encode("utf-16-le")
    with pytest.raises(ValueError, match="--encoding utf-16-le"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding="utf-16-le").x.to_dict() == {"a": 1.5, "b": 2.5}


@pytest.mark.parametrize("cell", ["ACGT" * 40_000, '"' + "some, words; " * 12_000 + '"'], ids=["bare", "quoted"])
def test_a_very_long_cell(tmp_path, cell):
    limit = csv.field_size_limit()
    frame = read(tmp_path, f"id,c,x\na,{cell},1.5\nb,short,2.5\n".encode())
    assert frame.c.tolist() == [cell.strip('" '), "short"]
    assert frame.x.tolist() == [1.5, 2.5]
    assert csv.field_size_limit() == limit
