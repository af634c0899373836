"""A workbench for decoding strategies. Only the names exported here, and by `decodecli.plugin`, are public."""

TYPE_CHECKING = False  # Type checkers treat this as true. Defining it here avoids importing `typing`.

if TYPE_CHECKING:
    from decodecli.api import *  # noqa: F403
    from decodecli.api import __version__ as __version__
else:

    def __getattr__(name):
        """The API is imported at its first use, so that the command can handle Ctrl-C before any slow import."""
        from importlib import import_module

        api = import_module("decodecli.api")
        if name != "__all__" and name not in getattr(api, "__all__", ()):
            raise AttributeError(f"module 'decodecli' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__():
        return [*globals(), *__getattr__("__all__")]
