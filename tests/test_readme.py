"""Every lmkiln command and Python example that the README shows, in order, on a small budget."""

import re
import shlex

from support import ROOT, reviews, sentences, write_lines, write_pairs

README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_commands_run(kiln):
    write_lines(kiln.folder / "books/one.txt", sentences(2000))
    write_lines(kiln.folder / "held-out/two.txt", sentences(50, seed=100))
    write_lines(kiln.folder / "reviews.csv", reviews(100))
    write_pairs(kiln.folder, "train", 100)
    write_pairs(kiln.folder, "test", 3, seed=1)
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", README, re.S))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"(?:^|&& (?:\S*/)?)lmkiln (.*)", blocks, re.M)]
    assert {"demo", "train", "generate", "evaluate", "resume"} <= {command[0] for command in commands}
    for command in commands:
        budget = {"demo": "3s", "train": "3steps", "resume": "5steps"}.get(command[0])
        run = kiln if command[0] in ("demo", "resume") else kiln.here
        output = run(*command, *(["--budget", budget] if budget else [])).stdout
        assert output.strip() or "--output" in command
        if command[0] == "demo":
            assert "Sample:" in output and (kiln.folder / "runs/demo/model").is_dir()
            assert kiln.here(*shlex.split(re.search(r"Try it: lmkiln (.*)", output)[1].replace("\\", "/"))).stdout


def test_the_python_example_runs(kiln):
    write_lines(kiln.folder / "books/one.txt", sentences(2000))
    (code,) = re.findall(r"```python\n(.*?)```", README, re.S)
    assert kiln(program=["-c", re.sub(r'budget="\w+"', 'budget="3steps"', code)]).stdout.strip()
