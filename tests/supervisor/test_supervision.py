"""No wait without a name and a deadline, and no worker without a supervisor."""

import signal
import time

from support import TINY, assert_same_run, has_ended, metrics, posix_only, wait_until, weights

pytestmark = posix_only


def test_a_stalled_step_is_named_with_stacks_and_restarted(kiln, reference_command, reference):
    fault = "at_step([12], lambda _: first_time() and hang())"
    stderr = kiln(*reference_command, "--stall-timeout", "4", fault=fault).stderr
    assert 'The run stalled in the phase "training"' in stderr and "in hang" in stderr
    assert "Resuming from step 10" in stderr
    assert_same_run(kiln.folder / "run", reference)


def test_a_worker_frozen_at_start_up_is_named_and_replaced(kiln, reference_command, reference):
    fault = "before('lmkiln.training.jobs:open_data', lambda: first_time() and kill('SIGSTOP'))"
    stderr = kiln(*reference_command, "--stall-timeout", "3", fault=fault).stderr
    assert 'The run stalled in the phase "starting"' in stderr
    assert weights(kiln.folder / "run") == weights(reference)


def test_restarts_are_bounded(kiln, reference_command):
    stderr = kiln(*reference_command, status=1, fault="before('lmkiln.training.jobs:open_data', lambda: 1 / 0)").stderr
    assert stderr.count("Restarting") == 3 and "Giving up" in stderr and "ZeroDivisionError" in stderr


def test_long_honest_work_is_no_stall(kiln, text):
    fault = """
        def work():
            end = time.monotonic() + 6
            while time.monotonic() < end:
                pass

        before("lmkiln.data.tokenizers.factory:train_tokenizer", work)
    """
    kiln.use_own_cache()
    assert "stalled" not in kiln("prepare", "causal", text, "--stall-timeout", "2", fault=fault).stderr


def test_sleep_is_no_stall_and_costs_no_budget(kiln, text):
    options = [*TINY, "--budget", "6s", "--stall-timeout", "4", "--out", "run", "--json"]
    running = kiln.start("train", "causal", text, *options)
    log = kiln.folder / "run/metrics.jsonl"
    wait_until(lambda: log.exists() and log.stat().st_size)
    family = [running.process, running.worker()]
    for process in family:
        process.suspend()
    time.sleep(9)
    for process in family:
        process.resume()
    ran = running.finish()
    assert "stalled" not in ran.stderr and ran.json["train_seconds"] < 9


def test_no_worker_outlives_a_killed_supervisor(kiln, reference_command, reference):
    running = kiln.start(*reference_command, fault="at_step([17], lambda _: first_time() and hang())")
    wait_until((kiln.folder / ".happened").exists)
    worker = running.worker()
    assert "in use by a live run" in kiln.refusal(*reference_command)
    assert str(running.process.pid) in kiln.refusal("resume", "run")
    running.process.kill()
    wait_until(lambda: has_ended(worker), 10)
    assert "Resuming from step 15" in kiln(*reference_command).stderr
    assert_same_run(kiln.folder / "run", reference)


def test_signals_save_and_say_how_to_go_on(kiln, reference_command, reference):
    fault = """
        at_step([7], lambda _: signal_supervisor("SIGINT"))
        at_step([13], lambda _: signal_supervisor("SIGTERM"))
        at_step([21], lambda _: kill("SIGTERM"))
    """
    for command, step, status in [
        (reference_command, 7, 130),
        (["resume", "run"], 13, 143),
        (["resume", "run"], 21, 143),
    ]:
        stderr = kiln(*command, status=status, fault=fault).stderr
        assert f"checkpoint at step {step}. To go on: lmkiln resume run" in stderr
        assert len(metrics(kiln.folder / "run")) == step and weights(kiln.folder / "run")
    kiln("resume", "run")
    assert_same_run(kiln.folder / "run", reference)


def test_a_second_ctrl_c_ends_at_once(kiln, reference_command):
    running = kiln.start(*reference_command, fault="at_step([7], lambda _: first_time() and hang())")
    wait_until((kiln.folder / ".happened").exists)
    worker = running.worker()
    for _ in range(2):
        running.process.send_signal(signal.SIGINT)
        time.sleep(1)
    assert "checkpoint at step 5" in running.finish(130).stderr and has_ended(worker)


def test_two_jobs_run_at_once(kiln, text):
    jobs = [kiln.start("train", "causal", text, *TINY, "--budget", "2steps", "--json") for _ in range(2)]
    assert len({job.finish().json["run"] for job in jobs}) == 2
