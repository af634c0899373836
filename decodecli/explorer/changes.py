"""All that a person can do to make a new line. Each raises `DecodeError`, and changes nothing, if it cannot be done."""

import re
import secrets
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from decodecli import DecodeError
from decodecli.explorer import turning
from decodecli.explorer.line import Line
from decodecli.explorer.recipes import Fork, Question, Recipe, Settings, Start
from decodecli.explorer.session import EXPLAINED, Session
from decodecli.profiles.common import FIXED_IN_A_BRANCH
from decodecli.profiles.resolve import resolve
from decodecli.records.identity import is_named
from decodecli.study.names import split_name
from decodecli.workbench.branching import Force

_MORE_TOKENS = 64
_SEEDS = 10_000  # Few enough to remember and type.


def fresh_seed() -> int:
    return secrets.randbelow(_SEEDS)


def seeded(settings: Settings, seed: int) -> Settings:
    """A strategy that draws always has a seed, so that its noise stays as it is while settings move."""
    profile = turning.checked(settings)
    needs_one = profile.strategy.samples and profile.common.seed is None
    return turning.in_effect(profile) | ({"seed": seed} if needs_one else {})


class Changes:
    def __init__(self, session: Session, seed: int) -> None:
        self._session = session
        self._seed = seed

    @property
    def _line(self) -> Line:
        return self._session.current

    async def force(self, force: Force) -> None:
        line = self._line
        line.output.token_at(line.step)
        fork = Fork(f"{line.output.profile}@{line.step}", line.settings, line.output, line.step, force)
        if isinstance(force, str):  # Text that would not fit gets the room that it could need.
            most = max(line.settings["max_new_tokens"], line.step + len(force.encode()))
            try:
                await self._session.at_once(lambda: self._session.maker.try_out(fork))
            except DecodeError:
                fork = replace(fork, settings=line.settings | {"max_new_tokens": most})
        await self._session.add([fork], line.step)

    async def draw_again(self) -> None:
        """From the cursor on."""
        line = self._line
        if not turning.checked(line.settings).strategy.samples:
            raise DecodeError(f"{line.settings['strategy']} draws nothing, so a new seed changes nothing", "try t")
        line.output.token_at(line.step)
        seed = line.settings.get("seed")
        while seed == line.settings.get("seed"):
            seed = fresh_seed()
        name = line.output.profile + (f"@{line.step}" if line.step > 1 else "")
        fork = Fork(_renamed(name, "seed", seed), line.settings | {"seed": seed}, line.output, line.step)
        await self._session.add([fork], line.step)

    async def write_on(self) -> None:
        line = self._line
        length = len(line.output.tokens)
        if not line.recipe and line.output.finish_reason not in ("length", "error"):
            raise DecodeError(f"no limit ended it, but {line.output.finish_reason}", "take another token at its end")
        most = (line.settings["max_new_tokens"] if line.recipe else length) + _MORE_TOKENS
        settings = line.settings | {"max_new_tokens": most, "max_length": None}
        name = _renamed(line.output.profile, "max_new_tokens", most)
        profile = turning.checked(settings)
        recipe = _again(line, name, settings)
        if not line.recipe and (profile.strategy.ranks_outputs or profile.selection.select):
            recipe = Fork(name, settings, line.output, length + 1)  # A longer search could start in another way.
        await self._session.add([recipe], length + 1)

    async def stop(self) -> None:
        """End what is being written where it stands, by making that its limit. So its record can be replayed."""
        for line in self._session.being_written:
            assert line.recipe is not None
            length = max(len(line.output.tokens), 1)
            least = min(line.settings.get("min_new_tokens", 0), length)
            recipe = replace(line.recipe, settings=line.settings | {"max_new_tokens": length, "min_new_tokens": least})
            await self._session.at_once(partial(self._session.maker.try_out, recipe))
            if line.recipe:
                line.recipe = recipe

    async def turn(self, key: str, value: Any) -> str | None:
        """It may return a remark."""
        line = self._line
        if key == "strategy":
            settings = turning.under_strategy(line.settings, str(value), self._last_under(value))
            name = settings["strategy"] + "".join(re.findall(r"@\d+", line.output.profile))
        else:
            settings = line.settings | {key: value}
            name = _renamed(line.output.profile, key, value)
        settings = seeded(settings, self._seed)
        recipe = _again(line, name, settings)
        remark = None
        fixed = [one for one in FIXED_IN_A_BRANCH if settings.get(one) != line.settings.get(one)]
        if fixed and isinstance(recipe, Fork):
            recipe = Start(_unforked(name), settings, Question.of(line.output))
            remark = f"{fixed[0]} cannot change within a branch, so this starts from the prompt"
        elif left := [one for one in line.settings if one not in settings and one != key]:
            remark = f"{', '.join(left)}: left with {line.settings['strategy']}, until you turn back to it"
        elif isinstance(recipe, Fork) and recipe.step > 1:
            remark = f"a branch keeps the tokens up to its fork, so only those from step {recipe.step} on can change"
        await self._session.add([recipe], line.step or 1)
        return remark

    async def open_profile(self, spec: str) -> None:
        """Beside the current line, which is pinned."""
        line = self._line
        [profile] = resolve(spec)
        if profile.about.model and not is_named(self._session.maker.bench.runtime, profile.about.model):
            raise DecodeError(f"it is for the model {profile.about.model}", "add ,model=null to run it on this one")
        shared = {key: line.settings[key] for key in ("seed", "chat", "system") if key in line.settings}
        settings = seeded(shared | turning.in_effect(profile), self._seed)
        await self._session.add([Start(profile.name, settings, Question.of(line.output))], 1)
        self._session.pinned = list(dict.fromkeys([*self._session.pinned, line]))
        self._session.replan()

    async def edit_prompt(self, text: str) -> None:
        """In a chat, it is the user's last message that changes."""
        prompt = self._line.output.prompt
        if not isinstance(prompt, list):
            await self._ask(text)
            return
        at = last_question(prompt)
        await self._ask([*prompt[:at], prompt[at] | {"content": text}, *prompt[at + 1 :]])

    async def add_turn(self, text: str) -> None:
        await self._session.finish([self._line])
        output = self._line.output
        messages = output.prompt if isinstance(output.prompt, list) else [{"role": "user", "content": output.prompt}]
        if messages[-1]["role"] == "assistant" and output.settings.get("prefix"):
            messages = messages[:-1]  # The output continued that message, and starts with its text.
        await self._ask([*messages, {"role": "assistant", "content": output.text}, {"role": "user", "content": text}])

    async def look_up(self, text: str) -> int:
        """List the token of that text at the cursor's step, and return its id."""
        await self._session.finish([self._line])
        line = self._line
        step = line.step
        bench = self._session.maker.bench
        found = await self._session.at_once(
            lambda: bench.explain(line.output, step, alternatives=EXPLAINED, tokens=text)
        )
        line.explanations[step] = found
        return next(token.id for token in found.tokens if token.followed)

    async def _ask(self, content: str | list[dict[str, Any]]) -> None:
        """Every profile in view answers the new prompt."""
        session = self._session
        ids = {line.output.id: line.output.prompt for line in session.lines}
        unused = (str(number) for number in count(1) if str(number) not in ids)
        question = Question(next((one for one, prompt in ids.items() if prompt == content), next(unused)), content)
        asked = list(dict.fromkeys([session.current, *session.pinned]))
        recipes = [Start(_unforked(line.output.profile), line.settings, question) for line in asked]
        answers = dict(zip(asked, await session.add(recipes, 1), strict=True))
        session.pinned = [answers[line] for line in session.pinned if line in answers]
        session.replan()

    def _last_under(self, strategy: object) -> Settings | None:
        lines = reversed(self._session.lines)
        return next((line.settings for line in lines if line.output.settings.get("strategy") == strategy), None)


def last_question(messages: list[dict[str, Any]]) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)


def _again(line: Line, name: str, settings: Settings) -> Recipe:
    """The same line under other settings. A branch keeps the tokens that it was given."""
    if line.recipe:
        return replace(line.recipe, name=name, settings=settings)
    if given := line.output.extra.get("given_tokens"):
        return Fork(name, settings, line.output, given + 1)
    return Start(name, settings, Question.of(line.output))


def _renamed(name: str, key: str, value: Any) -> str:
    """Overrides follow the profile's name as they would after `-p`, and the steps of its forks come last."""
    profile, overrides = split_name(_unforked(name))
    typed = turning.as_typed(value) or "null"
    overrides[key] = typed if re.fullmatch(r"[\w.+-]{1,20}", typed) else "…"
    forks = "".join(re.findall(r"@\d+", name))
    return ",".join([profile, *(f"{one}={text}" for one, text in overrides.items())]) + forks


def _unforked(name: str) -> str:
    return re.sub(r"@\d+(-\d+)?", "", name)
