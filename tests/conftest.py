import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")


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
