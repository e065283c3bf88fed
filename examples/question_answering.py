"""Extractive question answering: the model points at the answer in a passage.

    lmkiln train examples/question_answering.py:QuestionAnswering squad.jsonl --base distilbert/distilbert-base-uncased
    lmkiln evaluate RUN dev.jsonl --code examples/question_answering.py

A record is {"question": ..., "context": ..., "answers": {"text": [...], "answer_start": [...]}}, as SQuAD's are.
"""

import re
import string
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F

import lmkiln

LONGEST_ANSWER = 30  # In tokens.


class QuestionAnswering(lmkiln.ExampleTask):
    role = "AutoModelForQuestionAnswering"

    def examples(self, records):
        for record in records:
            if not record["answers"]["text"]:
                yield "no_answer"
            elif len(self.encode(record["question"])) > self.length // 2:
                yield "long_question"
            else:
                yield list(self.windows(record["question"], record["context"], record["answers"]))

    def windows(self, question, context, answers):
        """A long passage is read in windows that overlap. One without the answer points at its first token."""
        encoded = self.hf_tokenizer(
            question,
            context,
            truncation="only_second",
            max_length=self.length,
            stride=self.length // 4,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        start = answers["answer_start"][0]
        end = start + len(answers["text"][0])
        for number, offsets in enumerate(np.array(each) for each in encoded["offset_mapping"]):
            in_context = np.array(encoded.sequence_ids(number)) == 1
            in_answer = np.flatnonzero(in_context & (offsets[:, 0] < end) & (offsets[:, 1] > start))
            is_whole = len(in_answer) and offsets[in_context].min() <= start and offsets[in_context].max() >= end
            yield {
                "input_ids": encoded["input_ids"][number],
                "token_type_ids": encoded.encodings[number].type_ids,
                "span": in_answer[[0, -1]] if is_whole else [0, 0],
                "in_context": in_context,
                "offsets": offsets,
                "texts": {"question": question, "context": context, "answers": list(answers["text"])},
            }

    def loss(self, model, batch):
        """Returns the loss summed over the rows, and the logits for `score`: [rows, start or end, tokens]."""
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.extra["attention_mask"]}
        if getattr(model.config, "type_vocab_size", 1) > 1:
            inputs["token_type_ids"] = batch.extra["token_type_ids"]
        output = model(**inputs)
        logits = torch.stack([output.start_logits, output.end_logits], 1).float()
        logits = logits.masked_fill(inputs["attention_mask"][:, None] == 0, -1e4)
        return F.cross_entropy(logits.flatten(0, 1), batch.extra["span"].flatten(), reduction="sum") / 2, logits

    def score(self, model, results):
        """Returns SQuAD's exact match and F1, for the likeliest answer in any window of each question."""
        best = {}
        for result in results:
            for example, logits in zip(result.examples, result.outputs, strict=True):
                texts = example["texts"]
                confidence, answer = likeliest_answer(example, *logits[:, : len(example["input_ids"])])
                exact = max(words(answer) == words(right) for right in texts["answers"])
                overlap = max(f1(words(answer), words(right)) for right in texts["answers"])
                question = hash((texts["question"], texts["context"]))
                best[question] = max(best.get(question, (-np.inf,)), (confidence, exact, overlap))
        _, exact, overlap = np.mean(list(best.values()), axis=0)
        return {"exact_match": 100 * exact, "f1": 100 * overlap}


def likeliest_answer(example, start_logits, end_logits):
    positions = np.arange(len(start_logits))
    lengths = positions - positions[:, None] + 1
    allowed = (lengths > 0) & (lengths <= LONGEST_ANSWER) & np.outer(example["in_context"], example["in_context"])
    confidence = np.where(allowed, start_logits[:, None] + end_logits, -1e9)
    first, last = np.unravel_index(confidence.argmax(), confidence.shape)
    offsets = example["offsets"]
    return confidence.max(), example["texts"]["context"][offsets[first, 0] : offsets[last, 1]]


def words(text):
    """SQuAD compares answers without case, punctuation or articles."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()


def f1(predicted, right):
    shared = (Counter(predicted) & Counter(right)).total()
    return 2 * shared / (len(predicted) + len(right)) if shared else float(predicted == right)
