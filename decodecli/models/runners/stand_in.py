"""A runner for a second model, whose vocabulary lacks tokens that the main model has."""

from collections.abc import Sequence
from dataclasses import replace

from decodecli.models.runners.contract import ForwardInput, ForwardOutput, Runner


class StandInRunner:
    """Runs a model on another model's ids, and feeds it a stand-in for each token that it lacks.

    One token replaces one, so that both models keep the same positions. The logits are the model's own.
    """

    def __init__(self, runner: Runner, lacked: Sequence[int], stand_in: int) -> None:
        self.lacked = tuple(lacked)
        self.stand_in = stand_in
        self._replacements = dict.fromkeys(lacked, stand_in)
        self._runner = runner
        self.name = runner.name
        self.backend = runner.backend
        self.device = runner.device
        self.dtype = runner.dtype
        self.shape = runner.shape
        self.capabilities = runner.capabilities

    @property
    def pass_count(self) -> int:
        return self._runner.pass_count

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        known = [replace(seq, tokens=self._known(seq.tokens), source=self._known(seq.source)) for seq in inputs]
        return self._runner.forward(known)

    def track_tokens(self, tokens: Sequence[int]) -> None:
        self._runner.track_tokens(tokens)

    def set_pool_size(self, size: int) -> None:
        self._runner.set_pool_size(size)
        self.shape = self._runner.shape

    def _known(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._replacements.get(token, token) for token in tokens)
