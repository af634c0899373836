"""A model in GGUF format, which is one file or several parts."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from decodecli.errors import ModelError, needs_extra
from decodecli.models.fingerprint import fingerprint, tensor_samples
from decodecli.models.gguf.finding import Location, find
from decodecli.models.gguf.header import Header, Malformed, TensorInfo, read_header
from decodecli.models.hub import SPLIT_GGUF

T = TypeVar("T")

_OTHER_CONTENTS = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix", "mmproj": "a multimodal projector"}
_ENCODER_DECODERS = ("t5",)


@dataclass(frozen=True, eq=False)
class GgufFile:
    location: Location
    parts: dict[Path, Header]

    @staticmethod
    def open(name: str, revision: str | None = None) -> "GgufFile":
        """`name` is a path, OWNER/REPO:QUANTIZATION or ollama:NAME. Only headers are read."""
        needs_extra("gguf", "gguf")  # A missing extra should be reported before anything is downloaded.
        location = find(name, revision)
        first = _read(location, location.path)
        file = GgufFile(location, {location.path: first})
        file.parts.update({path: _read(location, path) for path in file._later_parts()})
        return file

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def metadata(self) -> dict[str, Any]:
        return self.parts[self.location.path].metadata

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: tensor for header in self.parts.values() for name, tensor in header.tensors.items()}

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", "")

    @property
    def size(self) -> int:
        """The bytes of all parts."""
        return sum(path.stat().st_size for path in self.parts)

    def get(self, key: str, default: T) -> T:
        """A value of the metadata, which must have the type of `default`."""
        value = self.metadata.get(key, default)
        if type(value) is not type(default):
            raise self.corrupt(f"its {key} is {value!r:.40}")
        return value

    @cached_property
    def quantization(self) -> str:
        """The file's type, such as Q4_K_M. A file that does not state one is named after most of its weights."""
        import gguf

        stated = {kind.value: kind.name for kind in gguf.LlamaFileType if kind.name != "GUESSED"}
        if name := stated.get(self.get("general.file_type", -1)):
            return str(name).removeprefix("MOSTLY_").removeprefix("ALL_")
        weights = Counter[int]()
        for tensor in self.tensors.values():
            weights[tensor.ggml_type] += math.prod(tensor.shape)
        commonest = max(weights, key=weights.__getitem__, default=None)
        return str({kind.value: kind.name for kind in gguf.GGMLQuantizationType}.get(commonest, "unknown"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the whole header, and of samples of every tensor. The file's name is not part of it."""
        return fingerprint(
            sample
            for path, header in self.parts.items()
            for sample in tensor_samples(path, header.size, [(one.start, one.size) for one in header.tensors.values()])
        )

    def runtime(self) -> dict[str, Any]:
        """The fields that a record needs to find this model again, and to tell whether the model has changed."""
        location = self.location
        # The Hub's cache and Ollama's store are searched by name, so only a file that was given by path has one.
        path = {} if location.revision or location.ollama else {"path": str(location.path)}
        identity = {"revision": location.revision, **path, "fingerprint": self.fingerprint}
        return {"model": self.name, **identity, "quantization": self.quantization}

    def check_generates_text(self) -> None:
        architecture = self.architecture
        content = "mmproj" if architecture == "clip" else self.get("general.type", "model")
        if content in _OTHER_CONTENTS:
            raise ModelError(f"{self.name} holds {_OTHER_CONTENTS[content]}, not a model", "give the model's own file")
        if not architecture or not self.tensors:
            lacked = "weights" if architecture else "architecture"
            raise ModelError(f"{self.name} has no {lacked}", "give a model's file")
        if not self.get(f"{architecture}.attention.causal", True) or architecture == "t5encoder":
            cause = f"{self.name} is an encoder-only or non-causal model ({architecture}), which cannot generate"
            raise ModelError(cause, "choose a causal one")
        if architecture in _ENCODER_DECODERS:
            cause = f"{self.name} is an encoder-decoder ({architecture}), which is not supported as a GGUF file"
            raise ModelError(cause, "give the checkpoint that it was converted from")

    def corrupt(self, detail: str) -> ModelError:
        return ModelError(f"{self.name} is corrupt: {detail}", self.location.remedy)

    def _later_parts(self) -> list[Path]:
        count = self.get("split.count", 1)
        if count <= 1:
            return []
        path = self.location.path
        named = SPLIT_GGUF.fullmatch(path.name)
        if named is None:
            cause = f"{self.name} is one of {count} parts, but its name does not say where the others are"
            raise ModelError(cause, f"name the parts as in NAME-00001-of-{count:05}.gguf")
        paths = [path.with_name(f"{named['stem']}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)]
        if self.get("split.no", 0):
            raise ModelError(f"{self.name} is not the first part of its model", f"give {paths[0].name}")
        return paths[1:]


def _read(location: Location, path: Path) -> Header:
    which = location.name if path == location.path else f"the part {path.name} of {location.name}"
    try:
        return read_header(path)
    except Malformed as error:
        raise ModelError(f"{which} {error}", location.remedy) from None
    except OSError as error:
        raise ModelError(f"cannot read {which}: {error.strerror}") from None
