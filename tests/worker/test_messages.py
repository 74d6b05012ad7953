"""Round trips: a real worker builds each message, and its keys must be exactly the fields of the agent's records."""

import json
import os
import socket
import subprocess
import sys
import uuid
from typing import get_type_hints

import msgspec
import pytest
from launching import TIMEOUT_SECONDS, wait_until
from msgspec import inspect
from torch_features import require_gloo_recorder

from rankrun.model import snapshots
from rankrun.monitor.api import AgentApi, WorkerApi
from rankrun.rpc.protocol import bind
from rankrun.worker.bootstrap import WatchConfig, WorkerConfig, add_bootstrap_config


class StubAgent:
    """Starts one worker, and decodes its messages strictly."""

    def __init__(self, jobs, listener):
        self.decoded_types = set()
        self._jobs = jobs
        self._listener = listener

    def start_worker(self, *argv, environment=(), is_external=False):
        agent = {"agent_address": self._listener.getsockname().decode(), "agent_pid": os.getpid()}
        config = WorkerConfig(**agent, token="0:1", rank=1, backend=None, post_mortem=False)
        if is_external:
            config = WatchConfig(**agent, inherited_rank_variables=[["", ""]] * 3, had_python_path=False)
        environment = add_bootstrap_config(dict(environment), config)
        job = self._jobs.start(*argv, command=[sys.executable], env=environment, stdin=subprocess.PIPE)
        with self._listener.accept()[0] as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            self.stream = connection.makefile("rwb")
        return job

    def request(self, method, *arguments):
        self.stream.write(json.dumps(bind(method, *arguments).to_message(7)).encode() + b"\n")
        self.stream.flush()
        response = json.loads(self.stream.readline())
        assert (response["id"], response.get("error")) == (7, None)
        return self._decode_value(response["result"], get_type_hints(method)["return"])

    def wait_for_snapshot(self, condition):
        return wait_until(lambda: condition(snapshot := self.request(WorkerApi.get_snapshot, "always")) and snapshot)

    def receive_argument(self, method):
        message = json.loads(self.stream.readline())
        assert message["method"] == method.__name__
        ((name, value),) = message["params"].items()
        return self._decode_value(value, get_type_hints(method)[name])

    def _decode_value(self, value, annotation):
        self._check_keys(value, inspect.type_info(annotation))
        return msgspec.json.decode(json.dumps(value), type=annotation)

    def _check_keys(self, value, type_info):
        children = []
        match type_info:
            case inspect.StructType(fields=fields, array_like=is_array):
                self.decoded_types.add(type_info.cls)
                assert is_array or value.keys() == {field.encode_name for field in fields}, type_info.cls
                values = value if is_array else [value[field.encode_name] for field in fields]
                children = zip(values, [field.type for field in fields], strict=True)
            case inspect.UnionType(types=types) if value is not None:
                children = [(value, member) for member in types]
            case inspect.VarTupleType(item_type=item_type):
                children = [(item, item_type) for item in value]
            case inspect.TupleType(item_types=item_types):
                children = zip(value, item_types, strict=True)
        for child, child_type in children:
            self._check_keys(child, child_type)


@pytest.fixture
def agent(jobs):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(TIMEOUT_SECONDS)
        listener.bind(f"\0{uuid.uuid4().hex}")
        listener.listen()
        yield StubAgent(jobs, listener)


def send_line(job):
    job.process.stdin.write(b"\n")
    job.process.stdin.flush()


STAGED_SCRIPT = """
    import os, sys, threading
    import torch
    import torch.distributed as dist
    rank = int(sys.argv[1])
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(3))
    input()
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
    batch_size = 5
    try:
        if batch_size % 2:
            raise ValueError("odd") from KeyError("cause")
    except ValueError:
        dist.destroy_process_group()
        sys.exit(3)
    """


