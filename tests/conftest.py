import gc
import inspect

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of torch and transformers.
    gc.set_threshold(50_000, 20, 100)


def pytest_itemcollected(item):
    if _starts_a_process(item.function, seen=set()):
        item.add_marker("slow")


def _starts_a_process(function, seen):
    """Itself, or through the tests' own helpers."""
    function = inspect.unwrap(function)
    names = set(function.__code__.co_names) - seen
    if names & {"subprocess", "sync_playwright"}:
        return True
    used = filter(inspect.isfunction, map(function.__globals__.get, names))
    return any(_starts_a_process(one, seen | names) for one in used if one.__module__.startswith("tests"))


@pytest.fixture(autouse=True)
def every_failed_command_is_checked():
    from tests.support.command import UNCHECKED

    UNCHECKED.clear()
    yield
    assert not UNCHECKED, "a command failed, and the test did not look at its status"


@pytest.fixture
def model():
    """The folder of a tiny GPT-2, whose words are w4 to w66."""
    from tests.support.tiny import folder

    return folder("gpt2")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a new current folder, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def register(monkeypatch):
    """`decodecli.register`, for this test alone. Plug-in files that the test loads are forgotten too."""
    from decodecli.profiles import catalog

    monkeypatch.setattr(catalog, "_registered", {})
    monkeypatch.setattr(catalog, "plugin_sources", {})
    yield catalog.register
    catalog._registered.clear()
    catalog.forget()
