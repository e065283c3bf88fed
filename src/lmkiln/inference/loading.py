"""A model and its tokenizer, ready to use on a device."""

from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.tokenizer_making import named_tokenizer
from lmkiln.devices.selection import choose_device
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.models.building import Model, base_config, load_model, quiet_transformers


def load(place: str, device: str, reporter: Reporter) -> tuple[Model, TextTokenizer]:
    name, _ = choose_device(device)
    with quiet_transformers():
        config = base_config(place)
        tokenizer = named_tokenizer(place, reporter)
        if tokenizer.size > config.vocab_size:
            raise InputError(
                f"The tokenizer in {place} has {tokenizer.size} tokens, but its model has room for only "
                f"{config.vocab_size}. They don't belong together."
            )
        reporter.phase("loading the model")
        return load_model(place, config).to(name).eval(), tokenizer
