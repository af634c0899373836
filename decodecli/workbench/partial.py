"""A view of an output that is still being generated, for streaming and for live displays."""

from collections.abc import Callable, Iterator

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.records.output import Output, Token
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
        pieces, held_back = _detokenize(self._branch if self.ended else self._settled())
        text = "".join(pieces)
        return text[: len(text) - held_back]

    def sure_tokens(self, start: int = 0) -> list[Token]:
        """The tokens from position `start` on that are certain to be in the finished output, with the same text.

        A search that ranks its outputs has no such tokens until it ends.
        """
        profile = self._request.plan.profile
        if profile.selection.select or not profile.strategy.keeps_its_choices:
            return []
        branch = self._settled()
        pieces, held_back = _detokenize(branch)
        # A token is not final while a stop string could cut its text, or while it ends inside a character.
        while branch.parent and branch.detokenized and (held_back > 0 or branch.detokenized[1].pending):
            held_back -= len(pieces.pop())
            branch = branch.parent
        choices = [step.choice for step in branch.lineage(branch.length - start)]
        return as_tokens(choices, pieces[start:], branch.tokenizer)

    @property
    def output(self) -> Output:
        """The record so far, whose `error` says that it is unfinished. It can be saved, and branched from."""
        index = 0 if self._request.plan.profile.strategy.ranks_outputs else self.sample
        return unfinished_record(self._request, self._job, self._branch, index)

    def _settled(self) -> Branch:
        """The longest start of the branch that no method can undo by backtracking."""
        starts = (method.settled(self._branch) for method in self._job.methods)
        return min(starts, key=lambda branch: branch.length, default=self._branch)


def _detokenize(branch: Branch) -> tuple[list[str], int]:
    """Each token's text, and the number of characters at the end that are, or may become, part of a stop string."""
    scan = branch.scan
    return branch.detokenize()[0], (scan.cut or scan.undecided(branch.job.rules.stop_strings)) if scan else 0


Watcher = Callable[[Iterator[Partial]], None]
