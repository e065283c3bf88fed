"""Answers in conversations. The loss is on each reply and its end token."""

from lmkiln.tasks.chat.reader import shown_conversations
from lmkiln.tasks.chat.recipe import ChatRecipe
from lmkiln.tasks.chat.recognition import recognise
from lmkiln.tasks.chat.task import Chat, ChatBatches
from lmkiln.tasks.spec import TaskSpec

SPEC = TaskSpec(
    Chat,
    ChatBatches,
    ChatRecipe,
    summary="A decoder that answers, from conversations or prompts with responses.",
    shared_options=("data.weights", "questions"),
    recognise=recognise,
    records=shown_conversations,
    pipeline="text-generation",
    next_command="generate {}",
)
