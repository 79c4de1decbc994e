import numpy as np
import pandas as pd
import pytest

import dsink
from dsink.readers import Hints, read

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

CLEAN = "sample,apple,pear,plum\nfirst,1.5,0,1234.25\nsecond,2.25,3,0.5\nthird,0.125,12,4\n"
IDS, BINS = ["first", "second", "third"], ["apple", "pear", "plum"]
VALUES = [[1.5, 0, 1234.25], [2.25, 3, 0.5], [0.125, 12, 4]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def contents(table):
    return table.row_names, table.column_names, table.data.tolist()


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n  \n,,,\n"),
    "title": "Counts, by sample\n\n" + CLEAN,
    "padded title": "Counts 2024,,,\n,,,\n" + CLEAN,
    "export details": "Exported:,2024-01-02\nRows:,3\n" + CLEAN,
    "comments": "# one, two, three, four, five\n" + CLEAN + "# the end\n",
    "group headings": ",Fruit,,\n" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\N{NO-BREAK SPACE}234"),
    "exponents": GERMAN.replace("0,125", "1,25E-01"),
    "sep line": "sep=;\n" + GERMAN,
    "spaces around cells": CLEAN.replace(",", " , "),
    "last separator": CLEAN.replace("\n", ",\n"),
    "empty first column": "," + CLEAN.strip().replace("\n", "\n,"),
    "empty corner": CLEAN.removeprefix("sample"),
    "notes": CLEAN.replace("plum", "plum,notes,remarks").replace("0.5", "0.5,bruised"),
    "no corner, as R writes": CLEAN.removeprefix("sample,"),
    "ids last": "apple,pear,plum,\n1.5,0,1234.25,first\n2.25,3,0.5,second\n0.125,12,4,third\n",
}


@pytest.mark.parametrize("form", SAME)
def test_saved_forms_give_the_clean_table(saved, form):
    assert contents(dsink.read(saved(SAME[form]))) == (IDS, BINS, VALUES)


@pytest.mark.parametrize("name", ["t.CSV", "t.tsv", "t.csv.gz", "a b (2).txt"])
def test_names_of_files(saved, name):
    assert contents(dsink.read(saved(GERMAN, name), transpose=True)) == (BINS, IDS, np.transpose(VALUES).tolist())


@pytest.mark.parametrize(
    "corner, ids",
    [
        ("specimen", ["007", "010", "123"]),
        ("", ["3", "1", "2"]),
        ("patient_id", ["17", "4", "9"]),
        ("run_id", ["1.10", "1.1", "1e5"]),
        ("sample", ["NA", "nan", "null"]),
        ("specimen", ["1_1", "1_2", "2_1"]),
        ("specimen", ["a;1", "b;2", "c;3"]),
        ("specimen", ["Zoë", "no #2", "细胞"]),
    ],
)
def test_ids_stay_text(saved, corner, ids):
    text = CLEAN.replace("sample", corner)
    for old, new in zip(IDS, ids, strict=True):
        text = text.replace(old, new)
    assert contents(dsink.read(saved(text))) == (ids, BINS, VALUES)


@pytest.mark.parametrize("seed", range(12))
def test_what_pandas_and_numpy_write_reads_back_bit_for_bit(tmp_path, seed):
    draw = np.random.default_rng(seed)
    shape = draw.integers(2, 60), draw.integers(2, 30)
    values = draw.lognormal(0, 6, shape) * (draw.random(shape) < 0.7)
    frame = pd.DataFrame(values, columns=[f"bin {at}" for at in range(shape[1])] if seed % 2 else None)
    for separator, decimal in (",.", ";,", "\t.", "\t,", "|."):
        frame.to_csv(tmp_path / "t.csv", sep=separator, decimal=decimal)
        expected = [*map(str, frame.index)], [*map(str, frame.columns)], values.tolist()
        assert contents(dsink.read(tmp_path / "t.csv")) == expected
    names = [f"bin{at}" for at in range(shape[1])]
    for separator in " ,":
        np.savetxt(tmp_path / "t.txt", values, delimiter=separator, header=separator.join(names) * (seed % 2))
        assert contents(dsink.read(tmp_path / "t.txt")) == (None, names if seed % 2 else None, values.tolist())


