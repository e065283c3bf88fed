"""Each passage's nearest others, through faiss."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.cache.checksums import looks_whole
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.mining.vectors import IN_A_FILE, Vectors
from lmkiln.util.events import Reporter
from lmkiln.util.files import remove, staged

_CANDIDATES = 32  # Enough to leave eight once a passage's own overlapping runs are set aside.
_MOST_COMPARED_EXACTLY = 200_000  # An estimate of where comparing all pairs takes too long.
_FEWEST_COMPRESSED = 256  # A product quantiser needs as many vectors as it has codes.
_POINTS_A_CLUSTER = 40  # faiss warns when it trains on fewer than 39.
_PROBES = 24  # Clusters searched for each query. An estimate; benchmarks/mining.py measures the recall that it gives.


def index_kind(vectors: Vectors, memory: int) -> str:
    """Returns the index to use, in faiss's notation.

    It holds every vector, clusters of them, or clusters of codes of at most a sixteenth the size.
    """
    clusters = max(1, min(round(2 * math.sqrt(vectors.count)), vectors.count // _POINTS_A_CLUSTER))
    if 4 * vectors.size * vectors.count <= memory or vectors.count < _FEWEST_COMPRESSED:
        return "Flat" if vectors.count <= _MOST_COMPARED_EXACTLY else f"IVF{clusters},Flat"
    most_bytes = max(vectors.size // 16, min(vectors.size // 4, memory // vectors.count - 8), 1)
    code_bytes = max(size for size in range(1, most_bytes + 1) if vectors.size % size == 0)
    return f"IVF{clusters},PQ{code_bytes}np"


def nearest(vectors: Vectors, kind: str, reporter: Reporter) -> Iterator[tuple[int, list[tuple[int, float]]]]:
    """Yields each passage's number, with the numbers and cosine distances of its neighbours, nearest first."""

    def make(folder: Path) -> Manifest:
        index = _index(vectors, kind, folder / ".index", reporter)
        reporter.phase("searching")
        for number, queries in enumerate(vectors.parts()):
            file = folder / f"{number:06}.npz"
            if not looks_whole(file):
                likeness, others = index.search(queries, min(_CANDIDATES, vectors.count))
                if "PQ" in kind:  # Codes only shortlist. The true vectors decide.
                    likeness = np.einsum("qd,qnd->qn", queries, vectors.rows(others.clip(0)), dtype=np.float32)
                with staged(file) as staging, staging.open("wb") as output:
                    np.savez(output, others=others, distances=np.where(others < 0, np.inf, 1 - likeness))
            reporter.progress(min(1, (number + 1) * IN_A_FILE / vectors.count))
        remove(folder / ".index")
        return {}

    folder, _ = cached("neighbours", [vectors.name, kind], f"{vectors.count:,} passages", make, reporter)
    reporter.phase("filtering")
    for start in range(0, vectors.count, IN_A_FILE):
        with np.load(folder / f"{start // IN_A_FILE:06}.npz") as stored:
            rows = zip(stored["others"].tolist(), stored["distances"].tolist(), strict=True)
        for number, (others, distances) in enumerate(rows, start):
            found = (each for each in zip(others, distances, strict=True) if each[0] not in (-1, number))
            yield number, sorted(found, key=lambda each: each[1])
        reporter.progress(min(1, (start + IN_A_FILE) / vectors.count))


def _index(vectors: Vectors, kind: str, file: Path, reporter: Reporter) -> Any:
    """Returns the filled faiss index. One that took training is kept in `file`, for a run that is killed."""
    import faiss

    reporter.phase("building the index")
    index: Any
    if file.exists():
        index = faiss.read_index(str(file))
    else:
        index = faiss.index_factory(vectors.size, kind, faiss.METRIC_INNER_PRODUCT)
    if not index.is_trained:
        count = min(vectors.count, max(10_000, _POINTS_A_CLUSTER * index.nlist))
        if "PQ" in kind:
            index.pq.cp.min_points_per_centroid = 1  # Or it prints a warning for each part.
        index.train(vectors.rows(np.arange(count) * vectors.count // count).astype(np.float32))
        index.nprobe = _PROBES
    if not index.ntotal:
        for part in vectors.parts():
            index.add(part)
            reporter.progress(index.ntotal / vectors.count)
        if kind != "Flat":
            with staged(file) as staging:
                faiss.write_index(index, str(staging))
    return index
