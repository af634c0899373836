"""What the tests of import and export share."""

import json

import numpy as np
import pytest
import yaml

from tests.support.command import decode
from tests.support.table import log

THREE = log([0.6, 0.3, 0.1])


def export(profile, engine, *flags):
    result = decode("profile", "export", profile, "--to", engine, *flags)
    assert result.status == 0, result.err
    return result


def exported(profile, engine, *flags):
    text = export(profile, engine, *flags).out
    return yaml.safe_load(text) if engine == "textgen" else json.loads(text)


def shares(*weights):
    return pytest.approx(np.array(weights) / sum(weights), abs=1e-6)


def has(settings, **expected):
    assert {key: settings.get(key) for key in expected} == expected
