"""Parts of the Python that a model's card shows."""

_MOST_NEW_TOKENS = 60


def with_pipeline(pipeline: str, context: int, use: str) -> str:
    """A tokenizer may not know its model's context, and then a pipeline fails on a long text."""
    return (
        f'from transformers import pipeline\n\nmodel = pipeline("{pipeline}", model=".")\n'
        f"model.tokenizer.model_max_length = {context}  # The most tokens that it reads at once.\n{use}"
    )


def generation_limits(context: int) -> str:
    """Returns the arguments with which a pipeline keeps the end of a long prompt, and room to write."""
    return f'max_new_tokens={min(_MOST_NEW_TOKENS, context // 2)}, handle_long_generation="hole"'
