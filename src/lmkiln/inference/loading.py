"""A model and its tokenizer, ready to use on a device."""

import torch

from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.tokenizer_making import named_tokenizer
from lmkiln.data.tokenizer_training import Role
from lmkiln.devices.selection import choose_device
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.exported import Facts
from lmkiln.models.building import Model, are_finite, load_model, quiet_transformers, ruined
from lmkiln.models.configs import base_config, context_of, read_config, role_of
from lmkiln.snapshots import local_folder


def role_at(place: str) -> Role:
    if facts := Facts.at(place):
        return facts.role
    config = read_config(local_folder(place, Reporter(), weights=False))
    if role := role_of(config):
        return role
    raise InputError(
        f"{place} is a {config.model_type} model. lmkiln runs decoders, encoders, classifiers and encoder-decoders."
    )


def load(place: str, role: Role, device: str, reporter: Reporter) -> tuple[Model, TextTokenizer]:
    if Facts.at(place):
        raise InputError(f"{place} is an export, which can generate. For this, use the model that it was made from.")
    name, _ = choose_device(device)
    with quiet_transformers():
        folder = local_folder(place, reporter, weights=False)
        config = base_config(folder, role)
        tokenizer = named_tokenizer(folder, reporter, role)
        if tokenizer.size > config.vocab_size:
            raise InputError(
                f"The tokenizer in {place} has {tokenizer.size} tokens, but its model has room for only "
                f"{config.vocab_size}. They don't belong together."
            )
        folder = local_folder(place, reporter, weights=True)
        reporter.phase("loading the model")
        model, new = load_model(folder, config, role)
        if new:
            raise InputError(f"The weights in {place} lack its classifier's head. Train it: lmkiln train classify")
        model.to(name).eval()
        if not _gives_numbers(model, role):
            raise ruined(place, "gives NaN or infinite outputs")
        return model, tokenizer


@torch.no_grad()
def _gives_numbers(model: Model, role: Role) -> bool:
    """Weights can be finite, and still so large that every output overflows."""
    ids = torch.arange(min(8, context_of(model.config)), device=model.device)[None] % model.config.vocab_size
    sides = {"decoder_input_ids": ids} if role == "seq2seq" else {}
    # A model may rule a token out with minus infinity, so only the likeliest are looked at.
    return are_finite([model(input_ids=ids, **sides).logits.amax(-1)])
