import json

import pytest
from support import sentences, train_here, write_lines


@pytest.fixture(scope="session")
def tiny_chat_models(made_once, chatter):
    """Returns a folder with a random Llama and a random GPT-2, whose template goes on after a reply's end token."""

    def make(kiln):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(chatter / "model")
        tokenizer.chat_template = tokenizer.chat_template.replace("'<|end|>'", "'<|end|>\\n'")
        common = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
        common |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "initializer_range": 0.1}
        transformers.set_seed(0)
        for config in (
            transformers.LlamaConfig(**common, intermediate_size=64, num_key_value_heads=1),
            transformers.GPT2Config(**common, n_positions=128),
        ):
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(kiln.folder / config.model_type)
            tokenizer.save_pretrained(kiln.folder / config.model_type)

    return made_once("tiny-chat-models", make)


@pytest.fixture(scope="session")
def preferences(made_once):
    """Returns a folder with train.jsonl and valid.jsonl, in which the polite reply is chosen."""

    def rows(count, seed):
        for number, line in enumerate(sentences(count, seed)):
            animal = line.split()[2]
            rejected = f"The {animal}{', of course' * (number % 3)}!"
            yield json.dumps({"prompt": line, "chosen": f"The {animal}, please.", "rejected": rejected})

    def make(kiln):
        write_lines(kiln.folder / "train.jsonl", rows(24, 0))
        write_lines(kiln.folder / "valid.jsonl", rows(6, 9))

    return made_once("preferences", make)


@pytest.fixture(scope="session")
def preferring(preferences, tiny_chat_models):
    """`preferring(out, **options)` trains on those pairs, and returns the run's folder."""

    def train(out, **options):
        usual = {"base": tiny_chat_models / "llama", "valid": preferences / "valid.jsonl", "batch_tokens": 400}
        usual |= {"budget": "12steps", "checkpoint_every": "3steps", "keep_checkpoints": 9, "device": "cpu"}
        return train_here("prefer", preferences / "train.jsonl", out=out, **usual | options)

    return train
