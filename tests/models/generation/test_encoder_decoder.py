"""Our shortcuts in decoding give stock transformers' outputs."""

from types import SimpleNamespace

import pytest
import torch

from lmkiln.config.commands import DecodingOptions
from lmkiln.config.plan import Shape
from lmkiln.data.tokenizers.frames import Frame
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.generation.encoder_decoder import translate_ids
from lmkiln.tasks.kinds import ENCODER_DECODER


@pytest.mark.parametrize("arch", ["mbart", "bart", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_batch_gives_what_stock_generate_gives_for_each_alone(arch, beams):
    sizes = {"layers": 2, "decoder_layers": 2, "width": 32, "heads": 2, "mlp": 32, "context": 64, "vocab_size": 12}
    config = new_config(Shape(arch=arch, **sizes, parameters=0), None, {}, ENCODER_DECODER)
    model = new_model(config, tuned=False, seed=0, kind=ENCODER_DECODER).eval().double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    sources = [torch.randint(2, 12, (1 + number % 5,)).tolist() for number in range(12)]
    tokenizer = SimpleNamespace(size=11, pad_id=1, end_id=2)
    frame = Frame(before=[], after=[], prompt=[2, 3])
    found = [best[0][0] for best in translate_ids(model, tokenizer, frame, sources, DecodingOptions(beams=beams))]
    settings = {"num_beams": beams, "eos_token_id": 2, "forced_eos_token_id": 2, "suppress_tokens": [1, 11]}
    settings |= {"decoder_input_ids": torch.tensor([[2, 3]]), "decoder_start_token_id": 2}
    for source, ids in zip(sources, found, strict=True):
        stock = model.generate(torch.tensor([source]), max_new_tokens=3 * len(source) + 11, **settings)
        assert ids == stock[0, 2:-1].tolist()
    assert len(set(map(len, found))) > 1