@pytest.mark.parametrize(
    "text, flag, answers",
    [
        (
            "id;a;b\np;1.234;5\nq;7;2.500\n",
            "--decimal",
            [({"decimal": "."}, [[1.234, 5], [7, 2.5]]), ({"decimal": ","}, [[1234, 5], [7, 2500]])],
        ),
        ('id,a,b\np,"1,200",5\nq,7,2\n', "--decimal", [({"decimal": "."}, [[1200, 5], [7, 2]])]),
        (
            "0,1,2\n5,0,1\n2,2,9\n",
            "--header 1 or --header none",
            [({"header": 1}, [[5, 0, 1], [2, 2, 9]]), ({"header": "none"}, [[0, 1, 2], [5, 0, 1], [2, 2, 9]])],
        ),
        ("sieve,400,410,425\ns1,1,0,2\ns2,3,1,1\n", "--header 1", [({"header": "1"}, [[1, 0, 2], [3, 1, 1]])]),
        ("sample,5,1,7\ncontrol,0,3,1\n", "--header none", [({"header": "none"}, [[5, 1, 7], [0, 3, 1]])]),
        ("63,125,250,500\n4,1,3,2\n1,5,0,2\n", "--header 1", [({"header": 1}, [[4, 1, 3, 2], [1, 5, 0, 2]])]),
        ("s1,,,\ns2,8,1,4\ns3,1,7,3\n", "line 1", [({"header": "none"}, [[8, 1, 4], [1, 7, 3]])]),
        ("s1,1,2,,,,\ns2,8,1,4,1,7,9\ns3,1,7,3,9,5,5\n", "line 1", []),
        ("s1,low,low,low,4\ns2,8,1,4,2\ns3,1,7,3,0\n", "line 1", []),
        (
            "mouse,liver\n101,0.5\n102,3\n103,2\n",
            "--id-column mouse",
            [({"id_column": "mouse"}, [[0.5], [3], [2]]), ({"id_column": "none"}, [[101, 0.5], [102, 3], [103, 2]])],
        ),
        ("1,5,0\n2,1,4\n3,2,2\n", "--id-column", [({"id_column": 1}, [[5, 0], [1, 4], [2, 2]])]),
        ("id,a,b\n,-,-\np,1,2\nq,4,3\n", "--header LINE", [({"header": 1}, [[1, 2], [4, 3]])]),
        ("id,a,b\nid,1,2\nq,4,3\n", "--header 1 or --header 2", [({"header": 1}, [[1, 2], [4, 3]])]),
        ("id,a,b\n,mg,mg\np,1,2\nq,4,3\n", "--header 1 or --header 2", [({"header": 1}, [[1, 2], [4, 3]])]),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(saved, text, flag, answers):
    with pytest.raises(dsink.InputError, match=flag):
        dsink.read(saved(text))
    for options, expected in answers:
        assert dsink.read(saved(text), **options).data.tolist() == expected


def test_a_separator_can_be_given(saved):
    path = saved(CLEAN.replace(",", ":"))
    assert contents(dsink.read(path, separator=":")) == (IDS, BINS, VALUES)
    with pytest.raises(dsink.InputError, match="must be one character, tab or space"):
        dsink.read(path, separator="colon")


def test_a_number_far_down_settles_the_decimal_mark(saved):
    text = "id;a;b\n" + "".join(f"r{row};1.000;2\n" for row in range(600)) + "last;0,5;1\n"
    assert dsink.read(saved(text)).data[[0, -1]].tolist() == [[1000, 2], [0.5, 1]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for(saved, encoding):
    path = saved(CLEAN.replace("first", "Zoë"), encoding=encoding)
    with pytest.raises(dsink.InputError, match="--encoding"):
        dsink.read(path)
    assert contents(dsink.read(path, encoding=encoding)) == (["Zoë", *IDS[1:]], BINS, VALUES)


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace(",3,", ",,"), r'line 3, column 3 \("pear"\) .* is empty'),
        (CLEAN.replace(",3,", ",n/a,"), 'holds "n/a"'),
        (CLEAN.replace(",3,", ",1_0,"), 'holds "1_0"'),
        (CLEAN.replace("1.5,0,1234.25", "NA,NA,NA"), "line 2"),
        (CLEAN.replace("1.5,0,1234.25", "1.5"), "line 2"),
        (CLEAN.replace(",12,", ",1,200,"), "line 4 .* has 5 cells"),
        (GERMAN.replace("0,5", "0.5"), "one notation"),
        ("a,b\n10%,1\n20%,2\n", 'holds "10%"'),
        ("1,2,0\nabout 4,1,1\n7,0,3\n", 'holds "about 4"'),
        ("id,40,41,42\np,1,2,0\nq,4,1,3\nid,40,41,42\nr,0,3,1\n", "line 4 .* repeats the header"),
        ("x\n1,5\n2,25\n", "1 headings"),
        ("sample,apple\n", "no row of numbers"),
        ("", "no row of numbers"),
    ],
)
def test_damage_is_named(saved, text, message):
    with pytest.raises(dsink.InputError, match=message):
        dsink.read(saved(text))


