import json

import pytest

from decodecli.profiles.resolve import resolve
from tests.support.command import decode


@pytest.fixture
def run_import(write):
    def run_import(settings, engine, *flags):
        text = settings if isinstance(settings, str) else json.dumps(settings)
        result = decode("profile", "import", write("theirs", text), "--from", engine, *flags)
        assert result.status == 0, result.err
        return result

    return run_import


@pytest.fixture
def imported(write, run_import):
    """Every setting of the profile that an import prints."""

    def imported(*arguments):
        return resolve(write("ours.yaml", run_import(*arguments).out))[0].settings

    return imported
