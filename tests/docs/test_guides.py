"""The guides' own code, on small files of the kinds that they name."""

import re
import shlex
from pathlib import Path

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from dsink.cli import main
from tests.processes import DIGITS

GUIDES = Path(__file__).parents[2] / "docs" / "guides"


def block(guide, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (GUIDES / f"{guide}.md").read_text("utf-8"), re.S))


@pytest.fixture
def follow(client, tmp_path, monkeypatch):
    def run(guide):
        with client.as_current():
            exec(block(guide, "python"), names := {})
        return names

    monkeypatch.chdir(tmp_path)
    return run


def grouped_counts(rows, bins):
    """Three groups of rows, each of which favours a third of the bins."""
    groups = np.arange(rows) % 3
    return np.random.default_rng(0).poisson(np.where(groups[:, None] == np.arange(bins) % 3, 6, 0.3)), groups


def test_cells(follow):
    counts, types = grouped_counts(15, 30)
    pd.DataFrame(np.log2(counts + 1)).T.add_prefix("cell").add_prefix("gene", axis=0).to_csv("cells.csv.gz")
    found = follow("cells")
    assert len({*zip(found["clusters"], types, strict=True)}) == 3 and found["score"] > 0.5
    for line in block("cells", "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert [*anndata.read_h5ad("all.h5ad").obs_names] == [*found["result"].row_ids]


def test_patients(follow, active_client, monkeypatch):
    monkeypatch.setattr(pyplot, "show", pyplot.close)
    sample = np.repeat(range(6), 20)
    points = np.random.default_rng(0).normal(5 * (sample % 2)[:, None], 1, (120, 2))
    obs = pd.DataFrame({"sample": sample, "patient": np.array(["a", "b"])[sample % 2]}).rename(index=str)
    anndata.AnnData(obs=obs, obsm={"X_pca": points}).write_h5ad("cells.h5ad")
    follow("patients")
    samples = anndata.read_h5ad("samples.h5ad")
    assert [*samples.obs["patient"]] == [*"ababab"] and (samples.X[::2, ::2].max() < samples.X[::2, 1::2]).all()

    Path("fcs").mkdir()
    for number in range(3):
        with open(f"fcs/{number}.fcs", "wb") as file:
            flowio.create_fcs(file, 100 * points[sample == number].ravel(), ["FL1", "FL2"], ["CD4", "CD8"])
    for line in block("patients", "sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert Path("fcs.png").exists()


@pytest.mark.filterwarnings("ignore:.*bins that the cost lacks")
def test_documents(follow, active_client):
    counts, topics = grouped_counts(22, 24)
    words = np.array([letter * 4 for letter in "abcdefghijklmnopqrstuvwxyz"], object)
    words[24:] = "striker", "goal"
    vectors = np.eye(3)[np.arange(26) % 3] + np.random.default_rng(1).normal(0, 0.1, (26, 3))
    pd.DataFrame(counts, columns=words[:24]).assign(TOPIC=topics).to_parquet("counts.parquet")
    pd.DataFrame(vectors, words).sample(frac=1, random_state=0).to_csv("vectors.txt", sep=" ", header=False)
    texts = [" ".join(np.repeat(words[:24], row)) for row in counts[:3]]
    Path("articles").mkdir()
    for name, text in zip("abcde", [*texts, f"{texts[1]} unheard", "A goal by the striker"], strict=True):
        Path(f"articles/{name}.txt").write_text(text, "utf-8")
    found = follow("documents")
    assert next(iter(found["nearest"])) == "e" and [*found["distinct"]] == [*"abce"]
    assert found["score"] == 1
    by_name = found["model"][0].fit_transform(found["counts"][:3])
    np.testing.assert_allclose(found["to_distances"].fit_transform(texts), by_name, rtol=2e-3, atol=1e-4)


def test_digits(follow):
    with np.load(DIGITS) as digits:
        chosen = np.flatnonzero(digits["labels"] < 3)[:40]
        np.savez("digits.npz", images=digits["images"][chosen], labels=digits["labels"][chosen])
    assert follow("digits")["score"] >= 0.9
    assert len([*Path("folds").iterdir()]) == 6  # two for each fold, the refit and the test, whatever t and C
