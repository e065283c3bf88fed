import numpy as np
import pytest
from support import sentences

from lmkiln.data.batching.batch import NO_TARGET
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.data.tokenizers.trainer import train_tokenizer
from lmkiln.tasks.kinds import ENCODER
from lmkiln.tasks.masked.masks import Masker

TEXT = " ".join(sentences(400))


@pytest.fixture(scope="module", params=["bpe", "wordpiece", "unigram"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    size = 70 if request.param == "wordpiece" else 270
    train_tokenizer([TEXT], size, ENCODER.tokenizer, request.param, False, folder)
    return TextTokenizer(folder)


def masked(tokenizer, ids, key=0, **settings):
    return Masker(tokenizer, **settings).packed([np.array(ids)], [(key,)], len(ids))


def test_the_rate_and_the_split_are_kept_and_special_tokens_are_left_alone(tokenizer):
    ids = np.array(tokenizer.ids([TEXT])[0])
    ids[::10] = tokenizer.end_id
    batch = masked(tokenizer, ids, rate=0.4, split=(0.8, 0.1))
    inputs = batch.input_ids[0]
    chosen = batch.labels[0] != NO_TARGET
    assert chosen.mean() == pytest.approx(0.36, abs=0.02) and not chosen[::10].any()
    assert (batch.labels[0, chosen] == ids[chosen]).all() and (inputs[~chosen] == ids[~chosen]).all()
    is_mask = inputs[chosen] == tokenizer.mask_id
    assert is_mask.mean() == pytest.approx(0.8, abs=0.03)
    assert (inputs[chosen] == ids[chosen]).mean() == pytest.approx(0.1, abs=0.03)
    assert not np.isin(inputs[chosen][~is_mask], tokenizer.special_ids).any()


def test_whole_words_are_masked_together(tokenizer):
    words = tokenizer.ids([" " + word for word in TEXT.replace(".", "").replace(":", "").split() if word.isalpha()])
    assert max(map(len, words)) > 2
    chosen = masked(tokenizer, np.concatenate(words), rate=0.3, whole_word=True).labels[0] != NO_TARGET
    by_word = np.split(chosen, np.cumsum([len(word) for word in words])[:-1])
    # A token that is only a space belongs to no word.
    letters = [
        part[[bool(tokenizer.decode([x]).strip()) for x in word]] for part, word in zip(by_word, words, strict=True)
    ]
    assert all(part.all() or not part.any() for part in letters)
    firsts = np.array([part[0] for part in letters])
    assert firsts.mean() == pytest.approx(0.3, abs=0.04) and (firsts[1:] & firsts[:-1]).mean() < 0.15


def test_a_rows_masks_depend_on_its_key_and_not_on_its_batch(tokenizer):
    short, long = tokenizer.ids([TEXT[:200], TEXT[:900]])
    masker = Masker(tokenizer, 0.3)
    alone = masker.one_a_row([short], [(1,)], 999)
    together = masker.one_a_row([long, short], [(2,), (1,)], 999)
    assert (together.labels[1, : len(short)] == alone.labels[0]).all()
    assert (masker.one_a_row([short], [(3,)], 999).labels != alone.labels).any()


def test_training_a_tokenizer_again_gives_the_same_ids(tokenizer, tmp_path, request):
    kind = request.node.callspec.params["tokenizer"]
    train_tokenizer([TEXT], 70 if kind == "wordpiece" else 270, ENCODER.tokenizer, kind, False, tmp_path)
    assert TextTokenizer(tmp_path).vocabulary() == tokenizer.vocabulary()
