"""The profiles that a request may name as its model."""

from collections.abc import Sequence

from decodecli import DecodeError, Workbench
from decodecli.profiles import catalog, files
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.server.limits import Refusal


def names_a_model(key: str) -> bool:
    return key == "model" or bool(catalog.key_schema(key).get("model"))


class Menu:
    def __init__(self, bench: Workbench, model_name: str, given: Sequence[Profile]) -> None:
        """Every model that a profile needs is loaded now, so that no request can cause a load."""
        self.model_name = model_name
        self.profiles = {profile.name: profile for profile in given}
        self._left_out: dict[str, str] = {}
        if given:
            bench.generate([], given).close()
        for profile in resolve(files.SHIPPED / f"{name}.yaml" for name in files.shipped_names()):
            try:
                if any(map(names_a_model, profile.given)):
                    raise DecodeError("it needs models of its own", "start the server with it after -p")
                bench.generate([], profile).close()
            except DecodeError as error:
                self._left_out[profile.name] = str(error)
            else:
                self.profiles.setdefault(profile.name, profile)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *self.profiles]))

    def find(self, name: str) -> Profile | None:
        """None for the model's own name."""
        if name in self.profiles or name == self.model_name:
            return self.profiles.get(name)
        reason = self._left_out.get(name, f"choose from {', '.join(self.names)}")
        raise Refusal(f"the model {name!r:.80} is not served here: {reason}", "model", 404, "model_not_found")
