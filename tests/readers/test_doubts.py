"""A table gives what its user meant, or is refused with flags that settle it. Ordinary data is read in silence."""

import ast
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats

import dsink
from dsink import Clouds
from dsink.cli import main
from tests.readers.advice import advised, read_and_listen

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

WORDS = ["apple", "river", "stone", "cloud", "horse", "tiger"]
RNG = np.random.default_rng(0)
COUNTS = pd.DataFrame(RNG.poisson(8, (20, 6)), [f"site {row}" for row in range(20)], WORDS)
PIXELS = COUNTS.set_axis([f"px{at}" for at in range(6)], axis=1)
NOISE = RNG.poisson(8, 20)


@pytest.fixture(params=["csv", "parquet", "xlsx", "frame"])
def save(request, tmp_path):
    """Give a frame in each form that a user may have it in."""

    def saved(frame, name="table", **options):
        if request.param == "frame":
            return frame.reset_index(drop=options.get("index") is False) if "index" in options else frame
        path = tmp_path / f"{name}.{request.param}"
        path.parent.mkdir(exist_ok=True)
        getattr(frame, "to_excel" if request.param == "xlsx" else f"to_{request.param}")(path, **options)
        return path

    return saved


def assert_refused_and_settled(source, name, noun, clean, whole, **options):
    table, said = read_and_listen(source, **options)
    assert table is None and f'("{name}")' in said
    for flag, expected in (f"drop-{noun}", clean), (noun, whole):
        table = dsink.read(source, **options, **advised(said, flag))
        np.testing.assert_allclose(table, expected.T if options.get("transpose") else expected, rtol=1e-12)


EXTRAS = {
    **dict.fromkeys(["age", "Depth (m)", "sampleYear", "total_reads", "leiden_0.5", "Class", "Total"], NOISE),
    "Altogether": COUNTS.sum(axis=1),
    "Mittel": COUNTS.mean(axis=1).round(2),
}


@pytest.mark.parametrize("name", EXTRAS)
@pytest.mark.parametrize("position", [0, 6])
def test_a_bin_that_may_not_be_data_is_refused_whichever_way_the_table_lies(save, name, position):
    frame = COUNTS.copy()
    frame.insert(position, name, EXTRAS[name])
    assert_refused_and_settled(save(frame), name, "columns", COUNTS, frame)
    assert_refused_and_settled(save(frame.T), name, "rows", COUNTS.T, frame.T, transpose=True)


@pytest.mark.parametrize("clean", [PIXELS, COUNTS.add_suffix(".bam")])
def test_a_column_outside_a_series_is_refused(save, clean):
    frame = clean.assign(digit=NOISE)
    assert_refused_and_settled(save(frame), "digit", "columns", clean, frame)
    assert dsink.read(save(clean.assign(Other=NOISE))).shape == (20, 7)


@pytest.mark.parametrize("name", ["Mean", "All", "Std. dev.", "__no_feature", "#site 7", "# site 7"])
def test_a_row_that_may_not_be_data_is_refused(save, name):
    frame = pd.concat([COUNTS, COUNTS[:1].set_axis([name])])
    assert_refused_and_settled(save(frame), name, "rows", COUNTS, frame)


def test_an_even_first_column_is_refused_only_where_there_are_no_ids(save):
    frame = COUNTS.assign(apple=400 + 2.5 * np.arange(20))
    np.testing.assert_array_equal(dsink.read(save(frame)), frame)
    assert_refused_and_settled(save(frame, index=False), "apple", "columns", COUNTS.iloc[:, 1:], frame)


