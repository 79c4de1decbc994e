"""The workloads on which dsink's speed is judged: from real data in a folder, or from stand-ins that need none.

The folder holds `mnist.npz` (images), `photo_tiles.npz` (images), `liu_scrna.npz` (counts, top1000) and
`bbcsport.npz` (a CSR matrix's data, indices, indptr and shape, and vectors). For clouds it holds `flow.npz`,
`kidney.npz` and `neurons.npz` (all the samples' points, and the offsets at which each sample begins and the last ends).
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial.distance import cdist

import dsink
from tests.processes import DIGITS


@dataclass(frozen=True)
class Workload:
    rows: np.ndarray  # raw histograms, N x d
    make_matrix: Callable[[], np.ndarray]  # the d x d cost, which the peers need
    reg: float
    cost: object  # as a user gives it to dsink
    separable_shape: tuple[int, ...] | None = None
    matrix: np.ndarray | None = None


def on_grid(images, metric, lam):
    grid, points = dsink.Grid(images.shape[1:], metric), np.argwhere(np.ones(images.shape[1:]))
    separable = grid.shape if metric == "sqeuclidean" else None
    rows = images.reshape(len(images), -1)
    return Workload(rows, lambda: cdist(points, points, metric), grid.median() / lam, grid, separable)


def digit_images(data):
    if data:
        return np.load(Path(data, "mnist.npz"))["images"]
    enlarged = ndimage.zoom(np.load(DIGITS)["images"].astype(float), (1, 2.5, 2.5), order=1)
    return np.pad(np.maximum(enlarged - 5, 0), ((0, 0), (4, 4), (4, 4)))


def digits(data, count=1200):
    """Sparse images at the paper's setting."""
    return on_grid(digit_images(data)[:count], "euclidean", 9)


def sharp(data):
    """The same images, within a few percent of the exact distance."""
    return on_grid(digit_images(data)[:700], "euclidean", 50)


def half(data):
    """The same images, blurred until half of their bins are filled."""
    blurred = ndimage.gaussian_filter(digit_images(data)[:500].astype(float), (0, 2, 2))
    return on_grid(blurred * (blurred > np.median(blurred, axis=(1, 2), keepdims=True)), "euclidean", 9)


def photos(data):
    """Dense 64 x 64 images under a separable cost."""
    if data:
        return on_grid(np.load(Path(data, "photo_tiles.npz"))["images"][:160], "sqeuclidean", 50)
    from sklearn.datasets import load_sample_images

    greys = [image.mean(axis=2) + 1 for image in load_sample_images().images]
    tiles = [grey[y : y + 64, x : x + 64] for grey in greys for y in range(0, 360, 48) for x in range(0, 576, 60)]
    return on_grid(np.array(tiles), "sqeuclidean", 50)


def cells(data):
    """Gene expression, more than half filled, under a cost with no structure."""
    if data:
        arrays = np.load(Path(data, "liu_scrna.npz"))
        counts = arrays["counts"][:, arrays["top1000"]]
    else:
        rng = np.random.default_rng(0)
        counts = rng.poisson(rng.gamma(0.5, 40, (206, 1000)) * rng.gamma(0.5, 1, (3, 1000))[rng.integers(3, size=206)])
    rows = np.log2(counts[:, counts.any(axis=0)] + 1.0)
    matrix = cdist(rows.T, rows.T, "cosine").clip(0)
    matrix /= matrix.max()
    return Workload(rows, lambda: matrix, 0.1, matrix)


def text(data):
    """Word Mover's Distance: about 100 of 11,208 words in each document."""
    rng = np.random.default_rng(0)
    if data:
        arrays = np.load(Path(data, "bbcsport.npz"))
        counts = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), arrays["shape"]).toarray()
        vectors = arrays["vectors"].astype(np.float64)
    else:
        frequencies = 1 / np.arange(30, 11_238)
        counts = rng.multinomial(120, frequencies / frequencies.sum(), 737)
        vectors = rng.standard_normal((11_208, 300)) / np.sqrt(np.arange(1, 301))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def matrix():
        distances = np.sqrt(np.maximum(2 - 2 * vectors @ vectors.T, 0))
        np.fill_diagonal(distances, 0)
        return distances

    return Workload(rng.permutation(counts), matrix, 0.05, dsink.Points(vectors))


WORKLOADS = {make.__name__: make for make in (digits, sharp, photos, text, cells, half)}


def cloud_samples(name, data):
    """The samples of one of CLOUD_WORKLOADS. `components`, like 50 principal components of cells, is made up."""
    if data and name != "components":
        arrays = np.load(Path(data, f"{name}.npz"))
        return np.split(arrays["points"], arrays["offsets"][1:-1])
    count, sizes, features = CLOUD_WORKLOADS[name]
    rng = np.random.default_rng(0)
    deviations = 6 / np.arange(1, features + 1) ** 0.6
    centres = rng.standard_normal((12, features)) * deviations
    samples = []
    for size in np.exp(rng.uniform(*np.log(sizes), count)).round().astype(int):
        shifted = centres + 0.2 * deviations * rng.standard_normal(features)
        noise = (0.3 * deviations + 0.7) * rng.standard_normal((size, features))
        samples.append((rng.choice(shifted, size, p=rng.dirichlet(np.full(12, 2))) + noise).astype(np.float32))
    return samples


# The stand-ins' numbers of samples, least and most points, and features.
CLOUD_WORKLOADS = {
    "flow": (35, (1000, 1000), 6),
    "kidney": (634, (5, 90), 14),
    "neurons": (40, (83, 2556), 3),
    "components": (30, (500, 2000), 50),
}
