"""FCS files as instruments write them. The files are put together here, keyword by keyword."""

import gzip

import numpy as np
import pytest

import dsink
from dsink import Clouds
from dsink.cli import main

pytestmark = pytest.mark.filterwarnings("error::dsink.DsinkWarning")

EVENTS = np.random.default_rng(0).integers(1, 1024, (40, 3))
NAMES = ["FSC-A", "FITC-A", "PE-A"]
SPILL = np.array([[1, 0.3], [0.05, 1]])


def fcs(events=EVENTS, dtype="<f4", names=NAMES, end_extra=0, **keywords):
    """The bytes of a file. Each of `keywords` replaces a standard one, and comes just before the channels' names."""
    data = events.astype(dtype).tobytes()
    start = 2048
    end = start + len(data) - 1 + end_extra
    text = {"BEGINDATA": start, "ENDDATA": end, "NEXTDATA": 0, "MODE": "L", "TOT": len(events), "PAR": len(names)}
    text |= {"BYTEORD": "1,2,3,4" if dtype[0] == "<" else "4,3,2,1", "DATATYPE": "F" if "f" in dtype else "I"}
    for number in range(1, len(names) + 1):
        text |= {f"P{number}B": 8 * np.dtype(dtype).itemsize, f"P{number}R": 1024, f"P{number}E": "0,0"}
    text |= keywords | {f"P{number}N": name for number, name in enumerate(names, 1)}
    segment = ("/" + "".join(f"${key}/{str(value).replace('/', '//')}/" for key, value in text.items())).encode()
    header = "FCS3.1    " + "".join(f"{offset:>8}" for offset in (64, 63 + len(segment), start, end, 0, 0))
    return (header.encode().ljust(64) + segment).ljust(start) + data + b"00000000"


@pytest.fixture
def read(tmp_path):
    def read(contents, name="a.fcs", **options):
        (tmp_path / name).write_bytes(contents)
        return Clouds.from_files(tmp_path, **options)

    return read


@pytest.mark.parametrize(
    "contents, name",
    [
        (fcs(dtype=">u2"), "a.fcs"),
        (fcs(end_extra=1), "a.fcs"),
        (fcs(P2S=""), "a.fcs"),
        (fcs(P1S="", P2S="", P1F="488/10"), "a.fcs"),
        (fcs(P2E="4,1"), "a.fcs"),
        (fcs(SPILLOVER="2,FITC-A,PE-A,1,0,0,1"), "a.fcs"),
        (fcs(SPILLOVER="2,FITC-A,PE-A"), "a.fcs"),
        (gzip.compress(fcs()), "a.fcs.gz"),
        (fcs(NEXTDATA=9000), "a.LMD"),
        (fcs(), "0877.B08"),
    ],
    ids=range(10),
)
def test_these_give_the_plain_events(read, contents, name):
    clouds = read(contents, name)
    assert clouds.features == NAMES
    np.testing.assert_array_equal(clouds.points[0], EVENTS)


def test_logs_are_undone_and_gains_apply_only_to_linear_channels(read):
    points = read(fcs(dtype="<u2", P1G=2, P2E="4,0", P2G=5)).points[0]
    np.testing.assert_allclose(points, np.c_[EVENTS[:, 0] / 2, 10 ** (EVENTS[:, 1] / 256), EVENTS[:, 2]])


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"dtype": "<u4", "P2B": 24}, "integers of 24 and 32 bits"),
        ({"P2DATATYPE": "I"}, "different data types"),
        ({"NEXTDATA": 9000}, "several data sets"),
        ({"TOT": 50}, "announces 50 events, but holds 40"),
        ({"BYTEORD": "3,4,1,2"}, "byte order"),
        ({"SPILLOVER": "2,FITC-A,APC-A,1,0.3,0,1"}, '"APC-A", which the file lacks.*compensate=False'),
        ({"SPILLOVER": "2,FL1,FL2,1,0.3,0,1"}, "compensate=False"),
        ({"COMP": "2,1,0.3,0,1"}, "compensate=False"),
    ],
)
def test_what_would_be_misread_is_refused(read, keywords, message):
    with pytest.raises(dsink.InputError, match=message):
        read(fcs(**keywords))


def spilled(names="FITC-A,PE-A"):
    return fcs(np.c_[EVENTS[:, 0], EVENTS[:, 1:] @ SPILL], SPILLOVER=f"2,{names},{','.join(map(str, SPILL.flat))}")


@pytest.mark.parametrize("names", ["FITC-A,PE-A", "2,3"])
def test_the_files_own_compensation_is_applied_before_channels_are_chosen(read, names):
    np.testing.assert_allclose(read(spilled(names)).points[0], EVENTS, rtol=1e-4)
    np.testing.assert_allclose(read(spilled(names), columns="PE-A").points[0], EVENTS[:, 2:], rtol=1e-4)
    np.testing.assert_allclose(read(spilled(names), compensate=False).points[0][:, 1:], EVENTS[:, 1:] @ SPILL, 1e-6)


def test_a_file_that_flowjo_has_compensated_is_left_as_it_is(read):
    contents = fcs(names=["FSC-A", "Comp-FITC-A", "Comp-PE-A"], SPILL="2,FITC-A,PE-A,1,0.3,0,1")
    np.testing.assert_array_equal(read(contents).points[0], EVENTS)


def test_a_store_remembers_that_it_was_not_compensated(tmp_path, monkeypatch, active_client):
    monkeypatch.chdir(tmp_path)
    for name in "a.fcs", "b.fcs":
        (tmp_path / name).write_bytes(spilled())
    assert main(["run", "a.fcs", "--clouds", "--no-compensate", "--value", "emd", "-o", "s.zarr"]) == 0
    with pytest.raises(dsink.InputError, match="compensate"):
        dsink.extend("s.zarr", Clouds.from_files("b.fcs"))
    assert main(["extend", "s.zarr", "b.fcs", "--clouds"]) == 0
    assert dsink.open("s.zarr")[0, 1] == 0


@pytest.mark.parametrize("clock", ["Time", "TIME", "HDR-T", "HDR-CE", "Event_length", "TLSW"])
def test_a_clock_is_left_out_unless_it_is_chosen(read, clock):
    contents = fcs(names=[clock, *NAMES[1:]])
    assert (read(contents).features, read(contents, columns=clock).features) == (NAMES[1:], [clock])


def test_a_marker_on_two_channels_is_chosen_on_both(read):
    contents = fcs(P2S="CD4", P3S="CD4")
    for columns in "CD*", "CD4":
        assert read(contents, columns=columns).features == ["CD4 (FITC-A)", "CD4 (PE-A)"]
    np.testing.assert_array_equal(read(contents, columns="CD*", drop_columns="FITC-A").points[0], EVENTS[:, 2:])


def test_channels_that_an_analysis_added_are_refused(read):
    with pytest.raises(dsink.InputError, match="tSNE1"):
        read(fcs(names=["FITC-A", "tSNE1", "tSNE2"]))
