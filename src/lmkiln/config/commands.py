"""The options of the commands other than `train`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from lmkiln.config import limits
from lmkiln.config.limits import at_most
from lmkiln.config.options import Processes, ReadOptions, RowOptions
from lmkiln.config.values import (
    Amount,
    Bytes,
    Code,
    Control,
    Count,
    Device,
    Language,
    Launcher,
    Location,
    Locations,
    Options,
    Parallel,
    Seed,
    TextMetrics,
    listed,
    option,
)

_LOWEST_TEMPERATURE = 1e-6  # A lower one changes nothing, until the logits that it divides overflow.


def _not_vanishing(temperature: float) -> float:
    """Raises a tiny temperature to the lowest that is safe. Zero stays zero, which means greedy."""
    return max(temperature, _LOWEST_TEMPERATURE) if temperature else 0.0


Temperature = Annotated[float, Field(ge=0), at_most(limits.MAX_TEMPERATURE), AfterValidator(_not_vanishing)]
Beams = Annotated[Count, at_most(limits.MAX_BEAMS)]


class ResumeOptions(Options):
    budget: Amount | None = option(None, "A new total, which extends the run.")
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|xla|cuda(:\d+)?)$")] | None = option(
        None, "Another device from here on: auto, cpu, mps, xla, cuda or cuda:N."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int16"] | None = option(
        None, "Another precision from here on. With auto, it is chosen afresh."
    )
    processes: Processes | None = option(None, "Another number of ranks on this machine.")
    parallel: Parallel | None = option(None, "Whether each rank holds the whole model, or a share.")
    launcher: Launcher | None = option(None, "Train in supervised workers, in the calling process, or in a Slurm job.")
    code: Code = option([], "The files or modules that define its own classes, if it has any.")


class DemoOptions(Options):
    budget: Amount = option("45s", "How long to train.")
    out: Location | None = option(None, "The run folder. By default runs/demo, or the next free name.")


class ControlValues(Options):
    length: Control | None = option(None, "The output's characters over the input's, from 0 to 2.")
    levenshtein: Control | None = option(None, "1 replaces no characters; lower rewords more.")
    word_rank: Control | None = option(None, "Below 1, commoner words than the input's.")
    depth: Control | None = option(None, "Below 1, shallower syntax than the input's.")

    def values(self) -> dict[str, float]:
        """Returns the controls that were given."""
        return self.model_dump(include=set(ControlValues.model_fields), exclude_none=True)


class DecodingOptions(Options):
    max_new_tokens: Annotated[Count, at_most(limits.MAX_NEW_TOKENS)] | None = option(
        None, "The most tokens to add: by default 100, or for an encoder-decoder enough for its kind of target."
    )
    greedy: bool = option(False, "Always take the likeliest token.")
    beams: Beams | None = option(None, "Beam search's width: by default 4 for a seq2seq model, and else off.")
    length_penalty: Annotated[float, at_most(limits.MAX_LENGTH_PENALTY)] = option(
        1.0, "A beam's score is its log probability over its length to this power."
    )
    no_repeat_ngram: Annotated[int, Field(ge=0), at_most(limits.MAX_NGRAM)] = option(
        0, "Never repeat a run of this many tokens; 0 for off."
    )
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] = option(
        1.0, "Above 1, tokens that the text has already are less likely; 1.2 is usual."
    )
    source_language: Language | None = option(None, "A language code, such as en.")
    target_language: Language | None = option(None, "A language code, such as de.")
    prefix: str | None = option(None, "Text to put before each source, such as T5's `summarize:`.")
    batch_size: Annotated[Count, at_most(limits.MAX_BATCH_SIZE)] | None = option(None, "Inputs decoded at once.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    code: Code = option([], "The files or modules that define its own classes, if it has any.")
    control: ControlValues = Field(default_factory=ControlValues)


class GenerateOptions(DecodingOptions):
    input: Location | None = option(None, "A file with one prompt a line; - is standard input.")
    output: Location | None = option(None, "A file to write, with one line for each prompt.")
    temperature: Temperature = option(0.8, "Higher is more varied, and 0 is greedy.")
    top_k: Annotated[int, Field(ge=0)] = option(0, "Sample among the K likeliest tokens; 0 for all.")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(0.95, "Sample within this much probability.")
    seed: Seed | None = option(None, "Makes sampling repeatable.")
    chat: bool | None = option(None, "Answer through the model's chat template. By default, if it has one.")
    system: str | None = option(None, "A system message to put before each conversation.")
    tools: Location | None = option(None, "A JSON file with the definitions of tools that the model may call.")
    n_best: Beams = option(1, "Give this many outputs for each input, with their scores, as JSON Lines.")
    score: Location | None = option(None, "Instead of generating, give the log probability of this file's lines.")


class ScoreOptions(Options):
    metric: TextMetrics = option(
        [], "Any of bleu, chrf, rouge and sari. By default the first two, or with --sources the last."
    )
    hypotheses: Location | None = option(None, "A file of outputs, one a line.")
    references: Locations = option([], "Files of right answers, line by line.")
    sources: Location | None = option(None, "For SARI, the file of inputs.")
    target_language: Language | None = option(None, "A language code, which decides how BLEU splits the text.")


class EvaluateOptions(DecodingOptions):
    source: Location | None = option(None, "For an encoder-decoder, a file of source lines.")
    target: Location | None = option(None, "Their right answers.")
    references: Locations = option([], "Further right answers.")
    metric: TextMetrics | None = option(None, "Any of bleu, chrf, rouge and sari.")
    corpus: Locations = option([], "For an embedding model, the passages that DATA's queries search.")
    base: Location | None = option(
        None, "For embeddings or preferences, the model to compare with, or none. By default, its run's base."
    )
    suite: Literal["glue", "superglue"] | None = option(
        None, "Instead of scoring DATA, fine-tune on each task of a suite."
    )
    suite_data: Location | None = option(None, "The folder that holds the suite's tasks.")
    budget: Amount | None = option(None, "The budget for each task of a suite (default: 3epochs).")
    out: Location | None = option(None, "Where a suite's runs go. By default a new folder under runs/.")
    data: RowOptions = Field(default_factory=RowOptions)


class PredictOptions(Options):
    input: Location | None = option(None, "A table, or a file with one text a line; - is standard input.")
    output: Location | None = option(None, "A file to write, with one line for each input.")
    probabilities: bool = option(False, "Write JSON Lines, with each label's or likely token's probability.")
    code: Code = option([], "The files or modules that define its own classes, if it has any.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    data: ReadOptions = Field(default_factory=ReadOptions)


class EmbedOptions(Options):
    input: Location | None = option(None, "A table, or a file with one text a line; - is standard input.")
    output: Location | None = option(None, "A .npy file to write, with one row for each input.")
    prompt_name: str | None = option(None, "Which of the model's prompts to put first, such as query or document.")
    code: Code = option([], "The files or modules that define its own classes, if it has any.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    data: ReadOptions = Field(default_factory=ReadOptions)


class LoadOptions(Options):
    code: Code = option([], "The files or modules that define its own classes, if it has any.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")


class ServeOptions(LoadOptions):
    host: Location = option("127.0.0.1", "The address to listen on. 0.0.0.0 opens the model to the network.")
    port: Annotated[int, Field(ge=0, le=65535)] = option(8000, "The port. With 0, any that is free.")
    api_key: Location | None = option(
        None, "The key that requests must bring. By default LMKILN_API_KEY, if it is set."
    )
    name: str | None = option(None, "The model's name in replies. By default that of its folder.")
    batch_size: Annotated[Count, at_most(limits.MAX_BATCH_SIZE)] = option(32, "The most inputs that run together.")
    max_queue: Count = option(256, "The most requests that may wait. Further ones are refused.")
    max_request: Bytes = option(2_000_000, "The size of the largest request, such as 10MB.")
    max_new_tokens: Annotated[Count, at_most(limits.MAX_NEW_TOKENS)] = option(
        4096, "The most tokens that a request may ask for."
    )


class MineOptions(Options):
    out: Location = option("pairs.jsonl", "The file of pairs to write.")
    language: Language | None = option(None, "The text's language, such as en.")
    model: Location | None = option(None, "A sentence-transformers model. By default a MiniLM for the language.")
    exclude: Locations = option([], "Test sets. No sentence of theirs gets into a pair.")
    distance: Annotated[float, Field(gt=0, le=2)] = option(0.2, "The largest cosine distance within a pair.")
    margin: Annotated[float, Field(gt=0)] = option(0.6, "The same, as a share of the eight nearest's mean distance.")
    same_document: bool = option(False, "Let both sides come from one document.")
    sentences: Count = option(3, "The most sentences in a side.")
    min_length: Count = option(30, "The fewest characters in a side.")
    max_length: Count = option(300, "The most characters in a side.")
    memory: Bytes | None = option(None, "Compress the index above this size, such as 4GB. By default half of memory.")
    device: Device = option("auto", "auto, cpu, mps, cuda or cuda:N.")
    data: ReadOptions = Field(default_factory=ReadOptions)


def _weight_type(name: Any) -> Any:
    """Takes other tools' spellings too, such as fp32 and Q4_K_M."""
    return {"fp32": "f32", "fp16": "f16"}.get(name.lower(), name.lower()) if isinstance(name, str) else name


