import numpy as np
import pytest
from safetensors.numpy import save_file

from decodecli.models import fingerprint as module
from decodecli.models.fingerprint import file_samples, fingerprint


@pytest.mark.parametrize("changed", ["large", "small"])
def test_a_large_file_is_only_sampled_but_a_change_to_any_tensor_shows(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(module, "_SMALL_FILE_BYTES", 1000)
    path = tmp_path / "model.safetensors"
    tensors = {"large": np.zeros(1 << 20, np.float32), "small": np.zeros(8, np.float32)}
    save_file(tensors, path)
    before = fingerprint(file_samples([path]))
    assert sum(map(len, file_samples([path]))) < path.stat().st_size / 50
    tensors[changed] += 1
    save_file(tensors, path)
    assert fingerprint(file_samples([path])) != before
