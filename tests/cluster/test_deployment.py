"""The files in cluster/. Those for containers are validated offline, and their commands are run without one."""

import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import yaml
from distributed import Client
from packaging.requirements import Requirement

import dsink
from tests.processes import run
from tests.services import ROOT, certificates, daemon, free_port, listening_hosts, no_driver_left, require, wait_until

FOLDER = ROOT / "cluster"
TLS = dict(line.split("=") for line in (FOLDER / "tls.env").read_text().split())
OBJECTS = [*yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())]
CONTAINERS = {
    container["name"]: container
    for item in OBJECTS
    if item["kind"] == "Deployment"
    for container in item["spec"]["template"]["spec"]["containers"]
}


def test_the_kubernetes_manifests_are_valid_and_closed():
    validate = pytest.importorskip("kubernetes_validate")
    for item in OBJECTS:
        validate.validate(item, validate.latest_version(), strict=True)
    by_kind = {item["kind"]: item for item in OBJECTS}
    assert by_kind["Service"]["spec"]["type"] == "ClusterIP"
    assert by_kind["ConfigMap"]["data"] == TLS
    assert all({"configMapRef": {"name": "dsink-tls"}} in container["envFrom"] for container in CONTAINERS.values())
    assert CONTAINERS["worker"]["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_the_compose_file_is_valid_and_runs_what_kubernetes_does():
    require("docker-compose")
    command = ["docker-compose", "-f", FOLDER / "compose.yaml", "--profile", "*", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]
    assert {*services} == {"scheduler", "worker", "gpu-worker", "dsink"}
    for service in services.values():
        assert "ports" not in service
        assert service["environment"].items() >= TLS.items()
        assert f" AS {service['build']['target']}\n" in (FOLDER / "Dockerfile").read_text()
    for role, container in CONTAINERS.items():
        assert services[role]["command"] == [part.replace("dsink-", "") for part in container["command"]]


def test_the_dockerfile_names_files_that_exist_and_pins_what_it_installs():
    lines = (FOLDER / "Dockerfile").read_text().splitlines()
    copied = [name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]]
    assert copied
    for name in copied:
        assert (ROOT / name).exists()
        assert f"!{name}" in (FOLDER / "Dockerfile.dockerignore").read_text().split()
    extras, _ = (line.split("/src[")[1].split("]")[0].split(",") for line in lines if "/src[" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [needed for extra in (*extras, "cuda12", "cuda13") for needed in project["optional-dependencies"][extra]]
    pins = dict(line.split("==") for line in (FOLDER / "constraints.txt").read_text().splitlines() if line[0] != "#")
    assert "ENV PIP_CONSTRAINT=/src/constraints.txt" in lines
    for needed in map(Requirement, project["dependencies"] + optional):
        assert pins[needed.name] in needed.specifier


def test_the_containers_commands_run_a_job_and_refuse_a_stranger(digits, store, tmp_path):
    certificates(tmp_path / "certs")
    port = free_port()
    environment = os.environ | {name: value.replace("/certs", str(tmp_path / "certs")) for name, value in TLS.items()}

    def container(role):
        here = {"8786": str(port), "127.0.0.1:8787": "127.0.0.1:0", "tls://dsink-scheduler:8786": address}
        command = [here.get(part, part) for part in CONTAINERS[role]["command"]]
        return daemon([sys.executable, "-m", *command, "--host", "127.0.0.1"], tmp_path / role, env=environment)

    address = f"tls://127.0.0.1:{port}"
    np.save(tmp_path / "x.npy", digits[:20])
    with no_driver_left(store), container("scheduler") as scheduler:
        wait_until(lambda: "Scheduler at" in (tmp_path / "scheduler").read_text())
        with pytest.raises(OSError, match=r"Timed out|closed"):  # by when the scheduler hangs up
            Client(f"tcp://127.0.0.1:{port}", timeout=1)
        with container("worker") as worker:
            submitted = run("submit", tmp_path / "x.npy", "-o", store, "--cluster", address, env=environment)
            assert submitted.returncode == 0, submitted.stderr
            assert dsink.Job(store).wait(240).state == "complete"
            assert listening_hosts(scheduler.pid, worker.pid) == {"127.0.0.1"}
