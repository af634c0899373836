"""A search as work for the engine: the branches that it yields become edges of the tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from decodecli.decoding import footprint
from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.strategy import Search
from decodecli.engine.edges import Edge, Prediction
from decodecli.engine.ticket import Steps, Ticket
from decodecli.errors import OUT_OF_MEMORY, StepError


def ticket_for(
    job: Job,
    search: Callable[[Job, Branch], Search],
    *,
    rows: int = 1,
    layers: frozenset[int] = frozenset(),
    course: tuple[int, ...] = (),
) -> Ticket:
    """`course` is the tokens that the search is expected to go through first. They are read in chunks."""
    ticket: Ticket = Ticket(
        lambda: _steps(job, search, layers | job.rules.layers, course, ticket),
        job.rules.contexts,
        rows,
        footprint.sizes(job, rows),
    )
    return ticket


def _steps(
    job: Job, search: Callable[[Job, Branch], Search], layers: frozenset[int], course: tuple[int, ...], ticket: Ticket
) -> Steps:
    clock = ticket.clock
    if job.rules.room < 1:
        job.root.finish_reason = "context"
        job.results = [job.root]
        return

    searching = search(job, job.root)
    branches: Sequence[Branch] = ()
    edges: list[Edge] = []
    try:
        branches = next(searching)
        while True:
            if not _on_course(branches, course):
                course = ()
            ahead = _course_ahead(branches[0], course)
            for method in job.methods if job.follows_one_path and not course else ():
                ahead = ahead or (yield from method.guess(branches[0], edges, ticket.spare_rows))
            edges = [edge for branch in branches for edge in _edges(branch, layers)]
            asked = [replace(edge, ahead=ahead) for edge in edges] if ahead else edges
            held = [edge for method in job.methods for edge in method.holds(branches[0])]
            try:
                predictions = yield [*asked, *held]
            except StepError as failure:
                raise StepError(f"step {branches[0].length + 1}: {failure}") from None
            branches = _choose(searching, branches, predictions[: len(edges)])
            # Several branches are candidates; only what they grew from is settled.
            job.leader = branches[0] if len(branches) == 1 else branches[0].parent or job.root
            if job.leader.length and clock.first_token is None:
                clock.first_token = clock.elapsed
    except StopIteration as done:
        job.results = done.value
        if clock.first_token is None:
            clock.first_token = clock.elapsed
    except StepError as error:
        job.error = str(error)
    except MemoryError:
        job.error = f"step {job.leader.length + 1}: {OUT_OF_MEMORY}"
    finally:
        searching.close()


def _choose(searching: Search, branches: Sequence[Branch], predictions: Sequence[Prediction]) -> Sequence[Branch]:
    """Lend each branch its predictions, while the search decides which branches it wants next."""
    contexts = len(predictions) // len(branches)
    for place, branch in enumerate(branches):
        branch.predictions = tuple(predictions[place * contexts : (place + 1) * contexts])
        branch.nodes = tuple(prediction.node for prediction in branch.predictions)
    try:
        return next(searching)
    finally:
        for branch in branches:
            branch.predictions = ()


def _on_course(branches: Sequence[Branch], course: tuple[int, ...]) -> bool:
    branch = branches[0]
    if len(branches) > 1 or branch.length > len(course):
        return False
    return branch.last is None or branch.last.token == course[branch.length - 1]


def _course_ahead(branch: Branch, course: tuple[int, ...]) -> tuple[int, ...]:
    rules = branch.job.rules
    end = min(branch.length + footprint.CHUNK, rules.view_at(branch.length).stop - len(rules.start))
    return course[branch.length : end - 1]


def _edges(branch: Branch, layers: frozenset[int]) -> list[Edge]:
    """One for each context. Only the first is asked for hidden states."""
    rules = branch.job.rules
    view = rules.view_at(branch.length)
    if branch.parent is not None and view == rules.view_at(branch.parent.length):
        edges = [Edge(node, (branch.choice.token,)) for node in branch.parent.nodes]
    else:
        # The branch is the root, or the window has moved, so all that is in view is read from the origin.
        in_view = tuple(branch.history()[view.start :].tolist())
        edges = [replace(rules.contexts[0], tokens=in_view), *rules.contexts[1:]]
    if layers:
        edges[0] = replace(edges[0], layers=edges[0].layers | layers)
    return edges
