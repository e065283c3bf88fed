"""Each export in its real runtime."""

import json
import shutil
import subprocess

import pytest
from support import sentences, toy_pairs, train_here, write_lines, write_pairs
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import lmkiln

LINES = ["Le café est très naïf, à côté du château.", "नमस्ते दुनिया, यह एक वाक्य है।", "東京は大きい 2024 年の都市です。"]
PROMPTS = ["Le café", "नमस्ते", "東京は大きい"]
ODD_TEXT = "It's  Ünïcödé's 12345\n\n\ttab é नमस्ते, Việt Nam 😀 <|endoftext|> "
SMALL = {
    "model.layers": 2,
    "model.width": 64,
    "model.heads": 2,
    "data.length": 64,
    "batch_tokens": 256,
    "budget": "120steps",
}
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")


@pytest.fixture(scope="session")
def trained(made_once):
    def model_of(arch, **options):
        def make(kiln):
            text = write_lines(kiln.folder / "text.txt", [x for line in sentences(150) for x in (line, *LINES)])
            train_here("causal", text, **SMALL | options, model={"arch": arch}, out=kiln.folder / "run")

        return made_once("-".join(["exported", arch, *options]), make) / "run"

    return model_of


def llama_cpp(program, file, text, *options):
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    command = [f"llama-{program}", "-m", file, "-f", prompt, "--no-escape", *map(str, options)]
    for _ in range(50):  # On a busy machine, llama-completion can exit before its logging thread has written the text.
        ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
        if program != "completion" or b"total time" in ran.stderr:
            break
    return ran.stdout.decode(errors="replace")


def llama_ids(file, text, *options):
    return json.loads(llama_cpp("tokenize", file, text, "--ids", *options))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("arch", "kind"), [("qwen3", "f16"), ("qwen3", "q8_0"), ("llama", "f16"), ("qwen2", "f32"), ("gpt2", "q8_0")]
)
def test_llama_cpp_gives_the_same_ids_and_greedy_text(tmp_path, trained, arch, kind):
    run, file = trained(arch), tmp_path / "model.gguf"
    lmkiln.export(run, to="gguf", quantize=kind, out=file)
    tokenizer = Tokenizer.from_file(str(run / "model/tokenizer.json"))
    for text in (ODD_TEXT, *LINES):
        assert llama_ids(file, text) == tokenizer.encode(text).ids
    for prompt in PROMPTS:
        found = llama_cpp("completion", file, prompt, "-n", 7, "--temp", 0, "-t", 1, "-no-cnv")
        assert found.strip() == lmkiln.generate(run, prompt, greedy=True, max_new_tokens=7).strip()


@needs_llama_cpp
def test_a_byte_tokenizer_and_a_chat_template_carry_over(tmp_path, trained, chatter):
    lmkiln.export(trained("qwen3", tokenizer="bytes"), to="gguf", out=tmp_path / "bytes.gguf")
    assert len(llama_ids(tmp_path / "bytes.gguf", LINES[1])) == len(LINES[1].encode())
    lmkiln.export(chatter, to="gguf", out=(file := tmp_path / "chat.gguf"))
    tokenizer, messages = AutoTokenizer.from_pretrained(chatter / "model"), [{"role": "user", "content": "Say cat"}]
    wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (
        llama_ids(file, tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)) == wanted
    )
    reply = llama_cpp(
        "completion", file, "Say cat", "--jinja", "-cnv", "-st", "-n", 30, "--temp", 0, "-t", 1, "--no-display-prompt"
    )
    assert reply.replace("[end of text]", "").strip() == lmkiln.generate(chatter, "Say cat", greedy=True)


@pytest.mark.parametrize(("arch", "kind"), [("qwen3", "f32"), ("qwen3", "int8"), ("gpt2", "f16")])
def test_ctranslate2_continues_as_the_model_does(tmp_path, trained, arch, kind):
    run = trained(arch)
    lmkiln.export(run, to="ctranslate2", quantize=kind, out=tmp_path / "fast")
    fast, slow = (lmkiln.generate(x, PROMPTS, greedy=True, max_new_tokens=7) for x in (tmp_path / "fast", run))
    assert fast == slow


def test_int8_does_not_overflow_on_a_cpu_without_vnni(kiln, trained):
    environment = {"CT2_USE_MKL": "0", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    kiln("export", trained("qwen3"), "--to", "ctranslate2", "--quantize", "int8", "--out", "fast", **environment)
    assert (kiln.folder / "fast" / "model.bin").exists()


@pytest.mark.parametrize("kind", ["f32", "int8"])
def test_ctranslate2_translates_into_each_language(kiln, translator, kind):
    fast, test = kiln.folder / "fast", toy_pairs(7, seed=5)
    lmkiln.export(translator, to="ctranslate2", quantize=kind, out=fast)
    for language in ("de", "fr"):
        assert lmkiln.generate(fast, ["", *test["en"]], target_language=language) == ["", *test[language]]
    best, wanted = (lmkiln.generate(x, test["en"][0], target_language="de", n_best=2) for x in (fast, translator))
    assert best["texts"][0] == wanted["texts"][0] and best["scores"][0] > best["scores"][1]


@pytest.mark.parametrize("arch", ["bart", "t5"])
def test_ctranslate2_translates_as_other_families_do(tmp_path, arch):
    files, test = write_pairs(tmp_path, "train", 300), toy_pairs(7, seed=5)["en"]
    shape = {"arch": arch, "layers": 1, "width": 64}
    options = {"source": files["en"], "target": files["de"], "batch_tokens": 512, "budget": "60steps"}
    run = train_here("seq2seq", **options, model=shape, out=tmp_path / "run")
    lmkiln.export(run, to="ctranslate2", out=tmp_path / "fast")
    fast, slow = (lmkiln.generate(x, test, greedy=True, max_new_tokens=12) for x in (tmp_path / "fast", run))
    assert fast == slow and all(fast)


def test_an_export_that_would_give_wrong_text_is_not_published(tmp_path, trained):
    """CTranslate2 takes every Qwen3's activation for SiLU."""
    folder = shutil.copytree(trained("qwen3") / "model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_act": "tanh"}), encoding="utf-8")
    with pytest.raises(lmkiln.LmkilnError, match="other probabilities"):
        lmkiln.export(folder, to="ctranslate2", out=tmp_path / "fast")
    with pytest.raises(lmkiln.LmkilnError, match="Try --quantize f32"):
        lmkiln.export(folder, to="ctranslate2", out=tmp_path / "fast", quantize="int8")
    with pytest.raises(lmkiln.InputError, match="tanh activation"):
        lmkiln.export(folder, to="gguf", out=tmp_path / "fast")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_format_that_cannot_hold_the_model_names_those_that_can(kiln, translator, encoder, reference):
    assert "It can go --to ctranslate2" in kiln.refusal("export", translator, "--to", "gguf", "--out", "x")
    for model, options, told in [
        (encoder, {"to": "ctranslate2"}, "No other format can"),
        (reference, {"to": "gguf", "quantize": "int8"}, "It has: f16, q8_0"),
        (reference, {"to": "ctranslate2", "out": reference}, "not an earlier ctranslate2 export"),
    ]:
        with pytest.raises(lmkiln.InputError, match=told):
            lmkiln.export(model, **{"out": kiln.folder / "x"} | options)
