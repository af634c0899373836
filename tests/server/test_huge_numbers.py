"""No number is so large or so small that it fails a request as the server's fault."""

import json

from decodecli.profiles import catalog
from decodecli.profiles.dialects.request import may_set
from tests.server.conftest import serving
from tests.support.table import markov, table

# A secondary key acts only if its stage is on.
STAGES_ON = {"dry_multiplier": 1, "repetition_penalty": 1.5, "presence_penalty": 1, "xtc_probability": 1}


def test_extreme_numbers_are_served_or_refused():
    numeric = [
        key
        for key in filter(may_set, catalog.known_keys())
        if any(kind in json.dumps(catalog.key_schema(key)) for kind in ('"integer"', '"number"'))
    ]
    request = {"model": "sample", "prompt": "abab", "max_tokens": 2, "seed": 0, **STAGES_ON}
    with serving(table(markov(3, 0))) as served:
        statuses = {
            (key, value): served.post(request | {key: value})[0]
            for key in numeric
            for value in (2**31, 10**30, -1e308, 1e-320)
        }
    assert statuses["dry_allowed_length", 10**30] == 400
    assert set(statuses.values()) == {200, 400}
