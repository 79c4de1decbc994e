"""The user can always say which columns and rows hold the values."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dsink
from dsink.cli import main

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

FRAME = pd.DataFrame(
    [[3, 0, 1, 4, 2], [1, 2, 2, 5, 0], [0, 1, 6, 2, 1]], ["p", "q", "r"], ["px1", "px2", "a, b", "7", "t-1"]
)


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "frame"])
@pytest.mark.parametrize(
    "options, names",
    [
        ({"columns": "px2,px1"}, ["px2", "px1"]),
        ({"columns": "a, b"}, ["a, b"]),
        ({"columns": ["t-1", 7]}, ["t-1", "7"]),
        ({"columns": "px*"}, ["px1", "px2"]),
        ({"columns": re.compile(r"\d$")}, ["px1", "px2", "7", "t-1"]),
        ({"columns": "px2:7"}, ["px2", "a, b", "7"]),
        ({"columns": "7:"}, ["7", "t-1"]),
        ({"drop_columns": ["px?", "t-1"]}, ["a, b", "7"]),
        ({"columns": "px1:7", "drop_columns": "px2"}, ["px1", "a, b", "7"]),
    ],
)
def test_columns_by_name_range_and_pattern(kind, options, names, tmp_path):
    source = FRAME if kind == "frame" else tmp_path / f"t.{kind}"
    if kind != "frame":
        getattr(FRAME, "to_excel" if kind == "xlsx" else f"to_{kind}")(source)
    table = dsink.read(source, **options)
    assert (table.row_names, table.column_names) == (["p", "q", "r"], names)
    np.testing.assert_array_equal(table, FRAME[names])


def test_numbers_count_the_columns_of_the_file(saved, tmp_path):
    path = saved("id,3,b,c,note\np,3,0,1,x\nq,1,2,2,5\n")
    for columns in ("2:4", "2-4", range(2, 3), "#2,#3,4"):
        assert dsink.read(path, columns=columns).data[0, 0] == 3
    assert dsink.read(path, columns="3").column_names == ["3"]
    assert dsink.read(path, columns="#3").column_names == ["b"]
    assert dsink.read(path, drop_columns=5, drop_rows="p", transpose=True).data.tolist() == [[1], [2], [2]]
    sparse.save_npz(tmp_path / "x.npz", sparse.coo_array(FRAME.to_numpy()))
    np.testing.assert_array_equal(dsink.read(tmp_path / "x.npz", columns="2:3", rows=[3, 1]), FRAME.iloc[[2, 0], 1:3])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"columns": "px9"}, 'no column "px9"; give a name such as "px1"'),
        ({"drop_columns": 0}, "a number from 1 to 5"),
        ({"columns": "7:px1"}, "no column"),
        ({"drop_columns": "*"}, "no column of the DataFrame is left"),
        ({"rows": "z*"}, "no row"),
    ],
)
def test_a_choice_that_matches_nothing_is_refused(options, message):
    with pytest.raises(dsink.InputError, match=message):
        dsink.read(FRAME, **options)


def test_every_file_of_a_job_has_its_flags(saved, store, active_client, capsys):
    x = saved("id,age,a,b\np,40,1,0\nq,31,0,1\n", "x.csv")
    y = saved("id,a,b\nr,0,1\n", "y.csv")
    points = saved("size,bin,east,north\n9,b,3,4\n2,a,0,0\n", "points.csv")
    cost = saved("from/to\tb\ta\tnote\nb\t0\t7\t1\na\t2\t0\t1\n", "cost.txt")
    job = [
        "run",
        str(x),
        "--against",
        str(y),
        "--drop-columns",
        "age",
        "--value",
        "emd",
        "--overwrite",
        "-o",
        str(store),
    ]
    for flags, distance in [
        (["--points", points, "--points-columns", "east", "--points-columns", "north"], 5),
        (["--cost", cost, "--cost-drop-columns", "note"], 2),
        (["--cost", cost, "--cost-columns", "b,a", "--cost-transpose"], 7),
    ]:
        assert main([*job, *map(str, flags)]) == 0
        assert dsink.open(store)[0, 0] == pytest.approx(distance)
    assert main([*job, "--grid", "2", "--drop-columns", "Age"]) == 2
    assert 'has no column "Age"' in capsys.readouterr().err
    assert main([*job, "--grid", "2", "--points-header", "1"]) == 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("columns, kept", [("2:4", [2.0, 3.5]), ("2", [2.0]), ("4:", [4.5, 6.0]), ("#3:#3", [3.5])])
def test_a_range_of_wavelengths_is_not_taken_for_positions(order, columns, kept):
    frame = FRAME.set_axis([1.5, 2.0, 3.5, 4.5, 6.0], axis=1).iloc[:, ::order]
    np.testing.assert_array_equal(dsink.read(frame, columns=columns), frame[kept[::order]])
