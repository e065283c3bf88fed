"""Each export in its real runtime."""

import json
import math
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import ctranslate2
import httpx
import pytest
import sentencepiece
import torch
from support import sentences, toy_pairs, train_here, wait_until, write_lines, write_pairs
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast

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
    run = trained(arch)
    file = tmp_path / "model.gguf"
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
    tokenizer = AutoTokenizer.from_pretrained(chatter / "model")
    messages = [{"role": "user", "content": "Say cat"}]
    wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (
        llama_ids(file, tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)) == wanted
    )
    for options in ([], ["--jinja"]):
        reply = llama_cpp("completion", file, "Say cat", *options, "-st", "--temp", 0, "-t", 1, "--no-display-prompt")
        assert reply.replace("[end of text]", "").strip() == "The cat."
    assert lmkiln.generate(file, "Say cat", greedy=True) == "The cat."


@needs_llama_cpp
def test_four_bits_come_from_llama_cpps_quantizer(kiln, trained, monkeypatch):
    run = trained("qwen3", **{"model.width": 256})
    results = [lmkiln.export(run, to="gguf", quantize=x, out=kiln.folder / f"{x}.gguf") for x in ("f16", "Q4_K_M")]
    assert results[1]["bytes"] < 0.45 * results[0]["bytes"] and results[1]["error"] > results[0]["error"]
    found = llama_cpp("completion", kiln.folder / "Q4_K_M.gguf", PROMPTS[0], "-n", 7, "--temp", 0, "-t", 1)
    assert found.strip() == lmkiln.generate(run, PROMPTS[0], greedy=True, max_new_tokens=7).strip()
    monkeypatch.setenv("PATH", "")
    assert (
        "llama-quantize"
        in kiln.here("export", run, "--to", "gguf", "--quantize", "q4_0", "--out", "x", status=2).stderr
    )


