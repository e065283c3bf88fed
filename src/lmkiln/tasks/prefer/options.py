"""The options that only `train prefer` has."""

from lmkiln.config.options import TrainOptions
from lmkiln.config.values import Positive, option

USUAL_BETA = 0.1  # As in the DPO paper, and in TRL.


class PreferOptions(TrainOptions):
    beta: Positive = option(USUAL_BETA, "DPO's beta. A higher one keeps the model nearer to --base.")
    chat: bool | None = option(
        None, "Put prompts that are plain text through the chat template. By default, unless --base has none."
    )
