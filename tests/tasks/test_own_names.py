"""Which options a user's own task takes, and which file its classes come from."""

from support import TINY_OPTIONS, read_json, train_here, write_lines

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
