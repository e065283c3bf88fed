"""Finds the tokens of a batch whose states a decoder really has to compute.

Documents that begin alike, such as conversations with one system prompt, have the same states as far as they agree.
And no loss depends on what follows a document's last target, such as padding.
"""

from typing import NamedTuple

import numpy as np

from lmkiln.data.batching.batch import NO_TARGET, Batch


class SharedTokens(NamedTuple):
    """Both hold places in the flattened batch's order."""

    computed: np.ndarray  # The places of the tokens that are computed.
    sources: np.ndarray  # For every place, which of those stands for it. Where none is needed, it is the first.


def shared_tokens(batch: Batch) -> SharedTokens:
    ids = batch.input_ids.ravel().tolist()
    has_target = batch.labels.ravel() != NO_TARGET
    firsts = np.flatnonzero(batch.starts == np.arange(batch.starts.shape[1])).tolist()
    computed: list[int] = []
    sources = [0] * len(ids)
    following: dict[tuple[int, int], int] = {}  # From a computed token and the next id, to the next computed token.
    for first, end in zip(firsts, [*firsts[1:], len(ids)], strict=True):
        needed = np.flatnonzero(has_target[first:end]).max(initial=-1) + 1
        source = -1
        for place in range(first, first + needed):
            source = following.setdefault((source, ids[place]), len(computed))
            if source == len(computed):
                computed.append(place)
            sources[place] = source
    return SharedTokens(np.array(computed or [0]), np.array(sources))
