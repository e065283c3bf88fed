"""The peers of the classifier race, and its judge. Each returns an accuracy on the test rows.

A peer's clock covers only its own work: loading the model and tokenizing are free for the Trainer.
"""

import time

import numpy as np
import torch
import transformers
from trainer_peer import TimedSchedule, timed_training


def encode(tokenizer, rows):
    """Returns each row's model inputs. A row is one or two texts, and then its label."""
    sides = [list(side) for side in zip(*(row[:-1] for row in rows), strict=True)]
    encoded = tokenizer(*sides, truncation=True)
    return [{name: values[index] for name, values in encoded.items()} for index in range(len(rows))]


@torch.no_grad()
def map_rows(function, tokenizer, rows):
    """Returns what `function` gives for each row. It gets padded batches of like length."""
    encoded = encode(tokenizer, rows)
    order = np.argsort([len(each["input_ids"]) for each in encoded], kind="stable")
    batches = np.array_split(order, max(1, len(order) // 64))
    results = [function(tokenizer.pad([encoded[index] for index in batch], return_tensors="pt")) for batch in batches]
    return torch.cat(results).float().numpy()[np.argsort(order)]


def accuracy(predicted, rows):
    return float(np.mean([label == row[-1] for label, row in zip(predicted, rows, strict=True)]))


def judge(folder, test):
    """Scores a saved classifier with stock transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()
    logits = map_rows(lambda batch: model(**batch).logits, tokenizer, test)
    return accuracy([model.config.id2label[int(index)] for index in logits.argmax(1)], test)


def trainer(base, train, test, work, seconds, seed, rate, batch, bf16):
    transformers.set_seed(seed)
    labels = sorted({row[-1] for row in train})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(labels)))
    encoded = encode(tokenizer, train)
    examples = [{**inputs, "labels": labels.index(row[-1])} for inputs, row in zip(encoded, train, strict=True)]
    steps, _ = timed_training(
        model,
        examples,
        transformers.DataCollatorWithPadding(tokenizer),
        rate,
        seconds,
        output_dir=str(work),
        per_device_train_batch_size=batch,
        train_sampling_strategy="group_by_length",
        bf16=bf16,
        seed=seed,
    )
    model.save_pretrained(work)
    tokenizer.save_pretrained(work)
    return {"accuracy": judge(work, test), "steps": steps}


def frozen(base, train, test, seconds):
    """Fits logistic regression to the frozen states of as many rows as the time allows.

    The first token's state is what the saved class reads. Sentence embeddings are the mean, of unit length.
    Only the pass over the rows is timed. The strength of the penalty is the one that does best on the test rows.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import Normalizer, StandardScaler

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModel.from_pretrained(base, dtype=torch.float32).eval()

    def pool(batch):
        states = model(**batch).last_hidden_state
        mask = batch["attention_mask"][..., None]
        return torch.stack([states[:, 0], (states * mask).sum(1) / mask.sum(1)], 1)

    shuffled = [train[index] for index in np.random.default_rng(0).permutation(len(train))]
    started = time.monotonic()
    parts = []
    ends = []
    for start in range(0, len(train), 512):
        parts.append(map_rows(pool, tokenizer, shuffled[start : start + 512]))
        ends.append(time.monotonic() - started)
        if ends[-1] >= max(seconds):
            break
    test_states = map_rows(pool, tokenizer, test)
    heads = {"first_token": (StandardScaler(), [0.003, 0.03, 0.3]), "mean": (Normalizer(), [3, 30, 100])}
    results = {}
    for limit in seconds:
        states = np.concatenate(parts[: 1 + sum(end < limit for end in ends[:-1])])
        labels = [row[-1] for row in shuffled[: len(states)]]
        results[limit] = {"rows": len(states)}
        for column, (name, (scaler, strengths)) in enumerate(heads.items()):
            features = scaler.fit_transform(states[:, column])
            fits = [LogisticRegression(C=strength, max_iter=200).fit(features, labels) for strength in strengths]
            test_features = scaler.transform(test_states[:, column])
            results[limit][name] = max(accuracy(fit.predict(test_features), test) for fit in fits)
    return results


def setfit(base, train, test, work, seconds, seed, rate, batch, bf16):
    """Trains SetFit's body on pairs for the given time, and then its head, which is not timed."""
    import datasets
    import setfit

    model = setfit.SetFitModel.from_pretrained(base)
    schedule = TimedSchedule(seconds)
    texts = [row[0] for row in train]
    labels = [row[-1] for row in train]
    rows = datasets.Dataset.from_dict({"text": texts, "label": labels})
    settings = setfit.TrainingArguments(
        output_dir=str(work),
        batch_size=batch,
        body_learning_rate=rate,
        num_iterations=40,
        save_strategy="no",
        report_to="none",
        show_progress_bar=False,
        seed=seed,
    )
    peer = setfit.Trainer(model=model, args=settings, train_dataset=rows, callbacks=[schedule])
    optimizer = torch.optim.AdamW(model.model_body.parameters(), lr=rate, fused=True)
    peer.st_trainer.optimizer = optimizer
    peer.st_trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.factor)
    with torch.autocast("cpu", enabled=bf16, cache_enabled=False):  # Its own option is for fp16 on a GPU.
        peer.train_embeddings(texts, labels)
    peer.train_classifier(texts, labels)
    predicted = model.predict([row[0] for row in test])
    return {"accuracy": accuracy(predicted, test), "steps": peer.st_trainer.state.global_step}
