"""A bad update is never applied, and never hidden."""

import math

from support import metrics, read_json

POISON = """
    @around("lmkiln.training.step:Stepper.gradients")
    def _(original, stepper, batch, step, *rest):
        loss, norm, tokens = found = original(stepper, batch, step, *rest)
        if step in {steps}:
            for parameter in stepper.model.parameters():
                parameter.grad.fill_(float("nan"))
            return (float("inf"), float("nan"), tokens) if step % 2 else (1000.0, norm, tokens)
        return found
"""


def test_a_non_finite_update_and_a_spike_are_skipped_and_logged(kiln, reference_command):
    ran = kiln(*reference_command, "--json", fault=POISON.format(steps=[9, 20]))
    skipped = {row["step"]: row["skipped"] for row in metrics(kiln.folder / "run") if "skipped" in row}
    assert skipped == {9: "non-finite", 20: "spike"} and "Step 9 was skipped" in ran.stderr
    assert (ran.json["steps"], ran.json["skipped_steps"]) == (40, 2) and math.isfinite(ran.json["valid_loss"])


def test_ruined_weights_are_rolled_back(kiln, reference_command, reference):
    fault = "at_step([12], lambda stepper: next(stepper.model.parameters()).data.fill_(float('nan')))"
    ran = kiln(*reference_command, "--json", fault=fault)
    assert "Rolled back from step 16 to the weights of step 10" in ran.stderr and ran.json["rollbacks"] == 1
    assert ran.json["valid_loss"] < read_json(reference / "summary.json")["valid_loss"] + 1


def test_repeated_bad_updates_stop_the_run_with_an_explanation(kiln, reference_command):
    fault = "at_step(range(12, 99), lambda stepper: next(stepper.model.parameters()).data.fill_(float('nan')))"
    stderr = kiln(*reference_command, status=1, fault=fault).stderr
    assert stderr.count("Rolled back") == 2 and "Training has diverged" in stderr and "lower rate" in stderr
