"""A column or row that is unlike the others is never kept in silence, and ordinary data gives no warning."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dsink
from tests.readers.advice import advised, read_and_listen

WORDS = ["apple", "river", "stone", "cloud", "horse", "tiger"]
UNEQUAL = [3, 1, 5, 2, 8, 4]  # Factors that give the bins different sizes.
FORMATS = ["csv", "parquet", "xlsx", "frame"]


def counts(rows=20, seed=0):
    values = np.random.default_rng(seed).poisson(8, (rows, len(WORDS)))
    return pd.DataFrame(values, [f"site {row}" for row in range(rows)], WORDS)


def shares(rows):
    return counts(rows).pipe(lambda table: table.div(table.sum(axis=1), axis=0).round(4))


def save(frame, kind, folder, **options):
    if kind == "frame":
        return frame
    path = folder / f"table.{kind}"
    getattr(frame, {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[kind])(path, **options)
    return path


EXTRAS = {
    "row numbers": lambda table, draw: np.arange(len(table)) + 1,
    "shuffled ids": lambda table, draw: draw.permutation(len(table)),
    "serial numbers": lambda table, draw: draw.choice(90_000, len(table), replace=False) + 10_000,
    "ids with gaps": lambda table, draw: np.cumsum(draw.integers(1, 4, len(table))),
    "float ids": lambda table, draw: 1.01 + np.arange(len(table)) / 100,
    "sorted classes": lambda table, draw: np.arange(len(table)) // 7,
    "replicates": lambda table, draw: np.arange(len(table)) % 3 + 1,
    "falling axis": lambda table, draw: (4000 - 1.93 * np.arange(len(table))).round(1),
    "constant": lambda table, draw: np.full(len(table), 7),
    "years": lambda table, draw: draw.integers(2019, 2024, len(table)),
    "lengths": lambda table, draw: draw.integers(300, 5000, len(table)),
    "fractions": lambda table, draw: draw.uniform(3, 9, len(table)),
    "total": lambda table, draw: table.sum(axis=1),
    "rough total": lambda table, draw: table.sum(axis=1) + (np.arange(len(table)) % 2),
    "mean": lambda table, draw: table.mean(axis=1).round(2),
    "share": lambda table, draw: (100 * table.sum(axis=1) / table.sum().sum()).round(3),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("extra", EXTRAS)
def test_an_extra_column_or_row_is_named_and_the_advice_removes_it(extra, kind, tmp_path):
    clean = counts()
    for position, noun, transpose in (0, "columns", False), (6, "columns", True), (0, "rows", True), (6, "rows", False):
        frame = clean.copy()
        frame.insert(position, "Extra", EXTRAS[extra](clean, np.random.default_rng(1)))
        source = save(frame if noun == "columns" else frame.T, kind, tmp_path)
        table, said = read_and_listen(source, transpose=transpose)
        assert '"Extra"' in said
        if "kept as data" in said:
            assert not read_and_listen(source, transpose=transpose, **advised(said, noun))[1]
            table, said = read_and_listen(source, transpose=transpose, **advised(said, f"drop-{noun}"))
            assert not said
        np.testing.assert_array_equal(table, clean.T if transpose == (noun == "columns") else clean)


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("position", [0, 3, 6])
def test_totals_under_any_heading_are_left_out(kind, position, tmp_path):
    clean = counts(5)
    frame = clean.copy()
    frame.insert(position, "合计", clean.sum(axis=1))
    frame.loc["Insgesamt"] = frame.sum()
    table, said = read_and_listen(source := save(frame, kind, tmp_path))
    np.testing.assert_array_equal(table, clean)
    assert "合计" in said and "Insgesamt" in said
    whole, said = read_and_listen(source, **advised(said, "columns"), rows=":")
    assert (whole.shape, said) == (frame.shape, "")


def test_a_histogram_that_pools_the_others_is_kept(tmp_path):
    frame = counts(5)
    frame.loc["pooled"] = frame.sum()
    table, said = read_and_listen(save(frame, "csv", tmp_path))
    assert table.shape == frame.shape and 'row 6 ("pooled") is the sum of the others' in said


def test_a_total_of_rounded_percentages_is_found(tmp_path):
    percentages = (100 * shares(20)).round()
    assert '"All") is the sum' in read_and_listen(save(percentages.assign(All=100), "csv", tmp_path))[1]
    table, _ = read_and_listen(save(percentages.assign(Total=100), "csv", tmp_path))
    np.testing.assert_array_equal(table, percentages)


@pytest.mark.parametrize("depth", [3, 9])
def test_gene_lengths_on_the_scale_of_the_counts_are_named(depth, tmp_path):
    draw = np.random.default_rng(0)
    reads = draw.poisson(draw.lognormal(depth, 2.5, (500, 1)) * draw.lognormal(0, 0.3, (500, 3)))
    frame = pd.DataFrame(reads, columns=["liver", "heart", "brain"]).add_prefix("gene", axis=0)
    assert not read_and_listen(save(frame, "csv", tmp_path), transpose=True)[1]
    frame.insert(0, "Length", draw.lognormal(7.5, 1, 500).astype(int))
    assert '("Length") does not vary' in read_and_listen(save(frame, "csv", tmp_path), transpose=True)[1]


def test_a_warning_points_at_the_line_that_called_dsink():
    with pytest.warns(dsink.DsinkWarning, match="is constant") as caught:
        dsink.read(counts().assign(batch=7))
    assert caught[0].filename == __file__


def test_a_column_of_booleans_among_counts_is_named():
    assert 'True counts as 1 in "ill"' in read_and_listen(counts(4).assign(ill=[True, False, False, True]))[1]


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
@pytest.mark.parametrize("sizes", [[1, 2, 5, 10, 15, 20], [4, 2, 1, 0.5, 0.25, 0.125]])
def test_a_short_header_of_numbers_in_order_is_named(kind, sizes, tmp_path):
    source = save(counts(5).set_axis(sizes, axis=1), kind, tmp_path, index=False)
    table, said = read_and_listen(source, **advised(read_and_listen(source)[1], "header"))
    assert (table.data.tolist(), said) == (counts(5).to_numpy().tolist(), "")


def test_large_ids_are_named_even_under_a_heading_like_the_others(tmp_path):
    frame = counts().set_axis([f"V{at}" for at in range(2, 8)], axis=1)
    frame.insert(0, "V1", np.random.default_rng(0).choice(90_000, 20, replace=False) + 10_000)
    assert '("V1") is on another scale' in read_and_listen(save(frame, "csv", tmp_path, index=False))[1]


def test_one_annotation_does_not_hide_another(tmp_path):
    clean = counts()
    frame = clean.assign(N=clean.sum(axis=1))
    frame.insert(0, "age", np.random.default_rng(2).integers(3, 15, len(frame)))
    frame.insert(0, "no", np.arange(len(frame)))
    _, said = read_and_listen(save(frame, "csv", tmp_path))
    assert '"no"' in said and '("N") is the sum' in said


@pytest.mark.parametrize(
    "frame, names",
    [
        (counts(4).assign(batch=2), ["batch"]),
        (counts(3).assign(no=[1, 2, 3]), ["no"]),
        (counts(3).assign(N=lambda table: table.sum(axis=1), reads=lambda table: table.N), ["N", "reads"]),
        (counts(6).assign(plot=[512, 130, 877, 301, 264, 745], N=counts(6).sum(axis=1)), ["plot", "N"]),
        (pd.concat([shares(40), shares(40).agg(["mean", "std"]).round(4)]), ["mean"]),
        (shares(3).assign(lat=[51.2, 50.4, 51.9], lon=[3.3, 4.8, 4.1]), ["lat", "lon"]),
        (100 * shares(3).assign(age=[0.31, 0.25, 0.42]), ["age"]),
        (counts(6).assign(depth=[12, 31, 40, 77, 90, 131])[["depth", *WORDS]], ["depth"]),
        (counts(8).assign(rate=[0.02, 0.05, 0.01, 0.04, 0.03, 0.06, 0.02, 0.05]).mul([1.01] * 6 + [1]), ["rate"]),
        ((30 * counts(4)).assign(year=[2021, 2019, 2022, 2019]), ["year"]),
        (counts(6).assign(age=[34, 71, 52, 45, 66, 34]), ["age"]),
        (counts(6).assign(treated=[1, 0, 0, 1, 1, 0]), ["treated"]),
        (counts(4).assign(pH=[6.5, 7.1, 5.9, 6.8]), ["pH"]),
        ((counts(4) * UNEQUAL * 8).assign(year=[2021, 2019, 2022, 2019]), ["year"]),
        ((counts(8) * UNEQUAL / 7.3).assign(rate=[0.02, 0.05, 0.01, 0.04, 0.03, 0.06, 0.02, 0.05]), ["rate"]),
        ((counts(6) * UNEQUAL / 7.3).assign(grade=[3, 1, 2, 2, 3, 1]), ["grade"]),
    ],
)
def test_annotations_are_named_in_a_small_table_and_beside_each_other(frame, names):
    _, said = read_and_listen(frame)
    assert all(f'("{name}")' in said for name in names)
    assert not any(f'("{word}")' in said for word in WORDS)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("values, is_named", [([3, 0, 2], True), ([0.1, 0.2, 0.4], True), ([4, 7, 19], False)])
def test_a_first_column_headed_index_is_named_unless_it_is_plainly_ids(kind, values, is_named, tmp_path):
    frame = counts(3).assign(index=values)[["index", *WORDS]]
    table, said = read_and_listen(save(frame, kind, tmp_path, index=False))
    assert table.column_names == WORDS
    assert ("--id-column none" in said) == is_named


def test_a_table_may_begin_anywhere_on_a_sheet(tmp_path):
    frame = counts(4).reset_index(drop=True)
    table, said = read_and_listen(save(frame, "xlsx", tmp_path, startrow=3, startcol=2))
    assert not said
    np.testing.assert_array_equal(table, frame)


def test_a_row_that_may_be_commented_out_is_named(saved):
    path = saved("site,a,b\nwood,8,1\n#field,4,4\nmoor,1,7\n")
    table, said = read_and_listen(path)
    assert table.row_names == ["wood", "#field", "moor"]
    table, said = read_and_listen(path, **advised(said, "drop-rows"))
    assert (table.row_names, said) == (["wood", "moor"], "")


@pytest.mark.parametrize(
    "text",
    [
        "from,10,20,30\n10,0,1,9\n20,1,0,4\n30,9,4,0\n",
        "#10,20,30\n0,1,9\n1,0,4\n9,4,0\n",
        "7,3,12\n0,1,9\n1,0,4\n9,4,0\n",
    ],
)
def test_a_cost_whose_bins_are_named_by_numbers(saved, text):
    assert dsink.read(saved(text), role="cost").data.tolist() == [[0, 1, 9], [1, 0, 4], [9, 4, 0]]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_class_beside_numbered_bins_is_named(kind, digits, tmp_path):
    frame = pd.DataFrame(digits[:30].reshape(30, -1)).add_prefix("px")
    frame.insert(0, "digit", np.random.default_rng(0).integers(0, 10, 30))
    assert '("digit") is not named like the others' in read_and_listen(save(frame, kind, tmp_path))[1]


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx"])
@pytest.mark.parametrize("heading", ["name", "word", "class", "patient", "id", "index"])
def test_counts_under_a_label_heading_do_not_vanish_in_silence(kind, heading, tmp_path):
    for column in WORDS[0], WORDS[-1]:
        frame = counts().rename(columns={column: heading})
        source = save(frame, kind, tmp_path, index=False)
        table, said = read_and_listen(source)
        assert f'("{heading}") holds numbers' in said and table.shape == (20, 5)
        table, said = read_and_listen(source, **advised(said, "id-column"))
        assert not said
        np.testing.assert_array_equal(table, frame)


def test_a_total_is_found_in_a_table_that_is_judged_from_a_sample(tmp_path):
    clean = counts(5000)
    frame = clean.copy()
    frame.loc["Everything"] = clean.sum()
    frame["Altogether"] = frame.sum(axis=1)
    np.testing.assert_array_equal(read_and_listen(save(frame, "csv", tmp_path))[0], clean)
    table, _ = read_and_listen(save(clean.reset_index(drop=True).reset_index(names="n"), "parquet", tmp_path))
    assert table.row_names[-1] == "4999" and table.column_names == WORDS


def ordinary_tables(digits):
    draw = np.random.default_rng(0)
    axis = np.linspace(0, 1, 40)
    pixels = digits[:40].reshape(40, -1)
    framed = np.pad(draw.integers(0, 255, (12, 4, 4)), ((0, 0), (1, 1), (1, 1)), constant_values=200)
    return {
        "digits": pixels,
        "inverted digits": 16 - pixels,
        "scaled digits": pixels / 16,
        "framed images": framed.reshape(12, -1),
        "moving peaks": stats.norm.pdf(axis, np.linspace(0.2, 0.8, 15)[:, None], 0.1),
        "peaks on a baseline": (stats.norm.pdf(axis, np.linspace(0.3, 0.7, 9)[:, None], 0.05) + 0.1).round(4),
        "decays": np.exp(-axis * draw.uniform(3, 9, (10, 1))),
        "large counts": draw.poisson(draw.uniform(1e4, 1e5, (30, 8))),
        "gene counts": draw.poisson(draw.lognormal(3, 2, 50) * draw.lognormal(0, 0.4, (12, 50))),
        "words by frequency": draw.poisson(300 / np.arange(1, 41), (25, 40)),
        "proportions": draw.dirichlet(np.full(7, 0.3), 30),
        "toy": np.array([[1, 0, 0], [0, 0, 1], [1, 1, 1]]),
        "toy with a flat row": np.array([[0.5, 0, 0.5, 0], [0, 0, 0, 1], [0.25, 0.25, 0.25, 0.25]]),
    }


@pytest.mark.parametrize("transpose", [False, True])
def test_ordinary_data_gives_no_warning(transpose, digits, tmp_path):
    for name, values in ordinary_tables(digits).items():
        frame = pd.DataFrame(values).add_prefix("bin").add_prefix("s", axis=0)
        frame = frame.T if transpose else frame
        forms = [("frame", {}), ("parquet", {}), ("parquet", {"index": False})]
        forms += [("csv", {"header": header, "index": index}) for header in (True, False) for index in (True, False)]
        for kind, options in forms:
            table, said = read_and_listen(save(frame, kind, tmp_path, **options), transpose=transpose)
            assert not said, (name, kind, options)
            np.testing.assert_array_equal(table, values)


@pytest.mark.parametrize(
    "text, notice",
    [
        ("s1,1,2,,,,\ns2,8,1,4,1,7,9\ns3,1,7,3,9,5,5\n", "skipped line 1"),
        ("s1,,,\ns2,8,1,4\ns3,1,7,3\n", "skipped line 1"),
        ("id,a,b\n# of birds,4,1\np,8,1\nq,1,7\n", "skipped line 2"),
        ("# 400,410,420\n8,1,4\n1,7,3\n", "--header 1"),
        ("word,3,1,2\nriver,8,1,4\nstone,1,7,3\n", "line 1 .* is taken for the header"),
        ("s1,ND,ND,ND,4\ns2,8,1,4,2\ns3,1,7,3,0\n", "line 1 .* is taken for the header"),
        ("Site,0.063,0.25,2\nNorth,3,1,2\nDune,5,5,1\nBay,0,9,2\n", "--header 1"),
        (",,a,b\nx,2,8,1\nx,1,1,7\ny,1,0,3\n", "column 2 has no heading"),
    ],
)
def test_a_line_or_column_that_could_be_something_else_is_named(saved, text, notice):
    with pytest.warns(dsink.DsinkWarning, match=notice):
        dsink.read(saved(text))


POINTS = np.array([[0.1, 0.1], [0.9, 0.2], [0.2, 0.7], [0.4, 0.5]])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("ids", [[10, 20, 30, 40], [7, 3, 12, 5], [0, 1, 2, 3]])
@pytest.mark.parametrize("position", [0, 2])
def test_ids_are_not_taken_for_coordinates(kind, ids, position, tmp_path):
    frame = pd.DataFrame(POINTS, columns=["east", "north"])
    frame.insert(position, "station", ids)
    source = save(frame, kind, tmp_path, **({} if kind == "frame" else {"index": False}))
    _, said = read_and_listen(source, role="points")
    table, said = read_and_listen(source, role="points", **advised(said, "id-column"))
    assert (table.row_names, table.data.tolist(), said) == ([*map(str, ids)], POINTS.tolist(), "")


def test_ids_among_coordinates_are_named_under_a_heading_like_the_others(saved):
    text = "V1,V2,V3\n1,0.1,0.1\n2,0.9,0.2\n3,0.2,0.7\n5,0.4,0.5\n"
    assert "--points-id-column V1" in read_and_listen(saved(text), role="points")[1]


@pytest.mark.parametrize(
    "text",
    [
        "0,0\n1,0\n2,0\n3,0\n",
        "0,0\n0,1\n1,0\n1,1\n",
        "x,y\n0,0.5\n1,0.1\n2,0.7\n",
        "lon,lat\n120.5,3.1\n121.5,3.3\n122,2\n",
    ],
)
def test_ordinary_points_give_no_warning(saved, text):
    table, said = read_and_listen(saved(text), role="points")
    assert not said and table.shape[1] == 2
