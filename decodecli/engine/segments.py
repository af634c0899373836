"""Splits the uncomputed nodes of the prefix cache into the sequences of a batch, so that no token is computed twice."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from decodecli.engine.prefix_cache import Node
from decodecli.engine.task import PendingLogits
from decodecli.models.logits import SUMMARY_ONLY, LogitsSpec
from decodecli.models.runners.contract import ForwardInput, Resumes

# A recurrent model repeats up to this many common tokens, such as a BOS, since sharing them would take further passes.
_MOST_REPEATED = 4


@dataclass(eq=False)
class Segment:
    """Consecutive nodes that go through the model as one sequence of a batch."""

    nodes: list[Node]  # Each node is the parent of the next.
    target: Node  # The node that a request needs. It is the last node, unless the segment was cut at a fork.
    input: ForwardInput


def next_segments(pending: Iterable[PendingLogits]) -> list[Segment]:
    """The segments that can run now. A segment that forks from the middle of another has to wait for the next pass."""
    need_logits: dict[Node, LogitsSpec] = {}
    need_hidden: dict[Node, frozenset[int]] = {}
    for one in pending:
        for node in one.missing_logits():
            spec = one.request.spec
            if node.logits is not None:  # These logits will be replaced, and other requests may rely on what they have.
                spec |= LogitsSpec(not node.logits.stays_on_device, frozenset(node.logits.exits))
            need_logits[node] = spec | need_logits.get(node, spec)
        for node in one.missing_hidden():
            need_hidden[node] = one.layers | need_hidden.get(node, frozenset())

    segments = []
    for target, nodes in _paths_to({**need_logits, **need_hidden}).items():
        before = nodes[0].parent
        assert before is not None
        specs = [need_logits[node] for node in nodes if node in need_logits]
        forward_input = ForwardInput(
            tokens=tuple(node.token for node in nodes),
            state=before.state,
            source=target.root.source if before.state is None else (),
            layers=frozenset().union(*(need_hidden[node] for node in nodes if node in need_hidden)),
            logits_at=tuple(offset for offset, node in enumerate(nodes, -len(nodes)) if node in need_logits),
            spec=reduce(or_, specs) if specs else SUMMARY_ONLY,
        )
        segments.append(Segment(nodes, target, forward_input))
    return segments


def _paths_to(targets: Collection[Node]) -> dict[Node, list[Node]]:
    """For each target that can run now, the nodes that lead to it from the nearest cached KV state.

    Deeper targets are handled first, so that a target on the way to a deeper one needs no path of its own.
    """
    paths: dict[Node, list[Node]] = {}
    path_through: dict[Node, list[Node]] = {}
    for target in sorted(targets, key=lambda node: -node.depth):
        if target in path_through:
            continue
        # An attention model resumes "anywhere", a recurrent one only "at_ends", and one with no cache "never".
        resumes = target.root.runner.capabilities.resumes
        path = [target]
        fork = None  # The node at which this path leaves one that was planned earlier.
        while fork is None and (parent := _parent_to_compute(path[-1], targets)):
            if parent in path_through and _is_worth_sharing(parent, path_through[parent], resumes):
                fork = parent
            else:
                path.append(parent)
        path.reverse()
        path_through.update(dict.fromkeys(path, path))
        if fork is None or fork.state is not None:
            paths[target] = path
        elif resumes == "at_ends":
            # A recurrent model saves a state only at a sequence's end, so the earlier path is cut at the fork.
            earlier = path_through[fork]
            del earlier[fork.depth - earlier[0].depth + 1 :]
        # If the fork has no state yet, this path waits for the next pass.
    # The targets' own order keeps each task's rows together, and in the same places from one pass to the next.
    return {target: paths[target] for target in targets if target in paths}


def _is_worth_sharing(fork: Node, earlier: list[Node], resumes: Resumes) -> bool:
    """Whether a path should start from an earlier one at `fork`, rather than compute their common tokens again."""
    if resumes == "at_ends" and fork.state is None:
        return fork.depth - earlier[0].depth >= _MOST_REPEATED
    return resumes != "never"


def _parent_to_compute(node: Node, targets: Collection[Node]) -> Node | None:
    """The node's parent, if the parent has to run in the same segment."""
    parent = node.parent
    if parent is None or parent.parent is None:
        return None
    # The parent is included if it has no KV state, or if both nodes have one and are rerun for their logits or hidden
    # states. A new token never follows a rerun node, because it would extend a duplicate state that is then discarded.
    both_recomputed = node.state is not None and parent in targets
    return parent if parent.state is None or both_recomputed else None
