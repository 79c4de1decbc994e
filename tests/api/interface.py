"""Describes the public interface of the dsink that is installed, one fact a line.

tests/api/interface-0.1.0.txt is what this printed for the first release. It is never written again. For a later
release, add a file: python -m tests.api.interface > tests/api/interface-VERSION.txt
"""

import dataclasses
import inspect
import re
import typing

import dsink
import dsink.estimators
from dsink.cli import app
from dsink.cli.jobfile import KEYS
from dsink.problem.cluster_tables import KINDS

PROTOCOLS = ("__array__", "__getitem__", "__len__")
ROWS = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


def describe():
    """Every fact, in a fixed order."""
    lines = []
    for module in (dsink, dsink.estimators):
        for name in sorted(module.__all__):
            lines += describe_name(f"{module.__name__}.{name}", getattr(module, name))
    lines += describe_name("what dsink.read returns", typing.get_type_hints(dsink.read)["return"])
    choice = typing.get_args(typing.get_type_hints(dsink.Estimate)["choices"])[0]
    lines += describe_name("each of dsink.Estimate.choices", choice)
    lines += describe_instances()
    lines += [f"dsink: flag {flag}" for flag in (*app.help_flags, *app.version_flags)]
    for command in sorted(name for name in app if not name.startswith("-")):
        lines += describe_command(command)
    lines += [f"job file: key {key}" for key in sorted(KEYS)]
    for kind, table in KINDS.items():
        keys = describe_arguments(f"job file, cluster of kind {kind}", table)
        lines += [line.replace("argument", "key").removesuffix(", by name") for line in keys if "position" not in line]
    return lines


def broken(old_facts, new_facts):
    """The old facts that no longer hold. Anything may be added, and what was required may become optional."""
    holding = set(new_facts)
    holding |= {re.sub(r" = .*?(?=, by name$|, at position \d+$|$)", "", fact) for fact in new_facts}
    needs_now = dict(needs for fact in new_facts if (needs := parse_needs(fact)))

    def holds(fact):
        if parse_needs(fact) is None:
            return fact in holding
        path, needed = parse_needs(fact)
        return path in needs_now and needs_now[path] <= needed

    return [fact for fact in old_facts if not holds(fact)]


def parse_needs(fact):
    found = re.fullmatch(r"(.*): needs only \((.*)\)", fact)
    return found and (found[1], set(re.findall(r"\w+", found[2])))


def describe_name(path, thing):
    if not callable(thing):
        return [f"{path}: constant"]
    if not inspect.isclass(thing):
        return [f"{path}: function", *describe_arguments(path, thing)]
    lines = [f"{path}: class"]
    if issubclass(thing, BaseException):
        return lines + [f"{path}: is a {base.__name__}" for base in thing.__mro__[1:-2]]
    if thing.__name__ not in ("Result", "Neighbors", "Table", "Choice"):  # Users never construct these.
        lines += describe_arguments(path, thing)
    if dataclasses.is_dataclass(thing):
        lines += [f"{path}: field {field.name}" for field in dataclasses.fields(thing) if field.name[0] != "_"]
    for name in dir(thing):
        owner = next(base for base in thing.__mro__ if name in vars(base))
        if (name.startswith("_") and name not in PROTOCOLS) or not owner.__module__.startswith("dsink"):
            continue
        member = getattr(thing, name)
        if inspect.isroutine(member) and callable(member):
            lines += [f"{path}.{name}: method", *describe_arguments(f"{path}.{name}", member)]
        else:
            lines.append(f"{path}.{name}: attribute")
    return lines


def describe_arguments(path, function):
    """A line for each way in which an argument can be given, and one that lists those that must be."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    lines = []
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        line = f"{path}: argument {parameter.name}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            line += f" = {parameter.default!r}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            lines.append(f"{line}, by name")
        if parameter.kind != parameter.KEYWORD_ONLY:
            lines.append(f"{line}, at position {position}")
    return [*lines, f"{path}: needs only ({', '.join(required)})"]


def describe_instances():
    """The attributes that exist only on an instance."""
    grid = dsink.Grid(3)
    instances = [
        grid,
        dsink.Points([0, 1, 2]),
        dsink.Features(),
        dsink.estimators.SinkhornNeighbors(grid).fit(ROWS),
        dsink.estimators.SinkhornTransformer(grid).fit(ROWS),
    ]
    return [
        f"a {type(instance).__name__}: attribute {name}"
        for instance in instances
        for name in sorted(vars(instance))
        if not name.startswith("_")
    ]


def arguments_of(command):
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    return [argument for argument in arguments if not argument.children]


def describe_command(command):
    path = f"dsink {command}"
    lines = [f"{path}: command"]
    required = []
    for position, argument in enumerate(arguments_of(command)):
        field = argument.field_info
        if field.required:
            required.append(field.name)
        if field.kind == field.POSITIONAL_ONLY:
            lines.append(f"{path}: {field.name.upper()} at position {position}")
            continue
        default = "" if field.required else f" = {field.default!r}"
        lines += [f"{path}: flag {name}{default}" for name in argument.names]
        for hint in (argument.hint, *typing.get_args(argument.hint)):
            if typing.get_origin(hint) is typing.Literal:
                lines += [f"{path}: flag {argument.name} takes {choice}" for choice in typing.get_args(hint)]
    return [*lines, f"{path}: needs only ({', '.join(required)})"]


if __name__ == "__main__":
    print(*describe(), sep="\n")
