import pytest
from support import CLASSIFY, ENCODER, reviews, write_lines


@pytest.fixture(scope="session")
def encoder(made_once, text):
    return made_once("encoder", lambda kiln: kiln("train", "masked", text, *ENCODER)) / "run"


@pytest.fixture(scope="session")
def classifier(made_once, encoder):
    def make(kiln):
        write_lines(kiln.folder / "train.csv", reviews(400))
        kiln("train", "classify", "train.csv", "--base", encoder, *CLASSIFY)

    return made_once("classifier", make) / "run"
