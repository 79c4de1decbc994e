"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", tmp_path / "site", ROOT], check=True)
    shipped = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site/dsink").rglob("*")}
    assert {path.relative_to(ROOT) for path in (ROOT / "dsink").rglob("*.cu*")} <= shipped
    assert Path("dsink/__init__.pyi") in shipped  # `import dsink` reads it.

    script = "import dsink.cli, sys; print(dsink.__file__); sys.exit(dsink.cli.main(['demo']))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(str(tmp_path)) and "pairs/s" in done.stdout
    assert float(re.search(r"accuracy.*?([\d.]+)%", done.stdout)[1]) > 98
    assert done.stderr.count("compiling a solver") == 1


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_cuda_extra_leaves_pytorch_its_choice_of_nvidias_libraries(extra):
    """PyTorch pins each exactly. So does `cuda-toolkit`, which CuPy's `ctk` extra would bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["optional-dependencies"][extra]):
        assert needed.name.startswith(("cupy-", "nvidia-")) and not needed.extras
        assert all(re.fullmatch(r"(>=|<)\d+", str(bound)) for bound in needed.specifier)
