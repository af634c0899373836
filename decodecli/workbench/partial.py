"""An output that is still being written."""

from collections.abc import Callable, Iterator

from decodecli.decoding.job import Job
from decodecli.decoding.spelling import settled_pieces, settled_text
from decodecli.records.output import Output, Token
from decodecli.workbench.request import Request, as_tokens


class Partial:
    """What a `watch` function is shown of each search that has been submitted and not yet given out."""

    def __init__(self, request: Request, job: Job) -> None:
        self.id = request.prompt.id
        self.profile = request.plan.profile.name
        self.sample = job.sample
        self.ended = request.tickets[job].ended
        self._request = request
        self._job = job
        self._branch = job.results[0] if job.results else job.leader

    @property
    def length(self) -> int:
        """In tokens."""
        return self._branch.length

    @property
    def text(self) -> str:
        """Less whatever a stop could still cut, or a ban take back. A search may yet prefer another hypothesis."""
        return settled_text(self._branch if self.ended else self._job.settled(self._branch))

    def sure_tokens(self, start: int = 0) -> list[Token]:
        """From position `start` on, the tokens that the finished output will hold just as they are.

        A search that ranks its outputs has none until it ends.
        """
        profile = self._request.plan.profile
        if profile.selection.select or not profile.strategy.keeps_its_choices:
            return []
        branch = self._job.settled(self._branch)
        texts = settled_pieces(branch)[start:]
        choices = [step.choice for step in branch.ancestor(start + len(texts)).lineage(len(texts))]
        return as_tokens(choices, texts, self._job.rules.cursor.codec)

    @property
    def output(self) -> Output:
        """Its record so far, whose `error` says that it is unfinished. It can be branched from, and saved."""
        index = 0 if self._request.plan.profile.strategy.ranks_outputs else self.sample
        return self._request.unfinished(self._job, self._branch, index)


Watcher = Callable[[Iterator[Partial]], None]
