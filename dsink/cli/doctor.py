"""The command that says what dsink can solve with."""

from typing import TYPE_CHECKING, Literal

from dsink.cli.exits import DONE, FAILED
from dsink.errors import InputError

if TYPE_CHECKING:
    from dsink.runtime.doctor import Diagnosis


def doctor(*, cluster: str | None = None, device: Literal["auto", "gpu"] = "auto", compile: bool = False) -> int:
    """Show the versions, devices and limits, and check each GPU solver against the CPU. Exits 1 if a check fails.

    Parameters
    ----------
    cluster
        A Dask scheduler's address. Its workers are examined, and this machine is not.
    device
        With `gpu`, exit 2 unless this machine, or every worker, has a usable GPU.
    compile
        Also compile all the CPU's solvers and keep them, so that no later job waits for the compiler.
    """
    from dsink.runtime.doctor import diagnose, diagnose_cluster

    found: dict[str, Diagnosis | str] = (
        {"this machine": diagnose(compiles=compile)} if cluster is None else diagnose_cluster(cluster, compile)
    )
    if not found:
        print(f"the scheduler at {cluster} has no workers")
    failed = not found
    without_gpu = []
    for place, diagnosis in found.items():
        if isinstance(diagnosis, str):  # The worker gave no diagnosis, for this reason.
            print(place, diagnosis, sep="\n  ")
            failed = True
            without_gpu.append(place)
            continue
        print(place, *_lines(diagnosis), sep="\n  ")
        if any(gpu.warnings for gpu in diagnosis.gpus):
            failed = True
        if not any(gpu.usable for gpu in diagnosis.gpus):
            without_gpu.append(place)
    if device == "gpu" and without_gpu:
        places = ", ".join(without_gpu)
        raise InputError(f"device is 'gpu', but there is no usable GPU on {places}; the report says why")
    return FAILED if failed else DONE


def _lines(diagnosis: "Diagnosis") -> list[str]:
    lines = [", ".join(f"{name} {number}" for name, number in diagnosis.versions.items()), f"cpu: {diagnosis.cpu}"]
    lines.append(f"compiled solvers: {diagnosis.compiled_code}")
    if diagnosis.why_no_gpu:
        lines.append(f"gpu: none, because {diagnosis.why_no_gpu}")
    for gpu in diagnosis.gpus:
        lines.append(gpu.description)
        lines += [f"  {part:<34}{'FAILED' if fault else 'ok'}" for part, fault in gpu.faults.items()]
        lines += [f"  {warning}" for warning in gpu.warnings]
    return lines
