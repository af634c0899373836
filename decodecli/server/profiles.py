"""The profiles that the server offers as its models."""

from collections.abc import Sequence

from decodecli import ChatFormat, DecodeError, Workbench
from decodecli.profiles import files
from decodecli.profiles.dialects.request import names_a_model
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.server.protocol import APIError, as_field
from decodecli.server.tool_calls import check_response_template


class ServedProfiles:
    """The profiles that a request may name as its `model`."""

    def __init__(self, bench: Workbench, model_name: str, given: Sequence[Profile]) -> None:
        if given:
            bench.check(given)  # This loads any other model that they need, so that no request can cause a load.
        self.model_name = model_name
        self.chat_format = ChatFormat(bench)
        check_response_template(self.chat_format)
        # The model's own name stands for no profile, unless a profile has that name too.
        self.by_name: dict[str, Profile | None] = {model_name: None} | {profile.name: profile for profile in given}
        self._why_not_served: dict[str, str] = {}
        for profile in resolve(files.SHIPPED / f"{name}.yaml" for name in files.shipped_names()):
            try:
                if any(map(names_a_model, profile.given)):
                    raise DecodeError("it needs models of its own", f"start the server with -p {profile.name}")
                bench.check(profile)
            except DecodeError as error:
                self._why_not_served[profile.name] = error.describe(as_field, with_place=False)
            else:
                self.by_name[profile.name] = self.by_name.get(profile.name) or profile

    def find(self, name: str) -> Profile | None:
        if name not in self.by_name:
            reason = self._why_not_served.get(name, f"choose from {', '.join(self.by_name)}")
            raise APIError(f"the model {name!r:.80} is not served here: {reason}", "model", 404, "model_not_found")
        return self.by_name[name]
