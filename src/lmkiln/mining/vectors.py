"""A unit vector for each passage, in files that a killed run need not make again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmkiln.data.cache.checksums import looks_whole
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.devices.selection import choose_device
from lmkiln.hub.names import explain_loading
from lmkiln.hub.snapshots import local_folder
from lmkiln.mining.passages import Passages
from lmkiln.util.events import Reporter
from lmkiln.util.files import checksum, staged

IN_A_FILE = 4096  # Vectors. A killed run loses at most this many.


class Vectors:
    """Reads the passages' vectors from a cache entry."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.name = folder.name
        self._folder = folder
        self.count: int = manifest["count"]
        self.size: int = self.part(0).shape[1]

    def part(self, number: int) -> np.ndarray:
        """Returns the vectors of one file."""
        return np.asarray(np.load(self._folder / f"{number:06}.npy"), np.float32)

    def parts(self) -> Iterator[np.ndarray]:
        return map(self.part, range(-(-self.count // IN_A_FILE)))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the vectors with these numbers as they are stored, in half precision."""
        found = np.empty((*numbers.shape, self.size), np.float16)
        files, offsets = np.divmod(numbers, IN_A_FILE)
        for file in np.unique(files).tolist():
            wanted = files == file
            found[wanted] = np.load(self._folder / f"{file:06}.npy", mmap_mode="r")[offsets[wanted]]
        return found


def embed(passages: Passages, place: str, device: str, reporter: Reporter) -> Vectors:
    """Returns the passages' vectors from the cache, where the model at `place` puts them first if need be."""

    def make(folder: Path) -> Manifest:
        source = local_folder(place, reporter, weights=True)
        reporter.phase("loading the model")
        from sentence_transformers import SentenceTransformer

        from lmkiln.models.builder import quiet_transformers

        with quiet_transformers(), explain_loading(place, "model"):
            model = SentenceTransformer(source, device=choose_device(device)[0], trust_remote_code=False)
        reporter.phase("embedding")
        if done := len(list(folder.glob("*.npy"))):
            reporter.say(f"Continuing after {min(len(passages), done * IN_A_FILE):,} passages.")
        for start in range(0, len(passages), IN_A_FILE):
            file = folder / f"{start // IN_A_FILE:06}.npy"
            if not looks_whole(file):
                texts = [passages[number].text for number in range(start, min(len(passages), start + IN_A_FILE))]
                vectors = model.encode(
                    texts, batch_size=32 if model.device.type == "cpu" else 512, normalize_embeddings=True
                )
                with staged(file) as staging, staging.open("wb") as output:
                    np.save(output, np.asarray(vectors, np.float16))
            reporter.progress(min(1, (start + IN_A_FILE) / len(passages)))
        return {"count": len(passages)}

    files = sorted(path for path in Path(place).rglob("*") if path.is_file())
    key = [passages.name, list(map(checksum, files)) or place]
    return Vectors(*cached("vectors", key, f"{len(passages):,} passages, by {place}", make, reporter))
