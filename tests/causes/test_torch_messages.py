"""Match the catalog against exceptions that the installed torch raises."""

import argparse
import io
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankrun.causes.matching import match_case


def serialize_value(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def modify_in_place():
    result = torch.ones(2, requires_grad=True).exp()
    result.add_(1).sum().backward()


def listen_on_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dist.TCPStore("127.0.0.1", listener.getsockname()[1], 1, is_master=True)


FAULTS = {
    "host-oom/None": lambda: torch.empty(2**58),
    "missing-file/None": lambda: torch.save(1, "/no/such/directory/last.pt"),
    "port-in-use/None": listen_on_port_in_use,
    "process-group-misuse/None": dist.barrier,
    "rendezvous-env-missing/init-method": lambda: dist.init_process_group("gloo", "tcp://127.0.0.1:1"),
    "script-error/batch-of-one": lambda: nn.BatchNorm1d(2)(torch.ones(1, 2)),
    "script-error/collate": lambda: torch.utils.data.default_collate([torch.ones(1), torch.ones(2)]),
    "script-error/corrupt-checkpoint": lambda: torch.load(io.BytesIO(serialize_value(torch.ones(9))[:-50])),
    "script-error/dtype-mismatch": lambda: nn.Linear(2, 2)(torch.ones(1, 2).double()),
    "script-error/empty-dataset": lambda: torch.utils.data.DataLoader([], shuffle=True),
    "script-error/in-place": modify_in_place,
    "script-error/index-range": lambda: nn.Embedding(2, 2)(torch.tensor([2])),
    "script-error/meta-tensor": lambda: nn.Linear(2, 2, device="meta").to("cpu"),
    "script-error/no-gradient": lambda: torch.ones(()).backward(),
    "script-error/not-wrapped": lambda: nn.ReLU().module,
    "script-error/pickling": lambda: serialize_value(lambda: 0),
    "script-error/shape-mismatch": lambda: nn.Linear(2, 2)(torch.ones(1, 3)),
    "script-error/state-dict": lambda: nn.Linear(2, 2).load_state_dict(nn.Linear(2, 3).state_dict()),
    "script-error/state-dict-prefix": lambda: nn.Linear(2, 2).load_state_dict({"module.bias": torch.ones(2)}),
    "script-error/weights-only": lambda: torch.load(io.BytesIO(serialize_value(argparse.Namespace()))),
}


@pytest.mark.parametrize("expected", FAULTS)
def test_real_exception_matches_expected_case(expected):
    with pytest.raises(Exception) as raised:  # noqa: PT011 - the type is part of what is matched
        FAULTS[expected]()
    case = match_case(raised.exconly()).case
    assert f"{case.id}/{case.name}" == expected
