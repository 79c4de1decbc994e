"""The package as users get it: built, installed elsewhere, and run outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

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
