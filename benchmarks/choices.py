"""Fine-tunes an encoder on most rows of a multiple-choice file, and scores it and its base on every fifth row.

The base picks by the likelihood of its masked tokens. Neither model sees the judged rows.
"""

import argparse
import json
import tempfile

from common import hardware, read_lines

import lmkiln


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="JSON Lines, such as HellaSwag's")
    parser.add_argument("--base", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--budget", default="240s")
    parser.add_argument("--skip-base", action="store_true", help="it takes a pass for each token of each choice")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    rows = list(map(json.loads, read_lines(arguments.questions)))
    judged = rows[::5]
    training = [row for number, row in enumerate(rows) if number % 5]
    with tempfile.TemporaryDirectory() as run:
        summary = lmkiln.train("choose", training, base=arguments.base, budget=arguments.budget, out=run)
        accuracy = lmkiln.evaluate(run, judged)["accuracy"]
    print(f"tuned for {summary['steps']} steps: {accuracy:.1%} of {len(judged)} rows", flush=True)
    if not arguments.skip_base:
        print(f"the base: {lmkiln.evaluate(arguments.base, judged)['acc_norm']:.1%}")


if __name__ == "__main__":
    main()
