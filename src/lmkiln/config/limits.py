"""The limit on each size that a user controls. docs/limits.md gives the same numbers, and a test compares the two."""

from pydantic import AfterValidator

# Data, as it is read.
MAX_ROW_CHARACTERS = 64_000_000
MAX_COLUMNS = 100_000
MAX_ROW_LINES = 2_000_000
MAX_JSON_VALUES = 5_000_000
MAX_NESTING = 200
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 100_000_000  # Up to here, a compressed file may expand by any factor.
MAX_DOCUMENT_BYTES = 100_000_000
MAX_SHEET_CELLS = 50_000_000

# Examples.
MAX_TEXT_CHARACTERS = 100_000
MAX_DOCUMENT_CHARACTERS = 1_000_000
MAX_TURNS = 100_000
MAX_CLASSES = 10_000
MAX_ENDINGS = 1_000

# Models and their training.
MAX_PARAMETERS = 10**13
MAX_LAYERS = 256
MAX_WIDTH = 32_768
MAX_HEADS = 512
MAX_CONTEXT = 2**24
MAX_VOCABULARY = 2**20
MAX_LORA_RANK = 4_096
MAX_BATCH_TOKENS = 2**28
MAX_PROCESSES = 256
MAX_RATE = 1e30  # An update with a far larger one doesn't fit a 32-bit float.

# Generating.
MAX_NEW_TOKENS = 1_000_000
MAX_BEAMS = 1_024
MAX_BATCH_SIZE = 65_536
MAX_NGRAM = 1_000
MAX_TEMPERATURE = 1_000
MAX_LENGTH_PENALTY = 10

# Serving, and sweeps.
MAX_REQUEST_INPUTS = 2_048
MAX_REQUEST_BEAMS = 16
MAX_SWEEP_RUNS = 1_000

# Every other count or amount. It fits a 64-bit integer.
MAX_NUMBER = 10**18


def at_most(limit: float) -> AfterValidator:
    """Returns the annotation that makes an option refuse a number beyond `limit`, in either direction."""

    def check(number: float) -> float:
        if number > limit:
            raise ValueError(f"{number:,} is over the limit of {limit:,}.")
        if number < -limit:
            raise ValueError(f"{number:,} is under the limit of {-limit:,}.")
        return number

    return AfterValidator(check)
