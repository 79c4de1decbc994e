"""The groups of flags that several commands share. Each field of a group's class becomes a flag."""

from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from dsink.api.options import Execution, Storing, as_keywords
from dsink.cli.sources import Sources
from dsink.problem.settings import Settings, Value


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    """The settings with no value, whose default then follows from the others and from the kind of job."""

    value: Value | None = None  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class SearchSettings(JobSettings):
    """The settings with the default value of a neighbour search."""

    value: Value = "divergence"


@dataclass(frozen=True, kw_only=True)
class PermutationSettings(JobSettings):
    """The settings with the default value of a permutation test."""

    value: Value = "energy"


VALUES = Parameter(name="*", group="Values")
SourceFlags = Annotated[Sources, Parameter(name="*", group="Inputs and cost")]
ExecutionFlags = Annotated[Execution, Parameter(name="*", group="Execution", negative=None)]  # Adds --no-progress.
KFlag = Annotated[int | None, Parameter(name=["--k", "-k"])]
OutFlag = Annotated[str, Parameter(name=["--out", "-o"], group="Store")]
StoreFlag = Annotated[OutFlag, Parameter(help="The store to write.")]
DetachFlag = Annotated[bool, Parameter(help="Run in the background, as `submit` does.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class JobFlags:
    """The flags of every command that describes a new job."""

    sources: SourceFlags = Sources()
    settings: Annotated[JobSettings, VALUES] = JobSettings()
    storing: Annotated[Storing, Parameter(name="*", group="Store")] = Storing()
    execution: ExecutionFlags = Execution()

    def load(self, input: str) -> dict[str, Any]:
        """Read the files, and give the arguments that every job's function takes, apart from `out`."""
        return self.sources.load(input) | as_keywords(self.settings, self.storing, self.execution)


@dataclass(frozen=True, kw_only=True)
class SearchFlags(JobFlags):
    settings: Annotated[SearchSettings, VALUES] = SearchSettings()


@dataclass(frozen=True, kw_only=True)
class PermutationFlags(JobFlags):
    settings: Annotated[PermutationSettings, VALUES] = PermutationSettings()
