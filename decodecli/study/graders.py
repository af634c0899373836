"""All the rules of one report. Several may grade one output, and each task may have rules of its own."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from decodecli.errors import DecodeError, InputError, Option, suggest
from decodecli.records.saved import Saved, listed
from decodecli.study.grading import GRADE_TIMEOUT, SCORE, Grade, Grader, GradeRule, grader_for

_FOR_A_TASK = re.compile(r"([^:=]+)=(.+)", re.DOTALL)  # A rule's own argument comes after a colon.


class Graders:
    """A task is a value of the `--by` field. Among a task's rules, the last is the main one, which gives `accuracy`."""

    def __init__(self, rules: Sequence[GradeRule], timeout: float = GRADE_TIMEOUT) -> None:
        self._by_task: dict[str | None, dict[str, Grader]] = {}  # The inner keys name the rules' scores.
        for at, rule in enumerate(rules):
            if rule not in rules[at + 1 :]:
                for_a_task = _FOR_A_TASK.fullmatch(rule) if isinstance(rule, str) else None
                task, rule = for_a_task.groups() if for_a_task else (None, rule)
                own = self._by_task.setdefault(task, {})
                grader = grader_for(rule, timeout)
                own[_unused(SCORE + grader.score_name, own)] = grader
        self.every = [grader for own in self._by_task.values() for grader in own.values()]
        self.tasks = [task for task in self._by_task if task is not None]
        self._submitted: list[str | None] = []  # The task of each record since the last `collect`.
        self._seen: dict[str | None, None] = {}  # The tasks of all the records.
        self._useful: set[Grader] = set()  # The graders that have given a grade.
        self._owners: dict[tuple[str | None, str], str] = {}  # The rule that first gave each score, within a task.

    @property
    def name(self) -> str:
        named = [(task, grader.name) for task, own in self._by_task.items() for grader in own.values()]
        return ", ".join(rule if task is None else f"{task}={rule}" for task, rule in named)

    @property
    def main_graders(self) -> list[Grader]:
        return [self.main(task) for task in self._by_task]

    @property
    def same_as_accuracy(self) -> str | None:
        """The name of the main rule's score, if there are several rules and no task has its own."""
        return list(self._by_task[None])[-1] if len(self.every) > 1 and not self.tasks else None

    def of(self, task: str | None) -> list[Grader]:
        return list(self._by_task.get(self._key(task), {}).values())

    def main(self, task: str | None) -> Grader:
        return self.of(task)[-1]

    def possible_scores(self, references: Sequence[object] | None = None) -> list[str] | None:
        """The named scores that prompts with these references can get, or None if only grading will tell."""
        names = [name for own in self._by_task.values() if len(own) > 1 for name in own]
        for grader in self.every:
            if (more := grader.possible_scores(references)) is None:
                return None
            names += more
        return names

    def submit(self, record: Saved, task: str | None) -> None:
        self._submitted.append(task)
        self._seen[task] = None
        for grader in self.of(task):
            grader.submit(record)

    def collect(self) -> list[Grade | None]:
        """The main rule's grade of each record since the last call, with the scores of all its rules."""
        if without := [task for task in self._seen if not self.of(task)]:
            self._check_tasks_exist()
            fixes = [Option("add {}", "grade", f"{task}=RULE") for task in without[:1] if task is not None]
            cause = (
                f"--grade: there is no rule for {listed([task or 'records without that field' for task in without])}"
            )
            raise DecodeError(cause, *fixes, Option("give the rest one with {}", "grade", "RULE"))
        collected = {grader: grader.collect() for grader in self.every}
        self._useful.update(grader for grader, grades in collected.items() if any(grades))
        waiting = {grader: iter(grades) for grader, grades in collected.items()}
        keys, self._submitted = map(self._key, self._submitted), []
        return [
            self._joined(key, {name: next(waiting[grader]) for name, grader in self._by_task[key].items()})
            for key in keys
        ]

    def check_all_used(self) -> None:
        """Refuse a rule that has graded nothing, once all the records are in."""
        self._check_tasks_exist()
        for grader in [grader for task in self._seen for grader in self.of(task) if grader not in self._useful][:1]:
            fixes = "give the prompts a `reference`", "grade by field:NAME or command:CMD"
            raise InputError(f"--grade {grader.name}: no record has a reference to compare with", *fixes)

    def _check_tasks_exist(self) -> None:
        seen = [task for task in self._seen if task is not None]
        for task in [task for task in self.tasks if task not in map(self._key, seen)][:1]:
            fix = suggest(task, seen) or f"there are {listed(seen) or 'no values'}"
            raise DecodeError(f"--grade {task}=...: no record has the value {task!r} in the field of --by", fix)

    def _key(self, task: str | None) -> str | None:
        """The entry that holds a task's rules. A task that is a file may be named without its folder and ending."""
        if task is None or not self.tasks:
            return None
        return next((name for name in (task, PurePath(task).stem) if name in self._by_task), None)

    def _joined(self, key: str | None, grades: Mapping[str, Grade | None]) -> Grade | None:
        *earlier, main = grades.values()
        if main is None or not earlier:
            return main
        given = {rule: grade for rule, grade in grades.items() if grade}
        scores = {rule: grade.score for rule, grade in given.items()}
        for rule, grade in given.items():
            for name, score in grade.scores.items():
                is_own = name not in grades and self._owners.setdefault((key, name), rule) == rule
                scores[name if is_own else f"{rule}.{name.removeprefix(SCORE)}"] = score
        return replace(main, scores=scores)


def _unused(name: str, taken: Iterable[str]) -> str:
    used = set(taken)
    numbered = (f"{name}_{number}" for number in range(2, len(used) + 2))
    return next(one for one in (name, *numbered) if one not in used)
