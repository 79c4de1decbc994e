"""The public interface: Python, flags and job files agree."""

import inspect
import re

import pytest

import dsink
from dsink.cli import app
from dsink.cli.jobfile import KEYS
from dsink.cli.sources import LAYOUT_OPTIONS

ROWS = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]

COMMANDS = {
    "pairwise": "run",
    "submit": "submit",
    "neighbors": "neighbors",
    "submit_neighbors": "neighbors",
    "paired": "paired",
    "submit_paired": "paired",
    "permutation_test": "permutation-test",
    "submit_permutation_test": "permutation-test",
    "estimate": "estimate",
    "resume": "resume",
    "extend": "extend",
}
FUNCTIONS = [*COMMANDS, "distance", "transport_plan"]

# "Flags and arguments" in docs/reference/commands.md says what stands for each of these on the other side.
ONLY_IN_PYTHON = {"x", "y", "ids", "y_ids"}
COST_FLAGS = {"against", "cost", "grid", "spacing", "periodic", "points", "features", "features_from", "metric"}
CLOUD_FLAGS = {"by", "clouds", "weights", "asinh", "max_points", "seed", "annotations", "compensate"}
READING_FLAGS = set(inspect.signature(dsink.read).parameters) - {"path", "role"}
READING_FLAGS |= {f"{role}_{option}" for role in ("cost", "points") for option in LAYOUT_OPTIONS}
NOT_IN_JOB_FILES = {"detach", "json", "lams", "paired", "store", "new"}


def parameters(name):
    return inspect.signature(getattr(dsink, name)).parameters


def arguments_of(command):
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    return [argument for argument in arguments if not argument.children]


@pytest.mark.parametrize(("function", "command"), COMMANDS.items())
def test_the_arguments_the_flags_and_the_keys_agree(function, command):
    arguments = parameters(function)
    flags = {argument.field_info.name: argument.field_info for argument in arguments_of(command)}
    assert arguments.keys() - flags.keys() <= ONLY_IN_PYTHON
    assert flags.keys() - arguments.keys() <= COST_FLAGS | READING_FLAGS | CLOUD_FLAGS | {
        "input",
        "detach",
        "json",
        "control",
        "negatives",
        "unknown_bins",
    }
    for name in arguments.keys() & flags.keys():
        assert flags[name].required or flags[name].default == arguments[name].default, name
    assert flags.keys() - NOT_IN_JOB_FILES <= KEYS.keys()
    if command == "neighbors":
        assert flags.keys() - NOT_IN_JOB_FILES == KEYS.keys() - {
            "pairs",
            "pairs_are",
            "pairs_header",
            "control",
            "permutations",
        }


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if not name.startswith("submit")])
def test_every_argument_is_documented_once(function):
    section = inspect.getdoc(getattr(dsink, function)).split("Parameters\n----------\n")[1].split("\n\n")[0]
    documented = ", ".join(re.findall(r"^\S.*", section, re.MULTILINE)).split(", ")
    assert sorted(documented) == sorted(parameters(function))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_mistyped_keyword_names_the_function(function):
    with pytest.raises(TypeError, match=rf"^{function}\(\) got an unexpected keyword argument 'lamda'"):
        getattr(dsink, function)(ROWS, *[ROWS][: "permutation" in function], lamda=3)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_no_argument_is_dropped_on_the_way(function, store, client):
    """Each function hands its arguments on by name, so a bad value of each must be refused."""
    grid = dsink.Grid(3)
    good = {"x": ROWS, "a": ROWS[0], "b": ROWS[1], "cost": grid, "k": 1, "out": store, "store": store, "new": [[1] * 3]}
    good = {name: value for name, value in good.items() if name in parameters(function)}
    if "paired" in function:
        good["pairs"] = [(0, 0)]
    if "permutation" in function:
        good |= {"x": dsink.Clouds([ROWS]), "y": dsink.Clouds([ROWS]), "cost": None}
    if "store" in good:
        dsink.pairwise(ROWS, cost=grid, ids=[*"abc"], out=store, cluster=client)
    bad = {"y": [[1]], "cost": dsink.Grid(4), "ids": [*"uvwxyz"], "y_ids": ["y"], "lams": [-1]}
    bad |= {"y_ids": -1} if "permutation" in function else {}
    for name in parameters(function).keys() - {"x", "a", "b", "store", "new", "out", "overwrite", "progress"}:
        with pytest.raises(dsink.InputError, match=name.replace("y_ids", "y_ids|the ids of y")):
            getattr(dsink, function)(**good | {name: bad.get(name, -1)})


def test_a_search_needs_a_k(store):
    for search in (dsink.neighbors, dsink.submit_neighbors):
        with pytest.raises(dsink.InputError, match="k must be"):
            search(ROWS, cost=dsink.Grid(3), k=None, out=store)
