"""A view of an output that is still being generated, for streaming and for live displays."""

from collections.abc import Callable, Iterator

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.records.output import Output, Token
from decodecli.records.thinking import ThoughtScan, after_last_thought
from decodecli.workbench.recording import as_tokens, unfinished_record
from decodecli.workbench.request import Request


class Partial:
    """The best branch so far of one job that has been submitted, and whose output has not been returned yet."""

    def __init__(self, request: Request, job: Job) -> None:
        self.id = request.prompt.id
        self.profile = request.plan.profile.name
        self.sample = job.sample
        self.ended = job.ended
        self._request = request
        self._job = job
        self._branch = job.results[0] if job.results else job.leader

    @property
    def length(self) -> int:
        """The number of tokens so far."""
        return self._branch.length

    @property
    def text(self) -> str:
        """The text so far, without what a stop string or backtracking could still remove.

        A search with several hypotheses may still switch to another one.
        """
        branch = self._branch if self.ended else self._settled()
        text = "".join(step.decoded.piece for step in branch.lineage())
        return text[: len(text) - _held_back(branch)]

    @property
    def answer(self) -> str:
        """The end of `text` that follows the thought. It is all of `text` if there is no thought."""
        branch = self._branch if self.ended else self._settled()
        if not branch.thought.has_thought:
            return self.text
        spans = [span for step in branch.lineage() for span in step.decoded.spans]
        text = after_last_thought([*spans, *branch.thought.flush()])
        return text[: max(len(text) - _held_back(branch), 0)]

    @property
    def first_scan(self) -> ThoughtScan:
        """A splitter of thought and answer at the output's start, for a program that reads `sure_tokens`."""
        return self._job.rules.first_scan

    def sure_tokens(self, start: int = 0) -> list[Token]:
        """The tokens from position `start` on that are certain to be in the finished output, with the same text.

        A search that ranks its outputs has no such tokens until it ends.
        """
        profile = self._request.plan.profile
        if profile.selection.select or not profile.strategy.keeps_its_choices:
            return []
        branch = self._settled()
        held_back = _held_back(branch)
        # A token is not final while a stop string could cut its text, or while it ends inside a character.
        while branch.length > start and branch.parent and (held_back > 0 or branch.decoded.detokenizer.pending):
            held_back -= len(branch.decoded.piece)
            branch = branch.parent
        steps = branch.lineage(branch.length - start)
        return as_tokens([step.choice for step in steps], [step.decoded.piece for step in steps], branch.tokenizer)

    @property
    def output(self) -> Output:
        """The record so far, whose `error` says that it is unfinished. It can be saved, and branched from."""
        index = 0 if self._request.plan.profile.strategy.ranks_outputs else self.sample
        return unfinished_record(self._request, self._job, self._branch, index)

    def _settled(self) -> Branch:
        """The longest start of the branch that no method can undo by backtracking."""
        starts = (method.settled(self._branch) for method in self._job.methods)
        return min(starts, key=lambda branch: branch.length, default=self._branch)


def _held_back(branch: Branch) -> int:
    return branch.scan.undecided if branch.scan else 0


Watcher = Callable[[Iterator[Partial]], None]
