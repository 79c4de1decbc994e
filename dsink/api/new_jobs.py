"""From the arguments of a public function to the job that they describe."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dsink import readers
from dsink.api.inputs import read_inputs
from dsink.errors import InputError
from dsink.kinds.base import JobKind
from dsink.kinds.matrix.kind import WholeMatrix
from dsink.kinds.neighbors.kind import NeighborSearch
from dsink.kinds.new_job import NewJob
from dsink.kinds.pairs.kind import ListOfPairs
from dsink.kinds.permutations.kind import Permutations
from dsink.problem.neighborhood import Neighborhood
from dsink.problem.pairs import ListedPairs
from dsink.problem.settings import PairsAre, Settings, checked_max_iter, one_of
from dsink.readers import Hints, is_path
from dsink.readers.pairs import read_pairs
from dsink.samples.base import Collection
from dsink.storage.files import Files

Arguments = Mapping[str, Any]  # Every argument of a public function, by its name.
KindReader = Callable[[Arguments, Collection, Collection | None], JobKind]  # It makes the kind, once x and y are read.
Function = TypeVar("Function", bound=Callable[..., Any])


def read_job(read_kind: KindReader, arguments: Arguments, files: Files | None = None) -> NewJob:
    """Read and check the inputs of a job whose store is to be among `files`."""
    settings = Settings.among(arguments)
    max_iter = checked_max_iter(arguments["max_iter"])
    leniency = (arguments.get(name, "error") for name in ("negatives", "unknown_bins"))  # Clouds have no such options.
    x, y, cost = read_inputs(*(arguments[name] for name in ("x", "y", "cost", "ids", "y_ids")), *leniency)
    return NewJob.checked(read_kind(arguments, x, y), x, y, cost, settings, arguments["tile"], max_iter, files)


def matrix_kind(arguments: Arguments, x: Collection, y: Collection | None) -> JobKind:
    return WholeMatrix()


def search_kind(arguments: Arguments, x: Collection, y: Collection | None) -> NeighborSearch:
    k, radius, candidates = (arguments[name] for name in ("k", "radius", "candidates"))
    wanted = Neighborhood() if k is None and radius is None and candidates is not None else Neighborhood.of(k, radius)
    if is_path(candidates):  # The file is read as a cost is, since none of its columns can be a label or a total.
        candidates = readers.read(candidates, Hints(role="cost")).data
    return NeighborSearch.of(wanted, candidates, (len(x), len(y or x)), against_itself=y is None)


def list_kind(arguments: Arguments, x: Collection, y: Collection | None) -> JobKind:
    require_list(arguments)
    if arguments["pairs"] is not None:
        return ListOfPairs(read_pairs(arguments["pairs"], x, y, arguments["pairs_are"], arguments["pairs_header"]))
    if y is None:
        raise InputError("paired needs a list of pairs (--pairs), or y (--against) to meet x row by row")
    return ListOfPairs(ListedPairs.row_by_row(x, y))


def permutation_kind(arguments: Arguments, x: Collection, y: Collection | None) -> JobKind:
    return Permutations.of(arguments["permutations"], arguments.get("seed", 0), x, y)


def require_list(arguments: Arguments) -> None:
    """Refuse the options of a list of pairs, if they are wrong or there is no list."""
    if arguments["pairs"] is None and (arguments["pairs_are"], arguments["pairs_header"]) != (None, None):
        raise InputError(
            "pairs_are and pairs_header apply only to a list of pairs; give one (--pairs), or leave them out"
        )
    if arguments["pairs_are"] is not None:
        one_of(arguments["pairs_are"], "pairs_are", PairsAre)


def with_arguments_of(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Decorate a function of `(x, y, **options)`, so that help shows the arguments of its `twin`."""

    def decorate(function: Function) -> Function:
        returned = inspect.signature(function).return_annotation
        vars(function)["__signature__"] = inspect.signature(twin).replace(return_annotation=returned)
        return function

    return decorate


def all_arguments(function: Callable[..., Any], *given: Any, **options: Any) -> Arguments:
    """The arguments of a call, with the defaults that the function's signature shows."""
    try:
        bound = inspect.signature(function).bind(*given, **options)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
    bound.apply_defaults()
    return bound.arguments
