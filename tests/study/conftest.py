import json

import pytest


@pytest.fixture
def save(write):
    """Write records or prompts as JSON Lines in a new current folder, and return the file's name."""
    return lambda records, name="r.jsonl": write(name, "".join(json.dumps(record) + "\n" for record in records))