WeightType = Annotated[Literal["f32", "f16", "q8_0", "q4_k_m", "q4_0", "int8"], BeforeValidator(_weight_type)]


class ExportOptions(Options):
    to: Literal["gguf", "ctranslate2", "onnx", "hub"] | None = option(None, "The format.")
    out: Location | None = option(None, "The file or folder to write, or on the Hub OWNER/NAME.")
    quantize: WeightType | None = option(None, "The weights' type. By default f16 for gguf, and else f32.")
    public: bool = option(False, "On the Hub, let everyone see the model.")
    license: str | None = option(None, "For the Hub's card, a licence such as apache-2.0. By default the base model's.")
    language: Annotated[list[Language], BeforeValidator(listed)] = option(
        [], "For the Hub's card, language codes. By default the run's, or the base model's."
    )
    tokenizer: Location | None = option(None, "For an llm.c or nanoGPT file whose tokenizer is not GPT-2's.")


class ReportOptions(Options):
    out: Location | None = option(
        None, "The file to write. By default RUN/report.html, or for several runs ./report.html."
    )
    by: str | None = option(None, "The metric that decides which run is best. By default the task's main one.")


class RecordsOptions(Options):
    task: str | None = option(None, "Show what this task reads. By default the text, or what the data plainly is.")
    data: ReadOptions = Field(default_factory=ReadOptions)


class BatchesOptions(Options):
    steps: str = option(":", "START:END; 0:10 is the first ten steps.")
    code: Code = option([], "The files or modules that define its own classes, if it has any.")
