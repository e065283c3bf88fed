"""The README of a model folder. It names no path of the machine that it was trained on."""

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_count
from lmkiln.tasks.base import Task
from lmkiln.training.state import TrainState


def model_card(task: Task, plan: Plan, state: TrainState, metrics: dict[str, float]) -> str:
    shape = plan.model
    facts = {
        "Task": plan.task,
        "Architecture": f"{shape.arch}, {shape.layers + shape.decoder_layers} layers of width {shape.width}",
        "Parameters": format_count(shape.parameters),
        "Vocabulary": f"{shape.vocab_size:,}",
        "Context": f"{shape.context:,} tokens",
        "Budget": task.options.budget,
        "Trained on": f"{format_count(state.tokens)} tokens in {state.step:,} steps",
        **{f"Validation {name.replace('_', ' ')}": f"{value:.4g}" for name, value in metrics.items()},
    }
    rows = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    return f"""---
library_name: transformers
pipeline_tag: {task.pipeline}
tags: [lmkiln]
---

# A language model trained with lmkiln

| | |
|---|---|
{rows}

From inside this folder:

```python
{task.usage()}
```
"""
