"""Script fragments and report accessors for the hang tests."""

from launching import GLOO

DDP = (
    GLOO
    + """\
from torch import nn
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
def step():
    model(torch.randn(2, 4)).sum().backward()
"""
)
BARRIER_IN_FINALLY = """
    try:
        if rank == 1:
            open("labels.csv")
        dist.all_reduce(torch.ones(4))
    finally:
        dist.barrier()
    """


def get_location_source(cause):
    return cause["location"]["source"]


def get_sources_by_ranks(cause):
    return {tuple(location["ranks"]): location["frame"]["source"] for location in cause["places"]}