def test_a_cut_gzip_file_is_refused(saved):
    path = saved(CLEAN * 50, "t.csv.gz")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dsink.InputError, match="cannot read"):
        dsink.read(path)


@pytest.mark.parametrize("header", ["nm,400,410,425", "group,0,1,2", "sample_id,7,3,12", ",7,3,12"])
def test_a_header_of_numbers_that_is_plainly_one(saved, header):
    for margin in "", ",,":
        table = dsink.read(saved(f"{margin}{header}\n{margin}wood,1,0,2\n{margin}field,3,1,2\n"))
        assert contents(table) == (["wood", "field"], header.split(",")[1:], [[1, 0, 2], [3, 1, 2]])


@pytest.mark.parametrize("text", ["from,10,20,30\n10,0,1,9\n20,1,0,4\n30,9,4,0\n", "7,3,12\n0,1,9\n1,0,4\n9,4,0\n"])
def test_a_cost_whose_bins_are_named_by_numbers(saved, text):
    assert dsink.read(saved(text), role="cost").data.tolist() == [[0, 1, 9], [1, 0, 4], [9, 4, 0]]


@pytest.mark.parametrize("head, first", [("", ""), ("0,1,2\n", ""), ("", "{},"), (",0,1,2\n", "{},")])
def test_a_cost_is_square(saved, head, first):
    cost = [[0, 1, 2], [1, 0, 1], [2, 1, 0]]
    text = head + "".join(first.format(at) + ",".join(map(str, row)) + "\n" for at, row in enumerate(cost))
    assert read(saved(text), Hints(role="cost")).data.tolist() == cost


def test_points_have_a_row_for_each_bin(saved):
    points = [[0, 1], [2, 5], [3, 3]]
    for head in ("", "0,1\n", "x,y\n"):
        assert read(saved(head + "0,1\n2,5\n3,3\n"), Hints(role="points", bins=3)).data.tolist() == points


def test_a_first_word_unlike_the_next_is_no_heading(saved):
    assert dsink.read(saved("the -0.41 0.9 0.25\n, 0.1 1 0\n. 2 0 1\n", "glove.txt")).row_names == ["the", ",", "."]


def test_word_vectors(saved):
    text = '3 5\nthe 0.1 -2 3 1 1\n" 1 \N{MINUS SIGN}1.5 0 1 1\n, 2 2 2 1 1\n'
    table = read(saved(text, "words.vec"), Hints(role="points"))
    assert table.row_names == ["the", '"', ","]
    assert table.data[:, 1].tolist() == [-2, -1.5, 2]