def test_heartbeat_and_snapshots_match_their_records(jobs, agent):
    require_gloo_recorder()
    script = jobs.write_script(STAGED_SCRIPT)
    worker = agent.start_worker(script, 1)
    assert agent.receive_argument(AgentApi.register_worker) == "0:1"
    assert agent.wait_for_snapshot(lambda snapshot: snapshot.initializing_group).initializing_group.backend == "gloo"

    peer = jobs.start(script, 0, command=[sys.executable], stdin=subprocess.PIPE)
    snapshot = agent.wait_for_snapshot(lambda snapshot: snapshot.trace and snapshot.profile)
    assert (snapshot.rank, snapshot.trace.calls[0].inputs) == (1, ((3,),))
    assert {sample.stack[0].file for sample in snapshot.profile.samples} == {str(script)}
    assert agent.request(WorkerApi.get_snapshot, "never").trace is None
    assert agent.request(WorkerApi.get_heartbeat).has_process_group

    send_line(worker)
    (operation,) = agent.wait_for_snapshot(lambda snapshot: snapshot.p2p_operations).p2p_operations
    assert operation.channel == snapshots.P2PChannel("0:0", is_send=False, peer=0, tag=0)

    send_line(peer)
    snapshot = agent.receive_argument(AgentApi.report_final_snapshot)
    assert (snapshot.is_final, snapshot.exit_call.code, snapshot.working_directory) == (True, 3, str(jobs.directory))
    raised = snapshot.destroy_call.handled_exception
    assert (raised.exception.previous.type, raised.batch_sizes) == ("KeyError", {"batch_size": 5})
    record_types = {value for value in vars(snapshots).values() if isinstance(value, type(msgspec.Struct))}
    nccl_types = {snapshots.CurrentCall}  # decoded in tests/nccl, on the first use of a group
    assert record_types - agent.decoded_types == {msgspec.Struct, snapshots.WorkerIdentity, *nccl_types}


def test_worker_that_connects_to_the_store_reports_its_address(jobs, agent):
    with socket.socket() as unused_port:
        unused_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_port.getsockname()[1]}"
        code = f"import torch; torch.distributed.init_process_group('gloo', 'tcp://{address}', rank=1, world_size=2)"
        agent.start_worker("-c", code)
        agent.receive_argument(AgentApi.register_worker)
        snapshot = agent.wait_for_snapshot(lambda snapshot: snapshot.initializing_group)
    assert snapshot.initializing_group.store_address == address


def test_external_worker_sends_its_identity(jobs, agent):
    script = jobs.write_script("")
    agent.start_worker(script, "x", environment={"RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "5"}, is_external=True)
    identity = agent.receive_argument(AgentApi.register_external_worker)
    assert identity == snapshots.WorkerIdentity(1, 2, "5", (str(script), "x"))


def test_suppressed_error_is_sent_once_per_action(jobs, agent):
    script = """
        import sys, types
        sys.modules["torch.distributed.distributed_c10d"] = c10d = types.SimpleNamespace()
        c10d._world = types.SimpleNamespace(pg_names={object(): "0"})
        print("ready", flush=True)
        input()
        """
    worker = agent.start_worker(jobs.write_script(script))
    agent.receive_argument(AgentApi.register_worker)
    worker.wait_until(lambda: worker.stdout)
    ((action, error),) = agent.request(WorkerApi.get_heartbeat).suppressed_errors.items()
    assert (action, error.partition("(")[0]) == ("get a group's sequence number", "AttributeError")
    assert agent.request(WorkerApi.get_heartbeat).suppressed_errors == {}


def test_worker_imports_no_heavy_module_and_hides_its_own(jobs, agent):
    worker = agent.start_worker("-c", "import sys; print(*sys.modules)").wait()
    packages = {name.partition(".")[0] for name in worker.stdout.split()}
    assert "faulthandler" in packages
    assert not packages & {"rankrun", "logging", "asyncio", "threading", "socket", "inspect", "msgspec"}