@pytest.mark.parametrize("summary, name", [("sum", "Total"), ("sum", "All"), ("mean", "Average")])
def test_margins_are_left_out_where_name_and_arithmetic_agree(save, summary, name):
    frame = COUNTS.assign(**{name: COUNTS.agg(summary, axis=1)})
    frame.loc[name] = frame.agg(summary)
    with pytest.warns(dsink.DsinkWarning, match=f'left out .*"{name}"') as caught:
        np.testing.assert_array_equal(dsink.read(save(frame.round(2))), COUNTS)
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("heading, ids", [("plot_id", RNG.permutation(20)), ("sample", 101 + np.arange(20))])
def test_ids_that_never_repeat_name_the_rows(save, heading, ids):
    frame = COUNTS.assign(**{heading: ids})[[heading, *WORDS]]
    table = dsink.read(save(frame, index=False))
    assert (table.row_names, table.data.tolist()) == ([*map(str, ids)], COUNTS.to_numpy().tolist())
    assert "--id-column" in read_and_listen(save(frame.assign(**{heading: ids // 2}), index=False))[1]


@pytest.mark.parametrize("word", ["name", "word", "year", "id", "Total"])
def test_a_bin_that_the_cost_names_is_data(save, word, store, active_client):
    frame = COUNTS.assign(apple=np.arange(20)).rename(columns={"apple": word})
    places = pd.DataFrame({"x": range(6)}, frame.columns)
    expected = dsink.pairwise(frame.to_numpy(), cost=dsink.Grid(6), value="emd")
    source = save(frame, index=False)
    np.testing.assert_array_equal(dsink.pairwise(source, cost=dsink.Points(places), value="emd"), expected)
    index = dsink.Index.build(source, cost=dsink.Points(places), value="emd")
    np.testing.assert_allclose(index.distances(source), expected, rtol=1e-6)
    if source is not frame and not hasattr(source, "columns"):
        points = save(places, "points")
        assert main(["run", str(source), "--points", str(points), "--value", "emd", "-o", str(store)]) == 0
        np.testing.assert_array_equal(dsink.open(store), expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["ND"] * 15 + ["4.5"] * 5,
        ["<LOD"] * 20,
        ["3"] * 19 + ["saturated"],
        ["5 mg", "7 mg"] * 10,
        [True, False] * 10,
        ["01234", "56789"] * 10,
    ],
    ids=lambda cells: str(cells[0]),
)
def test_a_column_that_is_partly_numbers_is_refused(save, cells):
    source = save(COUNTS.assign(lead=cells))
    table, said = read_and_listen(source)
    assert table is None and '("lead")' in said
    np.testing.assert_array_equal(dsink.read(source, **advised(said, "drop-columns")), COUNTS)


@pytest.mark.parametrize("top", ["", "low"])
def test_numbers_far_down_a_column_are_found(saved, top):
    text = "id,a,b,lead\n" + "".join(f"r{row},{row % 7},{row % 5},{top}\n" for row in range(600)) + "last,1,2,3\n"
    assert '("lead")' in read_and_listen(saved(text))[1]


@pytest.mark.parametrize("header", [[["soil", "sand", "silt", "clay"]], []])
def test_a_formula_with_no_saved_value_is_refused(tmp_path, header):
    book = openpyxl.Workbook()
    for row in [*header, ["loam", 50, 10, "=100-B2-C2"], ["peat", 20, 70, "=100-B3-C3"]]:
        book.active.append(row)
    book.save(tmp_path / "soil.xlsx")
    assert "a formula with no saved value" in read_and_listen(tmp_path / "soil.xlsx")[1]


def ordinary_tables(digits):
    draw = np.random.default_rng(0)
    axis = np.linspace(0, 1, 40)
    return {
        "digits": digits[:40].reshape(40, -1),
        "moving peaks": stats.norm.pdf(axis, np.linspace(0.2, 0.8, 15)[:, None], 0.1),
        "decays": np.exp(-axis * draw.uniform(3, 9, (10, 1))),
        "a dominant bin": draw.multinomial(20_000, draw.dirichlet([90] + [0.5] * 11), 24),
        "sorted rows": draw.poisson(draw.gamma(2, 8, (20, 8)))[np.argsort(draw.random(20))],
        "replicates": np.tile(draw.random(9), (5, 1)),
        "proportions": draw.dirichlet(np.full(7, 0.3), 30),
        "toy": np.array([[1, 0, 0], [0, 0, 1], [1, 0, 1]]),
    }


@pytest.mark.parametrize("transpose", [False, True])
def test_ordinary_data_is_read_in_silence(save, transpose, digits):
    for values in ordinary_tables(digits).values():
        frame = pd.DataFrame(values).add_prefix("bin").add_prefix("s", axis=0)
        np.testing.assert_allclose(dsink.read(save(frame.T if transpose else frame), transpose=transpose), values)


@pytest.mark.parametrize(
    "names",
    [
        ["T cell", "B cell", "NK", "stem cell", "Mono", "DC"],
        ["CD4", "CD8", "CD19", "NK", "Mono", "DC"],
        ["baseline", "day 1", "day 2", "day 3", "day 4", "day 5"],
        ["under 5", "5-14 years", "15-29 years", "30-49 years", "50-69 years", "70+"],
        [*(f"ENSG{at:011}" for at in range(5)), "ENSGR0000169093"],
        [f"cluster {at}" for at in range(6)],
        [f"{word} total" for word in WORDS],
    ],
    ids=lambda names: names[0],
)
def test_ordinary_headings_are_bins(names):
    assert dsink.read(COUNTS.set_axis(names, axis=1)).column_names == names


def test_a_plain_array_is_never_judged():
    values = np.c_[np.arange(20), COUNTS, np.arange(20) + COUNTS.sum(axis=1)]
    for source in values, pd.DataFrame(values):
        np.testing.assert_array_equal(dsink.read(source), values)
        np.testing.assert_array_equal(Clouds([source]).points[0], values)
        np.testing.assert_array_equal(dsink.Points(source).coordinates, values)


MARKERS = ["CD3", "CD4", "CD8", "HLA-DR"]
CELLS = pd.DataFrame(RNG.normal(5, 1, (24, 4)).round(3), columns=MARKERS).assign(patient=np.repeat([*"ABC"], 8))
NO_FEATURES = {
    "Time": np.sort(RNG.random(24)),
    "seurat_clusters": RNG.integers(0, 3, 24),
    "UMAP_1": RNG.normal(size=24),
    "Event #": RNG.integers(0, 9, 24),
    "cell_id": np.arange(24) // 2,
    "order": np.tile(np.arange(1, 9), 3),
    "tag": RNG.integers(1000, 90_000, 24),
    "lead": ["<LOD"] * 20 + ["1.5"] * 4,
    "gated": RNG.random(24) < 0.5,
}


@pytest.fixture(params=["table", "samples"])
def clouds(request, save):
    """Read a long table by each route: whole, or with one frame or file for each sample."""

    def read(frame, **options):
        if request.param == "table":
            return Clouds.from_table(save(frame, index=False), by="patient", **options)
        parts = {
            name: save(rows.drop(columns="patient"), f"each/{name}", index=False)
            for name, rows in frame.groupby("patient")
        }
        return (
            Clouds(parts, **options) if hasattr(parts["A"], "columns") else Clouds.from_files(parts.values(), **options)
        )

    return read


def assert_cells(found, features=MARKERS):
    assert (found.ids, found.features) == ([*"ABC"], features)
    np.testing.assert_array_equal(np.vstack(found.points)[:, :4], CELLS[MARKERS])


@pytest.mark.parametrize("name", NO_FEATURES)
def test_a_column_that_may_be_no_feature_is_refused_with_columns_to_paste(clouds, name):
    frame = CELLS.assign(**{name: NO_FEATURES[name]})
    with pytest.raises(dsink.InputError, match=re.escape(f'("{name}")')) as caught:
        clouds(frame)
    assert_cells(clouds(frame, columns=ast.literal_eval(re.search(r"columns=(\[.*?\])", str(caught.value))[1])))
    assert_cells(clouds(frame, drop_columns=name))


def test_ids_labels_and_what_describes_a_sample_are_no_features(clouds):
    facts = {"age": np.repeat([30, 70, 31], 8), "stage": np.repeat(["1", "2b", "3"], 8), "kind": [*"BT"] * 12}
    assert_cells(clouds(CELLS.assign(cell_id=RNG.permutation(24), **facts)))
    others = {"length": RNG.normal(size=24), "depth": RNG.normal(size=24), "z": np.repeat([1, 2, 3], 8)}
    assert_cells(clouds(CELLS.assign(**others)), [*MARKERS, *others])


def test_a_summary_among_the_points_is_left_out_or_refused(save):
    points = CELLS[MARKERS].add_prefix("cell ", axis=0)
    with pytest.warns(dsink.DsinkWarning, match="Total"):
        found = Clouds.from_table(
            save(pd.concat([CELLS, points.sum().to_frame().T.assign(patient="Total")]), index=False), by="patient"
        )
    assert_cells(found)
    points.loc["Median"] = points.median()
    source = save(points)
    read = Clouds if source is points else Clouds.from_files
    with pytest.raises(dsink.InputError, match="--drop-rows Median"):
        read([source])
    np.testing.assert_array_equal(read([source], drop_rows="Median").points[0], CELLS[MARKERS])


@pytest.mark.parametrize("slip", ["patient A", "Patient\u00a0A", "Patient  A", "Patient_A", "Patient A\u200b"])
def test_a_name_in_two_spellings_is_refused(save, slip):
    frame = CELLS.assign(patient="Patient " + CELLS.patient)
    frame.loc[3, "patient"] = slip
    with pytest.raises(dsink.InputError, match="one sample or two"):
        Clouds.from_table(save(frame), by="patient")


def test_numbers_that_differ_are_two_samples_and_single_points_are_refused():
    assert len(Clouds.from_table(CELLS.assign(patient=np.repeat(["1_11", "11_1", "111"], 8)), by="patient")) == 3
    with pytest.raises(dsink.InputError, match='its own "barcode"'):
        Clouds.from_table(CELLS.assign(barcode=[f"c{at}" for at in range(24)]), by="barcode")


def test_a_name_to_drop_must_be_in_some_sample():
    samples = [CELLS[MARKERS], CELLS[MARKERS].assign(Time=1.5 * np.arange(24))]
    assert Clouds(samples, drop_columns="Time").features == MARKERS
    with pytest.raises(dsink.InputError, match='no column "time"'):
        Clouds(samples, drop_columns="time")


def test_features_without_names_do_not_meet_named_ones():
    with pytest.raises(dsink.InputError, match="their order is unknown"):
        Clouds([CELLS[MARKERS], CELLS[MARKERS].to_numpy()])
    with pytest.raises(dsink.InputError, match="their order is unknown"):
        dsink.distance(Clouds([CELLS[MARKERS]]), Clouds([CELLS[MARKERS].to_numpy()]))


PLACES = pd.DataFrame([[0.1, 0.1], [0.9, 0.2], [0.2, 0.8], [0.4, 0.5]], [*"pqrs"], ["east", "north"])


@pytest.mark.parametrize(
    "name, cells", [("station", [7, 3, 12, 5]), ("nb", [1, 2, 3, 4]), ("tag", [104, 221, 187, 300])]
)
def test_ids_are_not_taken_for_coordinates(save, name, cells):
    frame = PLACES.assign(**{name: cells})
    assert_refused_and_settled(save(frame), name, "columns", PLACES, frame, role="points")
    with pytest.raises(dsink.InputError, match=name):
        dsink.Points(frame)


@pytest.mark.parametrize(
    "text", ["0,0\n1,0\n2,0\n3,0\n", "x,y\n0,0.5\n1,0.1\n2,0.7\n", "length,depth\n120,3\n97,8\n60,2\n"]
)
def test_ordinary_points_are_read_in_silence(saved, text):
    assert dsink.read(saved(text), role="points").shape[1] == 2


def read_text(tmp_path, text, **options):
    (tmp_path / "typed.csv").write_text(text.replace(" / ", "\n") + "\n")
    return dsink.read(tmp_path / "typed.csv", **options)


def test_row_numbers_that_a_sort_left_give_way_to_the_ids_beside_them(save):
    named = COUNTS.rename_axis("station").reset_index()
    shuffled = named.sample(frac=1, random_state=0).reset_index(drop=True).sort_values("station")
    table = dsink.read(save(shuffled))
    assert table.row_names == shuffled["station"].tolist() and table.column_names == WORDS
    values = dsink.paired(save(named, "x"), save(shuffled, "y"), cost=dsink.Grid(6), value="emd").values
    np.testing.assert_allclose(values, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "options", "flag"),
    [
        ("Country,2019,2020,2021 / France,1,7,3 / Spain,4,4,1 / Italy,3,9,1", {}, "--header"),
        ("city,1,2,3 / Rome,1,4,9 / Oslo,5,2,1", {}, "--header"),
        ("10,20,30 / 1,2,9 / 4,5,6 / 0,9,8", {}, "--header"),
        ("63,125,250 / 1,7,3 / 4,4,1", {}, "--header"),
        ("s,Pb,Zn,NO / a,1,5,<LOD / b,4,2,6 / c,2,2,3", {}, "partly numbers"),
        ("s,Pb,Zn,Total N / a,1,5,trace / b,4,2,6 / c,2,2,3", {}, "partly numbers"),
        ("s,pear,plum,gene / a,1,5,ND / b,4,2,6 / c,2,2,3", {}, "partly numbers"),
        ("s,Pb,Zn,Cu / a,1,5,5 ± 1 / b,4,2,6 ± 2 / c,2,2,12*", {}, "partly numbers"),
        ("vole,a,b,c / 101,4,2,7 / 102,3,1,1 / 105,1,5,2", {}, "--id-column"),
        ("word,a,b,c / 3,4,2,7 / 8,3,1,1 / 20,1,5,2", {}, "--id-column"),
        ("d,a,b / 1,4,2 / 2,3,1 / 4,1,5 / 8,2,2 / 16,7,1 / 32,1,1", {"transpose": True}, "--id-column"),
        ("x,a,b,c / y,trace,trace,trace / z,3,1,1 / w,1,5,2", {"header": 1}, "trace"),
        ("s,a,b,Elapsed time / p,1,5,9 / q,4,2,7 / r,2,2,1", {}, "--drop-columns"),
        ("s,a,b,c / p,1,5,9 / q,4,2,7 / Total reads,90,80,70", {}, "--drop-rows"),
    ],
)
def test_a_typed_table_with_two_readings_is_refused(tmp_path, text, options, flag):
    with pytest.raises(dsink.InputError, match=flag):
        read_text(tmp_path, text, **options)


@pytest.mark.parametrize(
    "names",
    [
        ["No", "Yes", "Maybe"],
        ["NO", "CO", "NO2", "O3"],
        ["ID", "CA", "NY", "SD"],
        ["CD3", "CD4", "CD8", "CD19", "HLA-DR"],
    ],
)
def test_a_listed_word_is_a_bin_in_the_right_company(save, names):
    frame = pd.DataFrame(
        np.array([[3, 9, 2, 5, 1], [8, 4, 1, 1, 7], [20, 11, 7, 3, 3]])[:, : len(names)], columns=names
    )
    np.testing.assert_array_equal(dsink.read(save(frame, index=False)), frame)


def test_a_crosstab_with_its_margins_is_read(tmp_path):
    groups, clusters = RNG.choice(["oak", "ash", "elm"], 90), RNG.integers(0, 3, 90)
    pd.crosstab(groups, clusters, margins=True).to_csv(tmp_path / "x.csv")
    with pytest.warns(dsink.DsinkWarning, match="left out"):
        np.testing.assert_array_equal(dsink.read(tmp_path / "x.csv"), pd.crosstab(groups, clusters))


def test_a_column_that_is_left_out_does_not_return_as_the_ids(tmp_path):
    people = "patient,name,born,a,b / 17,Ada,1961-04-02,1,5 / 12,Bo,1974-11-30,4,2"
    assert read_text(tmp_path, people, columns="a,b").row_names == ["17", "12"]
    assert read_text(tmp_path, people, drop_columns="patient,name").row_names is None


@pytest.mark.parametrize("column", [[["a"]] * 20, [[1.0, 2.0]] * 20, pd.Categorical(NOISE)])
def test_a_column_of_lists_or_of_numbers_as_categories_is_refused_by_name(column):
    with pytest.raises(dsink.InputError, match="lion"):
        dsink.read(COUNTS.assign(lion=column))


def test_only_a_plain_axis_is_a_feature_though_constant_and_a_shape_may_begin_with_its_centre():
    square = pd.DataFrame({"x": [1, 0, 2, 0, 2], "y": [1, 0, 0, 2, 2]})
    assert len(Clouds({"a": square, "b": square + 1}).points[0]) == 5
    samples = {name: square.assign(centroid_z=at, age_y=30 + at, z_score=at / 2) for at, name in enumerate("ab")}
    assert Clouds(samples).features == ["x", "y", "centroid_z"]
    counted = pd.DataFrame(RNG.normal(size=(30, 3)), columns=["X1", "X2", "X3"]).assign(X=range(1, 31))
    with pytest.raises(dsink.InputError, match="counts the rows"):
        Clouds([counted])


def test_points_in_a_frame_have_no_row_of_means():
    with pytest.raises(dsink.InputError, match='row "Mean"'):
        dsink.Points(pd.DataFrame({"x": [1, 2, 6, 3.0], "y": [0, 7, 2, 3.0]}, ["a", "b", "c", "Mean"]))


@pytest.mark.parametrize(
    "names", [["1", "10", "2", "other"], ["1 mm", "10 mm", "2 mm", "Pan"], ["<5", "10-15", "5-10"], ["b2", "b10", "b1"]]
)
def test_bins_out_of_order_do_not_lie_on_a_grid(names):
    frame = COUNTS.iloc[:, : len(names)].set_axis(names, axis=1)
    for table in frame, dsink.read(frame, columns="*"):
        with pytest.raises(dsink.InputError, match="in the order"):
            dsink.pairwise(table, cost=dsink.Grid(len(names)))


def test_accessions_lie_on_a_grid_as_they_come():
    genes = COUNTS.iloc[:, :3].set_axis(["ENSG00000279493", "ENSG00000277117", "ENSG00000279687"], axis=1)
    found, by_position = (dsink.pairwise(rows, cost=dsink.Grid(3)) for rows in (genes, genes.to_numpy()))
    np.testing.assert_array_equal(found, by_position)


def test_pairs_and_ids_that_almost_fit_are_refused(tmp_path):
    def listed(ids, text):
        (tmp_path / "pairs.csv").write_text(text)
        return dsink.paired(COUNTS[: len(ids)].set_axis(ids), pairs=tmp_path / "pairs.csv", cost=dsink.Grid(6))

    with pytest.raises(dsink.InputError, match="--pairs-header"):
        listed([f"sample_{at}" for at in range(3, 9)], "sample_1,sample_2\nsample_3,sample_4\n")
    with pytest.raises(dsink.InputError, match="--pairs-are"):
        listed([1, 2, 3, 5, 6, 7, 8, 9], "a,b\n1,2\n3,4\n5,6\n")
    assert len(listed(["p", "q", "r"], "tumor,normal\np,q\n").values) == 1
    with pytest.raises(dsink.InputError, match="how they are written"):
        dsink.paired(
            COUNTS[:3].set_axis(["1", "2", "3"]), COUNTS[:3].set_axis(["003", "2.0", "01"]), cost=dsink.Grid(6)
        )
