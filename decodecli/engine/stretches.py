"""Which tokens a pass must read, so that none is read twice."""

from collections.abc import Iterable
from dataclasses import dataclass

from decodecli.engine.edges import Demand
from decodecli.engine.node import Node
from decodecli.models.runners.contract import ForwardInput


@dataclass(eq=False)
class Stretch:
    """Nodes in a row that the model reads as one feed."""

    nodes: list[Node]  # In order.
    goal: Node  # The node that it is read for: its last, unless it was cut short at a fork.
    feed: ForwardInput


def next_pass(demands: Iterable[Demand]) -> list[Stretch]:
    """The stretches that can be read now. One that starts inside another waits for the pass after."""
    scored: dict[Node, None] = {}
    layers: dict[Node, frozenset[int]] = {}
    for demand in demands:
        scored.update(dict.fromkeys(demand.without_logits()))
        for node in demand.without_hidden():
            layers[node] = demand.layers | layers.get(node, frozenset())

    stretches = []
    for goal, nodes in _claim({**scored, **layers}).items():
        before = nodes[0].parent
        assert before is not None
        feed = ForwardInput(
            tokens=tuple(node.token for node in nodes),
            state=before.state,
            source=goal.origin.source if before.state is None else (),
            layers=frozenset().union(*(layers[node] for node in nodes if node in layers)),
            logits_at=tuple(offset for offset, node in enumerate(nodes, -len(nodes)) if node in scored),
        )
        stretches.append(Stretch(nodes, goal, feed))
    return stretches


def _claim(wanted: dict[Node, object]) -> dict[Node, list[Node]]:
    """For each goal, the nodes that lead to it from a state. The deepest go first, and take others along."""
    claims: dict[Node, list[Node]] = {}
    claimed: dict[Node, list[Node]] = {}  # For each node, the claim that it is in.
    for goal in sorted(wanted, key=lambda node: -node.depth):
        if goal in claimed:
            continue
        resumes = goal.origin.runner.capabilities.resumes
        nodes = [goal]
        fork = None
        while fork is None and (parent := _must_read_before(nodes[-1], wanted)):
            if parent in claimed and resumes != "never":
                fork = parent
            else:
                nodes.append(parent)
        nodes.reverse()
        claimed.update(dict.fromkeys(nodes, nodes))
        if fork is None or fork.state is not None:
            claims[goal] = nodes
        elif resumes == "at_ends":
            _end_at(fork, claimed[fork])
    # The order of asking keeps each job's rows together, and in the same places from pass to pass.
    return {goal: claims[goal] for goal in wanted if goal in claims}


def _must_read_before(node: Node, wanted: dict[Node, object]) -> Node | None:
    """The node's parent, if that belongs in the same feed."""
    parent = node.parent
    if parent is None or parent.parent is None:
        return None
    # A new token must follow the state that the tree keeps, so it never shares a feed with tokens read again.
    both_read_again = node.state is not None and parent in wanted
    return parent if parent.state is None or both_read_again else None


def _end_at(fork: Node, nodes: list[Node]) -> None:
    """Cut a claim short, so that the runner saves a state for all the paths that part there."""
    del nodes[fork.depth - nodes[0].depth + 1 :]
