"""The requests of OpenAI's routes. A field that would change the answer, and that lmkiln lacks, is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lmkiln.config.values import as_list
from lmkiln.util.errors import InputError

Texts = Annotated[list[str], BeforeValidator(as_list)]
_OF_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
_OF_NO_EFFECT |= {"parallel_tool_calls"}
# Clients often send a field with the value that turns it off.
_OFF: dict[str, Any] = {"response_format": {"type": "text"}, "tool_choice": "none", "best_of": 1}


class _Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _OF_NO_EFFECT and value != _OFF.get(name):
                raise InputError(
                    f"{name[:60]} is unsupported. Leave it out, or serve the model with llama.cpp or vLLM."
                )


class StreamOptions(BaseModel):
    include_usage: bool = False


class WritingRequest(_Request):
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=200)]], BeforeValidator(as_list)] | None = Field(
        None, max_length=16
    )
    n: Annotated[int, Field(gt=0, le=128)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # These are passed on as options of `generate`. Those after the seed are not OpenAI's.
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    top_k: int | None = None
    source_language: str | None = None
    target_language: str | None = None
    control: dict[str, float] | None = None

    def options(self) -> dict[str, Any]:
        names = {"temperature", "top_p", "seed", "top_k", "source_language", "target_language", "control"}
        return self.model_dump(include=names, exclude_none=True)


class CompletionRequest(WritingRequest):
    prompt: Texts


class ChatRequest(WritingRequest):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]


class EmbeddingRequest(_Request):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None  # This is not OpenAI's.
