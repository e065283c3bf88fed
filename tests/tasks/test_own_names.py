"""Which options a user's own task takes, and which file its classes come from."""

import pytest
from support import TINY_OPTIONS, read_json, train_here, write_lines

import lmkiln

TASK = """
import lmkiln

class Mine(lmkiln.Task):
    def rows(self, blocks, keys, length):
        return lmkiln.Batch.of([ids[:-1] for ids in blocks], [ids[1:] for ids in blocks])

    def metrics(self, model):
        return {{"value": {}}}
"""
MODEL = """
import transformers

class Mine(transformers.Qwen3ForCausalLM):
    mark = 7
"""


def train(folder, task, text, **options):
    run = train_here(task, text, **TINY_OPTIONS, tokenizer="bytes", budget="2steps", out=folder / "run", **options)
    return read_json(run / "summary.json")


def test_files_with_one_name_are_kept_apart(tmp_path, text):
    task = write_lines(tmp_path / "tasks/my.py", [TASK.format("model.mark")])
    model = write_lines(tmp_path / "models/my.py", [MODEL])
    other = write_lines(tmp_path / "other/my.py", [TASK.format("1")])
    assert train(tmp_path, f"{task}:Mine", text, model={"arch": f"{model}:Mine"})["valid_value"] == 7
    assert train(other.parent, f"{other}:Mine", text)["valid_value"] == 1


@pytest.mark.parametrize("option", [{"mask.rate": 0.2}, {"label_smoothing": 0.1}, {"data.pack": False}])
def test_an_option_that_the_task_never_reads_is_refused(tmp_path, text, option):
    code = write_lines(tmp_path / "my.py", [TASK.format("self.options.seed")])
    with pytest.raises(lmkiln.InputError, match="the code of Mine never reads it"):
        train(tmp_path, f"{code}:Mine", text, **option)


def test_an_option_that_the_task_or_a_neighbour_reads_is_taken(tmp_path, text):
    write_lines(tmp_path / "rate_reader.py", ["def rate(task):", "    return task.options.mask.rate"])
    code = write_lines(tmp_path / "my.py", ["from rate_reader import rate", TASK.format("rate(self)")])
    assert train(tmp_path, f"{code}:Mine", text, mask={"rate": 0.2}, data={"documents": "line"})["valid_value"] == 0.2
