#!/usr/bin/env python3
"""torch_collectives.py BUILD_DIRECTORY RANKS

Unmodified torch.distributed over the plugin, with a process for each rank. All share the first GPU
and simulate separate hosts, so every byte goes through Ferry.
"""

import os
import subprocess
import sys
import tempfile
import time


def check_collectives(torch, dist, rank, rank_count, element_count):
    def create_values(src_rank):
        return torch.arange(element_count * rank_count, device="cuda") * (src_rank + 1)

    def get_shard(tensor):
        return tensor.chunk(rank_count)[rank]

    all_values = [create_values(other) for other in range(rank_count)]
    result = create_values(rank)
    dist.all_reduce(result)
    assert torch.equal(result, sum(all_values)), "all_reduce"

    dist.broadcast(result := create_values(rank), rank_count - 1)
    assert torch.equal(result, all_values[-1]), "broadcast"

    dist.all_gather_into_tensor(result := torch.cat(all_values).zero_(), create_values(rank))
    assert torch.equal(result, torch.cat(all_values)), "all_gather"

    dist.reduce_scatter_tensor(result := get_shard(create_values(-1)), create_values(rank))
    assert torch.equal(result, get_shard(sum(all_values))), "reduce_scatter"

    dist.all_to_all_single(result := create_values(-1), create_values(rank))
    assert torch.equal(result, torch.cat([get_shard(other) for other in all_values])), "all_to_all"

    result = create_values(-1)
    next_rank = (rank + 1) % rank_count
    previous_rank = (rank - 1) % rank_count
    operations = [
        dist.P2POp(dist.isend, create_values(rank), next_rank),
        dist.P2POp(dist.irecv, result, previous_rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert torch.equal(result, all_values[previous_rank]), "send and recv"


def run_rank(rank, rank_count, store_directory):
    import torch
    import torch.distributed as dist

    def init_process_group(name):
        store = dist.FileStore(os.path.join(store_directory, name), rank_count)
        device = torch.device("cuda", 0)
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=rank_count, device_id=device
        )

    init_process_group("first")
    for element_count in (1, 300_001):
        check_collectives(torch, dist, rank, rank_count, element_count)
    dist.destroy_process_group()

    # NCCL has unloaded the plugin now. With NCCL_NET set, it either finds it again or fails.
    init_process_group("second")
    check_collectives(torch, dist, rank, rank_count, 1000)

    # The last rank never joins this collective.
    if rank < rank_count - 1:
        dist.all_reduce(torch.ones(1 << 24, device="cuda"), async_op=True)
    time.sleep(0.5)
    start = time.monotonic()
    dist.distributed_c10d._abort_process_group()
    torch.cuda.synchronize()
    print(
        f"rank {rank} of {rank_count}: exact; abort took {time.monotonic() - start:.2f} s",
        flush=True,
    )


def launch_ranks(build_directory, rank_count):
    library_path = [
        os.path.abspath(build_directory),
        *filter(None, [os.environ.get("LD_LIBRARY_PATH")]),
    ]
    environment = dict(
        os.environ,
        LD_LIBRARY_PATH=":".join(library_path),
        NCCL_NET_PLUGIN="ferry",
        NCCL_NET="ferry",
        NCCL_SOCKET_IFNAME="lo",
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",  # a peer's abort must not kill this rank first
    )
    with tempfile.TemporaryDirectory() as store_directory:
        children = [
            subprocess.Popen(
                [sys.executable, __file__, "--rank", str(rank), str(rank_count), store_directory],
                env=dict(environment, NCCL_HOSTID=f"host{rank}"),
            )
            for rank in range(rank_count)
        ]
        try:
            return any(child.wait(timeout=120) for child in children)
        finally:
            for child in children:
                child.kill()


if __name__ == "__main__":
    if len(sys.argv) == 5 and sys.argv[1] == "--rank":
        run_rank(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    elif len(sys.argv) == 3:
        sys.exit(launch_ranks(sys.argv[1], int(sys.argv[2])))
    else:
        sys.exit(__doc__)