def test_a_modelfile_that_the_user_changed_is_kept(tmp_path, trained):
    for _ in range(2):
        file = Path(lmkiln.export(trained("qwen3"), to="gguf", out=tmp_path / "a.gguf")["modelfile"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.Modelfile", "a.gguf"]
    file.write_bytes(changed := file.read_bytes() + b"SYSTEM Be brief.\n")
    lmkiln.export(trained("qwen3"), to="gguf", out=tmp_path / "a.gguf")
    assert (tmp_path / "a.Modelfile.saved").read_bytes() == changed != file.read_bytes()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_writes_the_prompt_that_the_model_was_trained_on(tmp_path, chatter):
    modelfile = lmkiln.export(chatter, to="gguf", out=tmp_path / "my model.gguf")["modelfile"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{free.getsockname()[1]}"
    settings = {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "PATH": os.environ["PATH"]}
    tokenizer = AutoTokenizer.from_pretrained(chatter / "model")
    turns = [("system", 'Say "it".'), ("user", "Say owl"), ("assistant", "The owl."), ("user", "Again")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with subprocess.Popen(["ollama", "serve"], env=settings, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: not subprocess.run(["ollama", "list"], env=settings, capture_output=True).returncode)
            subprocess.run(["ollama", "create", "mine", "-f", modelfile], env=settings, check=True, capture_output=True)
            for asked in (messages, messages[1:]):
                body = {"model": "mine", "messages": asked, "stream": False}
                body["options"] = {"temperature": 0, "num_predict": 20, "num_thread": 1}
                answer = httpx.post(f"{address}/api/chat", json=body, timeout=120, trust_env=False).json()
                wanted = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
                assert answer["prompt_eval_count"] == len(wanted)
            assert answer["message"]["content"] == "The owl."
        finally:
            server.terminate()


@pytest.mark.parametrize(("kind", "tolerance"), [("fp32", 1e-4), ("int8", 0.05)])
def test_onnx_runtime_gives_a_classifiers_probabilities(kiln, classifier, kind, tolerance):
    import onnxruntime

    kiln.here("export", classifier, "--to", "onnx", "--quantize", kind, "--out", "onnx")
    texts = [*sentences(5, seed=8), "The owl"]
    inputs = AutoTokenizer.from_pretrained(kiln.folder / "onnx")(texts, padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession(kiln.folder / "onnx/model.onnx")
    (logits,) = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    wanted = lmkiln.predict(classifier, texts, probabilities=True)
    for row, each in zip(torch.tensor(logits).softmax(1).tolist(), wanted, strict=True):
        assert row == pytest.approx(list(each["probabilities"].values()), abs=tolerance)
    assert lmkiln.load(kiln.folder / "onnx").predict(texts) == [each["label"] for each in wanted]
    assert "is an export" in kiln.here("export", "onnx", "--to", "onnx", "--out", "again", status=2).stderr


def random_llama(folder, tokenizer, **settings):
    """With weights large enough for positions to decide the text."""
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(**shape, vocab_size=len(tokenizer), num_key_value_heads=1, initializer_range=0.3, **settings)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def llama_cpp_perplexity(file, text):
    """Of the second half of the first 64 tokens."""
    return float(re.search(r"\[1\]([\d.]+)", llama_cpp("perplexity", file, text, "-c", 64, "-b", 64, "-t", 1))[1])


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model with Llama 2's settings."""
    folder = tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences(200), *LINES[:2] * 20]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return folder


@needs_llama_cpp
@pytest.mark.parametrize(
    "rope",
    [
        {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
        {"rope_type": "linear"},
    ],
)
def test_llama_cpp_scales_rotary_positions_as_the_model_does(tmp_path, pieces, rope):
    tokenizer = LlamaTokenizer.from_pretrained(pieces, add_bos_token=True)
    text = " ".join(sentences(30))
    scaled = random_llama(tmp_path / "scaled", tokenizer, rope_parameters=rope | {"factor": 8.0, "rope_theta": 5e5})
    plain = random_llama(tmp_path / "plain", tokenizer, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    lmkiln.export(scaled, to="gguf", quantize="f32", out=tmp_path / "model.gguf")
    found = math.log(llama_cpp_perplexity(tmp_path / "model.gguf", text))

    ids = torch.tensor([tokenizer.encode(text)[:64]])
    labels = ids.masked_fill(torch.arange(64) <= 32, -100)
    wanted, unscaled = (LlamaForCausalLM.from_pretrained(x)(ids, labels=labels).loss.item() for x in (scaled, plain))
    assert abs(found - wanted) < 0.005 and abs(found - unscaled) > 0.02


@needs_llama_cpp
@pytest.mark.parametrize("legacy", [False, True])
def test_llama_cpp_splits_text_as_sentencepiece_does(tmp_path, pieces, legacy):
    tokenizer = LlamaTokenizer.from_pretrained(pieces, add_bos_token=True)
    file = tmp_path / "model.gguf"
    if legacy:  # As transformers 4 wrote it.
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    lmkiln.export(random_llama(tmp_path / "model", tokenizer), to="gguf", out=file)
    original = sentencepiece.SentencePieceProcessor(str(pieces / "tokenizer.model"))
    for text in (ODD_TEXT, " ".join(sentences(5, seed=9) + LINES)):
        assert llama_ids(file, text) == tokenizer.encode(text) == original.encode(text, add_bos=True)

    tokenizer.chat_template = "{% for x in messages %}{{ '<s>' + x['content'] + '</s>' }}{% endfor %}"
    lmkiln.export(random_llama(tmp_path / "chat", tokenizer), to="gguf", out=file)
    chat = "<s>The cat</s><s>the owl</s>"
    assert llama_ids(file, chat, "--no-bos") == tokenizer.encode(chat, add_special_tokens=False)


def test_scaling_that_llama_cpp_would_get_wrong_is_refused(tmp_path, pieces):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = random_llama(tmp_path / "model", LlamaTokenizer.from_pretrained(pieces), rope_parameters=rope)
    with pytest.raises(lmkiln.InputError, match="dynamic scaling"):
        lmkiln.export(model, to="gguf", out=tmp_path / "model.gguf")


@pytest.mark.parametrize("has_cublas", [False, True])
@pytest.mark.parametrize("kind", ["Generator", "Translator"])
def test_ctranslate2_takes_a_gpu_only_if_it_works(kiln, trained, translator, monkeypatch, kind, has_cublas):
    """The pretended GPU fails as the real one does without cuBLAS: not in loading, but at the first product."""
    model = trained("qwen3") if kind == "Generator" else translator
    lmkiln.export(model, to="ctranslate2", out=kiln.folder / "fast")
    command = ["generate", "fast", "--prompt", "The cat sees the dog at night.", "--greedy", "--max-new-tokens", "7"]
    command += ["--target-language", "de"] * (kind == "Translator")
    wanted = kiln.here(*command, "--device", "cpu").stdout
    real = getattr(ctranslate2, kind)
    devices = []

    def fail(*_):
        raise RuntimeError("Library libcublas.so.12 is not found or cannot be loaded")

    def start(folder, device, **named):
        devices.append(device)
        return real(folder, "cpu", **named) if has_cublas or device == "cpu" else SimpleNamespace(score_batch=fail)

    monkeypatch.setattr(ctranslate2, kind, start)
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 1)
    ran = kiln.here(*command)
    assert ran.stdout == wanted and devices == (["cuda"] if has_cublas else ["cuda", "cpu"])
    assert ("Running on the CPU" in ran.stderr) != has_cublas
    if not has_cublas:
        assert "libcublas.so.12" in kiln.here(*command, "--device", "cuda", status=2).stderr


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
    fast = kiln.folder / "fast"
    test = toy_pairs(7, seed=5)
    lmkiln.export(translator, to="ctranslate2", quantize=kind, out=fast)
    for language in ("de", "fr"):
        assert lmkiln.generate(fast, ["", *test["en"]], target_language=language) == ["", *test[language]]
    best, wanted = (lmkiln.generate(x, test["en"][0], target_language="de", n_best=2) for x in (fast, translator))
    assert best["texts"][0] == wanted["texts"][0] and best["scores"][0] > best["scores"][1]


@pytest.mark.parametrize("arch", ["bart", "t5"])
def test_ctranslate2_translates_as_other_families_do(tmp_path, arch):
    files = write_pairs(tmp_path, "train", 300)
    test = toy_pairs(7, seed=5)["en"]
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
        (reference, {"to": "onnx"}, "It can go --to gguf or --to ctranslate2"),
        (reference, {"to": "gguf", "quantize": "int8"}, "It has: f16, q8_0"),
        (reference, {"to": "ctranslate2", "out": reference}, "not an earlier ctranslate2 export"),
    ]:
        with pytest.raises(lmkiln.InputError, match=told):
            lmkiln.export(model, **{"out": kiln.folder / "x"} | options)
