"""Assigns node ranks and global ranks."""

from collections import Counter, deque
from collections.abc import Sequence

from rankrun.cluster.protocol import AgentInfo
from rankrun.model.attempts import AttemptState, RankAssignment


def order_agents(agents: Sequence[AgentInfo]) -> list[AgentInfo]:
    """Return `agents` in node rank order, keeping the relative order of those with a preferred node rank.

    New agents fill the gaps first, so that the others keep their node ranks; any that remain go last.
    """
    agents = sorted(agents, key=lambda agent: (agent.preferred_node_rank or 0, agent.rendezvous_rank))
    new_agents = deque(agent for agent in agents if agent.preferred_node_rank is None)
    ordered: list[AgentInfo] = []
    for agent in agents:
        if agent.preferred_node_rank is not None:
            while new_agents and len(ordered) < agent.preferred_node_rank:
                ordered.append(new_agents.popleft())
            ordered.append(agent)
    return [*ordered, *new_agents]


def assign_ranks(
    agents: Sequence[AgentInfo], state: AttemptState, store_host: str, store_port: int, uses_agent_store: bool
) -> dict[AgentInfo, RankAssignment]:
    """Assign consecutive ranks to `agents`, which are in node rank order."""
    role_sizes: Counter[str] = Counter()
    for agent in agents:
        role_sizes[agent.role] += agent.local_world_size
    world_size = role_sizes.total()
    assignments = {}
    assigned_counts: Counter[str] = Counter()
    for node_rank, agent in enumerate(agents):
        assignments[agent] = RankAssignment(
            state=state,
            node_count=len(agents),
            node_rank=node_rank,
            first_rank=assigned_counts.total(),
            local_world_size=agent.local_world_size,
            world_size=world_size,
            first_role_rank=assigned_counts[agent.role],
            role_world_size=role_sizes[agent.role],
            store_host=store_host,
            store_port=store_port,
            uses_agent_store=uses_agent_store,
        )
        assigned_counts[agent.role] += agent.local_world_size
    return assignments
