"""What `diff` found, and the verdict that sums it up. docs/diff.md describes the JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from decodecli.diffing.check import Check
from decodecli.diffing.divergence import Measurement
from decodecli.diffing.weights import SMALL_BELOW, nats
from decodecli.records.output import Output, Shown, strict_json

CHECKS = ("template", "tokenizer", "stop_tokens", "weights", "arithmetic", "sampler", "answers")
FAULTS = ("template", "tokenizer", "stop_tokens", "sampler")  # A faithful export has no difference in these.

_SUBJECTS = {
    "template": "the chat template differs",
    "tokenizer": "the tokenizer differs",
    "stop_tokens": "the stop tokens differ",
    "weights": "the weights differ",
    "arithmetic": "the arithmetic differs",
    "sampler": "the sampler differs",
    "answers": "the answers differ",
}
# The verdict ranks causes by their KL. A cause that has none ranks as if it had this one.
_RANKS_AS = {"stop_tokens": 0.5, "template": 0.4, "tokenizer": 0.4, "sampler": 0.3, "answers": -1.0}
_IN_SOME_PROMPTS = 0.05


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """One candidate against the reference."""

    candidate: str
    reference: str
    label: str  # A short name that is unique among the candidates. It is the profile of the candidate's records.
    checks: Mapping[str, Check]
    size: int | None = None  # The bytes of the weights on disk.
    quantization: str | None = None
    profile: str = ""  # The profile that wrote the texts, and whose sampler `after_sampler` applies.
    given_texts: int = 0  # The number of texts that are the prompts' references.
    measured: Measurement | None = field(default=None, compare=False)

    @property
    def kl(self) -> float | None:
        return self.measured.total.kl if self.measured else None

    @property
    def kl_low(self) -> float | None:
        return self.measured.total.kl_low if self.measured else None

    @property
    def kl_high(self) -> float | None:
        return self.measured.total.kl_high if self.measured else None

    @property
    def same_top(self) -> float | None:
        return self.measured.total.same_top if self.measured else None

    @property
    def records(self) -> list[Output]:
        """Both models' records of each text that holds one of the worst tokens."""
        return self.measured.records if self.measured else []

    @property
    def faults(self) -> list[str]:
        """The checks that differ, of those in which a faithful export never does."""
        return [name for name in FAULTS if self.checks[name].status == "differs"]

    @property
    def unchecked(self) -> list[str]:
        """The checks that apply to this candidate, but could not be made."""
        skipped = {name: check for name, check in self.checks.items() if check.status == "skipped"}
        return [name for name, check in skipped.items() if check.figures.get("applies", True)]

    @property
    def causes(self) -> list[str]:
        """The checks that differ, starting with the one that matters most."""

        def size(name: str) -> float:
            figures = self.checks[name].figures
            if name in _RANKS_AS:
                return _RANKS_AS[name] if figures.get("every_prompt", True) else _IN_SOME_PROMPTS
            return float(figures["kl"] if figures.get("kl") is not None else "inf")

        return sorted(
            (name for name, check in self.checks.items() if check.status == "differs"), key=size, reverse=True
        )

    @property
    def verdict(self) -> str:
        causes = self.causes
        is_small = self.kl is not None and self.kl < SMALL_BELOW
        only_rounding = all(
            name == "arithmetic" or figures.get("cause") == "quantization" or figures.get("within_noise")
            for name, figures in ((name, self.checks[name].figures) for name in causes)
        )
        if not causes:
            clauses = ["no difference was found" + ("" if self.kl is None else f" (KL {nats(self.kl)})")]
        elif is_small and only_rounding and (rounding := [name for name in causes if name != "answers"]):
            shares = " and ".join(f"the {name} ({nats(self.checks[name].figures['kl'])})" for name in rounding)
            clauses = [f"only rounding differs, in {shares}, for a KL of {nats(self.kl or 0)} in all"]
        else:
            first, *others = causes
            # A sampler's first sentence has two clauses: what was sent, and what ran.
            finding = self.checks[first].detail.partition(". " if first == "sampler" else "; ")[0]
            clauses = [f"{_SUBJECTS[first]}: {finding}"]
            clauses += [f"besides, {' and '.join(map(self._briefly, others))}"] if others else []
        if unchecked := self.unchecked:
            *most, last = (name.replace("_", " ") for name in unchecked)
            clauses.append(f"the {', '.join(most)}{' and ' * bool(most)}{last} could not be checked")
        sentence = "; ".join(clauses)
        return f"{sentence[0].upper()}{sentence[1:]}."

    def _briefly(self, name: str) -> str:
        if self.checks[name].figures.get("cause") in ("setting", "tensor"):
            return self.checks[name].detail
        value = self.checks[name].figures.get("kl")
        return _SUBJECTS[name] + ("" if value is None else f" (KL {nats(value)})")

    def failures(self, max_kl: float | None = None) -> list[str]:
        """The reasons for which `--check` fails. A limit that could not be tested is one of them."""
        found = [_SUBJECTS[name] for name in self.faults]
        if max_kl is not None and self.kl is None:
            found.append("its KL could not be measured")
        elif max_kl is not None and not (self.kl or 0) <= max_kl:
            found.append(f"its KL of {self.kl:.4g} is above {max_kl:g}")
        return found

    def to_dict(self) -> dict[str, Any]:
        names = (
            "candidate",
            "reference",
            "label",
            "verdict",
            "size",
            "quantization",
            "kl",
            "kl_low",
            "kl_high",
            "same_top",
        )
        fields = {name: getattr(self, name) for name in names}
        fields["checks"] = {name: check.to_dict() for name, check in self.checks.items()}
        fields |= {"divergence": None, "worst": []}
        if measured := self.measured:
            divergence = {name: asdict(one) for name, one in {"all": measured.total, **measured.parts}.items()}
            if measured.after_sampler:
                sampler = {"profile": self.profile, "changed_draws": measured.changed_draws}
                divergence["after_sampler"] = asdict(measured.after_sampler) | sampler
            fields |= {"divergence": divergence, "worst": list(map(asdict, measured.worst))}
        return dict(strict_json(fields))

    def __repr__(self) -> str:
        return f"<Comparison of {self.candidate}: {self.verdict}>"


def not_asked(detail: str) -> Check:
    """A check that has nothing to test for this candidate, so that the verdict does not miss it."""
    return Check("skipped", detail, figures={"applies": False})


class Diff(list[Comparison], Shown):
    """A comparison for each candidate, in the order given. `decodecli.diff` makes one."""

    @property
    def records(self) -> list[Output]:
        """The records of every candidate's worst tokens. The reference's record of a text comes only once."""
        return list({(one.id, one.profile): one for comparison in self for one in comparison.records}.values())

    def to_dict(self) -> list[dict[str, Any]]:
        """What `decode diff --format json` prints."""
        return [comparison.to_dict() for comparison in self]
