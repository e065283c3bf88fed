import subprocess
import sys

import numpy as np
import psutil
import pytest

from lmkiln.data.preparing.token_store import StoredTokens
from lmkiln.util.errors import LmkilnError

UINT16 = np.dtype("<u2")


def counting_up(folder, sizes):
    """The ids 0, 1, 2 and so on, in files of these sizes. Each file starts with three ids that are not its span's."""
    spans = []
    for number, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        np.append([7, 7, 7], ids).astype(UINT16).tofile(folder / f"{number}.bin")
        spans.append((folder / f"{number}.bin", 3, len(ids)))
    return StoredTokens(spans, UINT16)


def test_slices_may_overlap_be_empty_and_cross_files(tmp_path):
    tokens = counting_up(tmp_path, [9000, 0, 1, 5, 30000, 20994])
    random = np.random.default_rng(0)
    for count in [0, 1, 2, 5, 20, 400] * 10:
        starts = random.choice([0, 9000, 9006, 39006, 60000, *random.integers(0, 60000, 20)], count)
        starts = np.maximum(0, starts - random.integers(0, 3, count))
        stops = np.minimum(60000, starts + random.choice([0, 1, 8, 100], count))
        assert tokens.slices(starts, stops - starts).tolist() == [
            list(range(*x)) for x in zip(starts, stops, strict=True)
        ]


def test_files_stay_open_for_as_long_as_they_may_be_read(tmp_path):
    def open_here():
        return sorted(file.path for file in psutil.Process().open_files() if tmp_path.name in file.path)

    tokens = counting_up(tmp_path, [10, 10, 10])
    for _ in range(3):
        assert tokens[5:15].tolist() == list(range(5, 15))
    assert open_here() == [str(tmp_path / "0.bin"), str(tmp_path / "1.bin")]
    del tokens
    assert not open_here()


@pytest.mark.skipif(sys.platform == "win32", reason="the limit can't be set")
@pytest.mark.parametrize(("hard_limit", "stay_open"), [(100, range(30, 51)), (1000, [300])])
def test_there_may_be_more_files_than_a_process_may_open(tmp_path, hard_limit, stay_open):
    counting_up(tmp_path, [2] * 300)
    script = f"""
import pathlib, resource, numpy, psutil
from lmkiln.data.preparing.token_store import StoredTokens
resource.setrlimit(resource.RLIMIT_NOFILE, (100, {hard_limit}))
tokens = StoredTokens([(pathlib.Path(f"{{n}}.bin"), 3, 2) for n in range(300)], numpy.dtype("<u2"))
assert tokens[:].tolist() == tokens[:].tolist() == list(range(600))
print(sum(file.path.endswith(".bin") for file in psutil.Process().open_files()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) in stay_open


def test_a_file_that_was_cut_short_is_an_error(tmp_path):
    tokens = counting_up(tmp_path, [10, 10])
    (tmp_path / "0.bin").write_bytes(bytes(10))
    with pytest.raises(LmkilnError, match="cut short"):
        tokens[5:15]
