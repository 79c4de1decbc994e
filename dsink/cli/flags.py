"""The groups of flags that several commands share. Each field of a group's class becomes a flag."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from dsink.api.options import Execution, Storing
from dsink.cli.sources import Sources
from dsink.problem.settings import Settings, Value


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    """The settings with the default value of a neighbour search."""

    value: Value = "divergence"


@dataclass(frozen=True, kw_only=True)
class PermutationSettings(Settings):
    """The settings with the default value of a permutation test."""

    value: Value = "energy"


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    """The settings with no value, whose default then follows from the others and from the kind of job."""

    value: Value | None = None  # type: ignore[assignment]


SourceFlags = Annotated[Sources, Parameter(name="*", group="Inputs and cost")]
SettingFlags = Annotated[JobSettings, Parameter(name="*", group="Values")]
SearchSettingFlags = Annotated[SearchSettings, Parameter(name="*", group="Values")]
PermutationSettingFlags = Annotated[PermutationSettings, Parameter(name="*", group="Values")]
StoringFlags = Annotated[Storing, Parameter(name="*", group="Store")]
ExecutionFlags = Annotated[Execution, Parameter(name="*", group="Execution", negative=None)]  # Adds --no-progress.
KFlag = Annotated[int | None, Parameter(name=["--k", "-k"])]
OutFlag = Annotated[str, Parameter(name=["--out", "-o"], group="Store")]
