"""Times hang analysis on many simulated ranks, including decoding the JSON that their nodes would send.

python benchmarks/hang_analysis.py [RANKS]
"""

import sys
import time

import msgspec

from rankrun.causes.formatting import describe_diagnosis
from rankrun.diagnosis.hang.analysis import diagnose_hang
from rankrun.model.exceptions import Frame
from rankrun.model.observations import CollectiveCall, WorkerObservation
from rankrun.model.snapshots import Operation
from rankrun.report.terminal import render_diagnosis

RANKS_PER_NODE = 8


def build_waiting_observation(rank, world_size, name="all_reduce", line=40):
    """Simulate a rank that completed three intra-node collectives, and is waiting in one on the default group."""
    frame, node_rank = Frame("train.py", line, "main", f"dist.{name}(gradients)"), rank // RANKS_PER_NODE
    node_call = CollectiveCall(
        f"0:{node_rank + 1}", "nccl", "all_gather", 4096, "float", "[4096]", frame=frame, timeout_seconds=600
    )
    world_call = CollectiveCall("0:0", "nccl", name, 4096, "float", "[4096]", frame=frame, timeout_seconds=600)
    return WorkerObservation(
        rank=rank,
        node_rank=node_rank,
        state="waiting",
        idle_seconds=4,
        is_blocked=True,
        uses_nccl=True,
        frame=frame,
        stack=(Frame("train.py", 90, "<module>", "main()"), frame),
        calls=(node_call, world_call),
        operations=(*(Operation(0, sequence_number, True) for sequence_number in (7, 8, 9)), Operation(1, 3, False)),
        last_sequence_numbers={node_call.sequence_key: 9, world_call.sequence_key: 3},
        groups={
            node_call.group: ((node_rank * RANKS_PER_NODE, (node_rank + 1) * RANKS_PER_NODE, 1),),
            world_call.group: ((0, world_size, 1),),
        },
    )


def build_late_observation(rank, world_size):
    observation = build_waiting_observation(rank, world_size, line=12)
    return msgspec.structs.replace(
        observation, state="working", is_blocked=False, operations=(), last_sequence_numbers={"0:0/nccl": 2}
    )


def main():
    world_size = int(sys.argv[1]) if sys.argv[1:] else 16384
    faults = {
        "one rank in 100 issues a different call": lambda rank: (
            rank % 100 == 37 and build_waiting_observation(rank, world_size, "broadcast", 55)
        ),
        "one rank is late": lambda rank: rank == world_size // 3 and build_late_observation(rank, world_size),
    }
    for name, fault in faults.items():
        payload = msgspec.json.encode(
            [fault(rank) or build_waiting_observation(rank, world_size) for rank in range(world_size)]
        )
        start_time = time.perf_counter()
        hang = diagnose_hang(msgspec.json.decode(payload, type=list[WorkerObservation]))
        rendered = render_diagnosis(describe_diagnosis(hang.diagnosis, "en"), "en", sys.stdout)
        seconds = time.perf_counter() - start_time
        print(f"{world_size} ranks, {name}: {seconds:.2f} s, {len(payload) / 1e6:.0f} MB{rendered}")


if __name__ == "__main__":
    main()
