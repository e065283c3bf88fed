"""The tutorials' own commands and code, in order, with a small base and budget."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from documents import pdf_of_lines
from support import ROOT, posix_only, reviews, sentences, write_lines


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / name).read_text(encoding="utf-8"), re.S)


def commands(name):
    lines = "".join(blocks(name, "sh")).splitlines()
    return [shlex.split(line) for line in lines if not line.startswith("pip ")]


def output_of(command, kiln):
    options = {"cwd": kiln.folder, "env": kiln.environment, "stdin": subprocess.DEVNULL, "timeout": 120}
    return subprocess.run(command, check=True, capture_output=True, **options).stdout.decode(errors="replace")


@posix_only
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_from_a_csv_file_to_a_served_classifier(kiln, encoder, serve):
    write_lines(kiln.folder / "reviews.csv", reviews(300))
    code = "".join(blocks("tutorial-classifier.md", "python"))
    code = re.sub(r'base = ".*"', lambda _: f"base = {str(encoder)!r}", code).replace('"30s"', '"40steps"')
    assert float(kiln(program=["-c", code]).stdout.split()[0]) > 0.9
    export, serving, request = commands("tutorial-classifier.md")
    kiln.here(*export[1:])
    assert serving[:2] == ["lmkiln", "serve"]
    server = serve(*serving[2:])
    answer = output_of([word.replace("http://127.0.0.1:8000", server.url) for word in request], kiln)
    assert json.loads(answer)["outputs"] in [
        [first, second] for first in ("day", "night") for second in ("day", "night")
    ]


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_from_a_folder_of_pdfs_to_llama_cpp(kiln, reference):
    (kiln.folder / "papers").mkdir()
    for number in range(3):
        (kiln.folder / f"papers/{number}.pdf").write_bytes(pdf_of_lines(sentences(100, number)))
    records, train, generate, export, completion = commands("tutorial-documents.md")
    assert kiln.here(*records[1:]).rows[0] == {"text": sentences(100)[0]}
    assert "Before" in kiln.here(*train[1:], "--base", reference, "--budget", "30steps").stdout
    assert kiln.here(*generate[1:]).stdout.startswith("The results show")
    assert "papers.Modelfile" in kiln.here(*export[1:]).stdout
    # On a busy machine, llama-completion can exit before its logging thread has written the text.
    assert any(re.search(r"The results show\s*\S", output_of([*completion, "-t", "1"], kiln)) for _ in range(20))
