import pytest

from lmkiln.data.tokenizers.controls import NAMES, unpacked
from lmkiln.tasks.seq2seq.treebank import detokenize
from lmkiln.tasks.simplify.measures import Measurer, installed_parser


def measured(source, target, language="en", parser=None):
    names = NAMES if parser else NAMES[:3]
    return unpacked(Measurer(names, language, parser)([(source, target)])[0], names)


def test_length_and_levenshtein_follow_their_definitions():
    assert measured("aaaaabbbbb", "aaaaa") | {"word_rank": 1} == {"length": 0.5, "levenshtein": 1, "word_rank": 1}
    assert measured("aaaaabbbbb", "aaaaabbccc")["levenshtein"] == 0.7
    assert measured("ab", "ab" * 9)["length"] == 2 and measured("of the", "house")["word_rank"] == 0


@pytest.mark.parametrize(
    ("language", "rare", "common"),
    [
        ("en", "The feline perambulated.", "The cat walked."),
        ("fr", "Le félin déambulait.", "Le chat mange."),
        ("es", "El felino deambulaba.", "El gato come."),
        ("pt", "O felino perambulava.", "O gato come."),
    ],
)
def test_commoner_words_have_a_lower_rank(language, rare, common):
    assert measured(rare, common, language)["word_rank"] < 0.9 < 1.1 < measured(common, rare, language)["word_rank"]


def test_depth_is_that_of_the_deepest_tree():
    if not (parser := installed_parser("en")):
        pytest.skip("needs a spaCy pipeline for English")
    assert measured("Dogs sleep in houses.", "Dogs sleep. Cats eat.", parser=parser)["depth"] == 0.5


@pytest.mark.parametrize(
    ("tokenised", "written"),
    [
        ("It is 2 -- 9 cm -LRB- about 3 % -RRB- , he said . Really ?", "It is 2–9 cm (about 3%), he said. Really?"),
        ("`` I do n't know , '' said the boys ' aunt 's cook .", "\"I don't know,\" said the boys' aunt's cook."),
        ("It cost $ 1\\/2 -lrb- ` cheap ' -rrb- .", "It cost $1/2 ('cheap')."),
        ("Plain text (as written), with .5 and 'quotes', stays.",) * 2,
    ],
)
def test_treebank_tokenisation_is_undone(tokenised, written):
    assert detokenize(tokenised) == written
