"""Fill in the middle (Bavarian et al. 2022): half of the rows are reordered as prefix, suffix, middle.

lmkiln train examples/fill_in_the_middle.py:FillInTheMiddle books/ --budget 5min
"""

import numpy as np
import torch

import lmkiln


class FillInTheMiddle(lmkiln.Task):
    special_tokens = ("<|prefix|>", "<|suffix|>", "<|middle|>")
    added_tokens = 4

    def prompt(self, prefix, suffix):
        before, after, between = map(self.token_id, self.special_tokens)
        return [before, *prefix, after, *suffix, between]

    def rows(self, blocks, keys, length):
        rows = []
        for block, key in zip(blocks, keys, strict=True):
            random, ids = np.random.default_rng(key), block.tolist()
            if random.random() < 0.5:
                start, end = sorted(random.integers(0, len(ids) + 1, 2))
                ids = [*self.prompt(ids[:start], ids[end:]), *ids[start:end], self.end_id]
            rows.append(ids)
        return lmkiln.Batch.of([ids[:-1] for ids in rows], [ids[1:] for ids in rows])

    def sample(self, model):
        prefix, suffix = "The cat", " in the garden."
        ids = torch.tensor([self.prompt(self.encode(prefix), self.encode(suffix))], device=model.device)
        output = model.generate(ids, max_new_tokens=16, do_sample=False, eos_token_id=self.end_id)
        return f"{prefix}[{self.decode(output[0, ids.shape[1] :].tolist())}]{suffix}"
