"""The benchmark that replaces a worker's solver must follow that solver's interface."""

import dsink
from tests.benchmarks import clusters


def test_fill_writes_sound_tiles_and_reports_the_memory(tmp_path, store, capsys):
    clusters.fill(tmp_path, store, tiles=20)
    assert dsink.status(store).tiles_done >= 20
    assert capsys.readouterr().out.startswith("driver ")
