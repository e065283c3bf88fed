import pytest

from lmkiln.config.plan import Setup
from lmkiln.devices.device import Device
from lmkiln.models.forward.trial_model import tiny_encoder_decoder
from lmkiln.models.kernels.reference import TorchKernels
from lmkiln.planning.device_check import Probe, WrongNumbers
from lmkiln.tasks.kinds import ENCODER_DECODER


def test_a_translator_is_checked_with_its_own_attention(monkeypatch):
    probe = Probe(tiny_encoder_decoder(ENCODER_DECODER))
    probe.check(Device("cpu"), Setup())
    attend = TorchKernels.padded_attention

    def ignoring_padding(kernels, own, other, real, heads, causal):
        return attend(kernels, own, other, None, heads, causal)

    monkeypatch.setattr(TorchKernels, "padded_attention", ignoring_padding)
    with pytest.raises(WrongNumbers):
        probe.check(Device("cpu"), Setup())
