"""How well a model tells chosen replies from rejected ones. Each array has a pair's two replies in turn."""

import numpy as np

from lmkiln.tasks.base import Metrics

_TIE = 1e-5  # A difference this small is rounding.


def reward_metrics(rewards: np.ndarray) -> Metrics:
    return {
        "accuracy": _share_of_wins(rewards),
        "chosen_reward": float(rewards[::2].mean()),
        "rejected_reward": float(rewards[1::2].mean()),
    }


def likelihood_metrics(log_probabilities: np.ndarray) -> Metrics:
    """These need no reference model."""
    return {"chosen_likelier": _share_of_wins(log_probabilities)}


def _share_of_wins(values: np.ndarray) -> float:
    """Returns how often the chosen reply has the higher value. A tie counts as half."""
    margins = values[::2] - values[1::2]
    return float(np.where(np.abs(margins) < _TIE, 0.5, margins > 0).mean())
