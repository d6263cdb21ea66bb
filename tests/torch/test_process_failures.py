"""Exit statuses, signals, forks and traps, which need processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from process_pool import LOOPBACK_ENVIRONMENT

on_each_device = pytest.mark.parametrize("device_type", ["cpu", "cuda"])


def run_failure_program(name, device_type="cpu", expected_statuses=(0,)):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    command = [sys.executable, Path(__file__).with_name("failure_programs.py"), name, device_type]
    process = subprocess.run(
        command, env=os.environ | LOOPBACK_ENVIRONMENT, capture_output=True, text=True, timeout=120
    )
    assert process.returncode in expected_statuses, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    assert process.stdout.endswith("atexit handler ran\n")
    return process


@on_each_device
def test_uncollected_error_sets_the_exit_status(device_type):
    process = run_failure_program("leave_error_uncollected", device_type, expected_statuses=(1,))
    assert "uncollected InvalidIndexError" in process.stderr


@on_each_device
def test_error_of_a_dropped_buffer_sets_the_exit_status(device_type):
    process = run_failure_program("drop_buffer_with_error", device_type, expected_statuses=(1,))
    assert "continued" in process.stdout


def test_forked_child_is_independent_of_the_groups():
    output = run_failure_program("fork_with_pending_errors", expected_statuses=(1,)).stdout
    assert "raised Invalid" in output
    assert "child status 0\nparent output 256.0" in output


@on_each_device
def test_dead_local_rank_is_detected_promptly(device_type):
    output = run_failure_program("kill_peer", device_type).stdout
    assert "raised RemoteError" in output
    assert "rank 1" in output
    assert "before the timeout: True" in output


def test_sigint_interrupts_waits():
    output = run_failure_program("interrupt_waits").stdout
    assert output.count("raised KeyboardInterrupt") == 3
    assert "before the timeout: True" in output


def test_signal_handler_cannot_destroy_a_waiting_group():
    output = run_failure_program("destroy_in_signal_handler").stdout
    assert "raised InvalidUsageError" in output
    assert "output 256.0" in output


def test_failed_replay_traps():
    # Destroying the group at exit may fail too, since the CUDA context is lost.
    output = run_failure_program("replay_without_peer", "cuda", expected_statuses=(0, 1)).stdout
    assert "raised DeadlineError from AcceleratorError" in output
    assert "all NaN" not in output


def test_failed_replay_of_a_fault_tolerant_group_gives_nan():
    output = run_failure_program("replay_without_peer_fault_tolerant", "cuda").stdout
    assert "raised DeadlineError from NoneType" in output
    assert "all NaN: True" in output
