"""Programs that end abnormally, for test_process_failures.py. Usage: FUNCTION DEVICE_TYPE.

Each runs as two ranks. The main process is rank 0, and prints what the test checks.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time

import torch

# Registered before Ferry's handler, so it runs after it.
atexit.register(print, "atexit handler ran")

import deep_ep  # noqa: E402
import ferry  # noqa: E402

DEVICE_TYPE = sys.argv[2]
PIPE_TIMEOUT_SECONDS = 60


def create_batch():
    x = torch.ones(4, 64, device=DEVICE_TYPE)
    return x, torch.arange(4, device=DEVICE_TYPE)[:, None]


def run_layer(group, x, indices):
    received = group.dispatch(x, indices, experts=4, capacity=16)
    return group.combine(received.rows, received.route)


def wait_for_peer(peers):
    peers.allgather(b"")


def print_error(function):
    try:
        function()
    except BaseException as error:
        print(f"raised {type(error).__name__} from {type(error.__cause__).__name__}: {error}")


def leave_error_uncollected(peers):
    group, (x, indices) = ferry.Group(peers, arena_bytes=0), create_batch()
    run_layer(group, x, indices + 1).cpu()


def drop_buffer_with_error(peers):
    buffer, (x, indices) = deep_ep.Buffer(peers, low_latency_mode=True), create_batch()
    buffer.low_latency_dispatch(x, indices + 1, 4, 4, use_fp8=False)
    del buffer
    print("continued")


def fork_with_pending_errors(peers):
    drop_buffer_with_error(peers)
    buffer = deep_ep.Buffer(peers)
    group, (x, indices) = ferry.Group(peers), create_batch()
    run_layer(group, x, indices + 1)
    sys.stdout.flush()
    if not (process_id := os.fork()):
        print_error(lambda: run_layer(group, x, indices))
        del buffer
        sys.exit(0)
    print("child status", os.waitpid(process_id, 0)[1])
    print("parent output", run_layer(group, x, indices).sum().item())


def kill_peer(peers):
    group, batch = ferry.Group(peers, arena_bytes=0, timeout=60), create_batch()
    run_layer(group, *batch).cpu()
    wait_for_peer(peers)
    if peers.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start_time = time.monotonic()
    print_error(lambda: (run_layer(group, *batch), group.synchronize()))
    print("before the timeout:", time.monotonic() - start_time < 10)


def schedule_signal(signal_number):
    threading.Timer(0.3, os.kill, (os.getpid(), signal_number)).start()


def interrupt_waits(peers):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    groups = [ferry.Group(peers, timeout=60) for _ in range(3)]
    if peers.rank == 0:
        start_time = time.monotonic()
        for wait in (
            lambda: run_layer(groups[0], *create_batch()),
            groups[1].find_failed,
            groups[2].reset,
        ):
            schedule_signal(signal.SIGINT)
            print_error(wait)
        print("before the timeout:", time.monotonic() - start_time < 20)
    wait_for_peer(peers)


def destroy_in_signal_handler(peers):
    group = ferry.Group(peers, timeout=60)

    def handle_signal(*_):
        print_error(group.destroy)
        wait_for_peer(peers)

    if peers.rank == 0:
        signal.signal(signal.SIGUSR1, handle_signal)
        schedule_signal(signal.SIGUSR1)
    else:
        wait_for_peer(peers)
    print("output", run_layer(group, *create_batch()).sum().item())


def replay_without_peer(peers, fault_tolerant=False):
    group = ferry.Group(peers, arena_bytes=64 << 20, timeout=2, fault_tolerant=fault_tolerant)
    batch = create_batch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run_layer(group, *batch)
    if peers.rank == 0:
        graph.replay()
        print_error(group.synchronize)
        print_error(lambda: print("all NaN:", output.isnan().all().item()))
    wait_for_peer(peers)


def replay_without_peer_fault_tolerant(peers):
    replay_without_peer(peers, fault_tolerant=True)


def run_rank(rank, pipe):
    def allgather(data):
        pipe.send_bytes(data)
        assert pipe.poll(PIPE_TIMEOUT_SECONDS)
        return [data, pipe.recv_bytes()][:: 1 - 2 * rank]

    globals()[sys.argv[1]](ferry.Peers(rank, 2, allgather))


if __name__ == "__main__":
    os.environ["FERRY_BACKEND"] = "cuda" if DEVICE_TYPE == "cuda" else "host"
    torch.set_num_threads(1)
    pipes = multiprocessing.Pipe()
    if os.fork():
        run_rank(0, pipes[0])
    else:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        run_rank(1, pipes[1])
