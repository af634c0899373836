"""The folders of a model and its adapter, and their JSON files. Nothing here imports transformers."""

import errno
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open

from decodecli.errors import DecodeError, ModelError, Option, first_line, log, needs_extra
from decodecli.models import hub
from decodecli.models.devices import dtype_name
from decodecli.models.failures import is_out_of_memory
from decodecli.models.fingerprint import file_samples, fingerprint, read_header

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BEFORE_MLX = "use the checkpoint that it was converted from, which its model card names"


@dataclass(frozen=True)
class Checkpoint:
    """A folder that holds a model, an adapter, or both."""

    name: str
    folder: Path
    revision: str | None  # The commit on the Hub, or None for a local folder.
    trust_remote_code: bool = False

    @staticmethod
    def find(name: str, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        folder, commit = hub.locate(name, revision)
        if not (folder / hub.MODEL_CONFIG).is_file() and not (folder / hub.ADAPTER_CONFIG).is_file():
            raise ModelError(f"{name} has no config.json", "give a folder written by transformers' save_pretrained")
        checkpoint = Checkpoint(name, folder.resolve(), commit, trust_remote_code)
        quantisation = checkpoint.config.get("quantization")
        if isinstance(quantisation, dict) and {"bits", "group_size"} <= quantisation.keys():
            raise ModelError(f"{name} is quantised for Apple's MLX, whose format only MLX reads", _BEFORE_MLX)
        return checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json(hub.MODEL_CONFIG)

    @cached_property
    def dtype(self) -> object:
        """The type that the config states, or else the type of most of the weights."""
        stated = (config.get(key) for config in self._configs for key in ("dtype", "torch_dtype"))
        return next(filter(None, stated), None) or self._stored_dtype()

    @property
    def is_quantised(self) -> bool:
        return any(config.get("quantization_config") for config in self._configs)

    @property
    def _configs(self) -> list[dict[str, Any]]:
        """The config, and then those of the language model that a multimodal model nests in it."""
        configs = [self.config]
        for key in ("thinker_config", "text_config"):
            if isinstance(nested := configs[-1].get(key), dict):
                configs.append(nested)
        return configs

    def _stored_dtype(self) -> str | None:
        numbers: Counter[str] = Counter()
        for path in hub.complete_weights(self.folder, hub.MODEL_WEIGHTS):
            with self.reading(path):
                for dtype, shape in _stored_tensors(path):
                    if dtype in _FLOAT_TYPES.values():
                        numbers[dtype] += math.prod(shape)
        return max(numbers, key=numbers.__getitem__, default=None)

    @property
    def has_adapter(self) -> bool:
        return (self.folder / hub.ADAPTER_CONFIG).is_file()

    @property
    def is_adapter_only(self) -> bool:
        return self.has_adapter and not any(hub.weight_files(self.folder, name) for name in hub.MODEL_WEIGHTS)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return an empty dict if the file does not exist."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError, OSError) as error:
            raise self.unreadable(name, error) from None

    def identity(self, config: str, weights: tuple[str, ...]) -> dict[str, Any]:
        """The commit of a Hub model, or the path and fingerprint of a local one."""
        if self.revision:
            return {"revision": self.revision}
        # Only files that affect outputs are included. Others, such as a trainer's state, may change freely.
        small = {self.folder / name for name in (config, *hub.OPTIONAL_FILES)} | set(hub.vocabulary_files(self.folder))
        try:
            paths = [*filter(Path.is_file, sorted(small)), *hub.complete_weights(self.folder, weights)]
            return {"revision": None, "path": str(self.folder), "fingerprint": fingerprint(file_samples(paths))}
        except OSError as error:
            raise self.unreadable(str(error.filename), error) from None

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Explain any failure to read a file of weights, whose formats each raise their own errors."""
        try:
            path.open("rb").close()  # safetensors would call the file missing, whatever kept it from opening.
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise self.unreadable(path.name, error) from None

    def unreadable(self, what: str, error: Exception) -> ModelError:
        """The error for a file that could not be read. The file is called damaged only if its content is at fault."""
        cause = f"cannot read {what} of {self.name}"
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL):
            return ModelError(f"{cause}: {error.strerror}")
        if isinstance(error, RuntimeError):
            return ModelError(f"{cause}: {first_line(error)}")
        if "Unsupported global" in str(error):
            return ModelError(f"{cause}: it holds Python objects, which could run code", "save it as safetensors")
        return self.damaged(what)

    def damaged(self, what: str) -> ModelError:
        fix = f"run `hf download {self.name} --force-download`" if self.revision else "copy or save the model again"
        return ModelError(f"{self.name} is damaged: cannot read {what}", fix)

    def missing_weights(self, tensors: list[str]) -> ModelError:
        if self._is_saved_by_mlx():
            cause = f"{self.name} was converted for Apple's MLX, which has its own layout for {some_of(tensors)}"
            return ModelError(cause, _BEFORE_MLX)
        cause = f"{self.name} lacks the weights {some_of(tensors)}, which would be random"
        return ModelError(cause, "use a complete checkpoint")

    def _is_saved_by_mlx(self) -> bool:
        for path in hub.weight_files(self.folder, "model.safetensors")[:1]:
            with self.reading(path), safe_open(path, "numpy") as file:
                return (file.metadata() or {}).get("format") == "mlx"
        return False


@dataclass(frozen=True)
class ModelFiles:
    base: Checkpoint
    adapter: Checkpoint | None = None

    @staticmethod
    def find(name: str, adapter: str | None, revision: str | None, trust_remote_code: bool) -> "ModelFiles":
        """`revision` applies to `name`, which may itself be an adapter. A Hub adapter's name may end in `@REVISION`."""
        given: Checkpoint | None
        if adapter == name:
            named = given = _find_adapter(name, trust_remote_code, revision)
        else:
            named = Checkpoint.find(name, revision, trust_remote_code)
            given = None if adapter is None else _find_adapter(adapter, trust_remote_code)
        if named.is_adapter_only:
            if given and given.folder != named.folder:
                full_model = Option("give {} together with a full model", "adapter")
                raise DecodeError(f"{name} is an adapter itself", full_model, "merge the first adapter")
            return ModelFiles(_find_base(_check_adapter(named)), named)
        if named.has_adapter and not given:
            log.warning("%s holds an adapter beside full weights, and only they are used; add --adapter %s", name, name)
        if given and given.folder != named.folder:
            _warn_of_other_base(named, given)
        return ModelFiles(named, given)

    @property
    def tokenizer(self) -> Checkpoint:
        """An adapter that was trained with new tokens or a new chat template brings its own tokenizer."""
        return self.adapter if self.adapter and hub.vocabulary_files(self.adapter.folder) else self.base

    def runtime(self) -> dict[str, Any]:
        """The fields that a record needs to find this model again, and to tell whether the model has changed."""
        fields = {"model": self.base.name} | self.base.identity(hub.MODEL_CONFIG, hub.MODEL_WEIGHTS)
        if self.adapter:
            identity = self.adapter.identity(hub.ADAPTER_CONFIG, hub.ADAPTER_WEIGHTS)
            fields |= {"adapter": self.adapter.name} | {f"adapter_{key}": value for key, value in identity.items()}
        return fields


def _stored_tensors(path: Path) -> list[tuple[str, Sequence[int]]]:
    """The type and shape of each tensor in a file of weights."""
    if path.suffix == ".safetensors":
        return [(_FLOAT_TYPES.get(entry["dtype"], "other"), entry["shape"]) for entry in read_header(path)[1].values()]
    import torch

    stored = torch.load(path, map_location="meta", weights_only=True)
    return [(dtype_name(tensor.dtype), tensor.shape) for tensor in stored.values() if torch.is_tensor(tensor)]


def _find_adapter(name: str, trust_remote_code: bool, revision: str | None = None) -> Checkpoint:
    if "@" in name and not Path(name).exists():
        name, _, revision = name.rpartition("@")
    folder, commit = hub.locate(name, revision)
    if commit and (folder / hub.ADAPTER_CONFIG).is_file() and not hub.complete_weights(folder, hub.ADAPTER_WEIGHTS):
        hub.fetch_adapter_weights(name, folder)
    return _check_adapter(Checkpoint(name, folder.resolve(), commit, trust_remote_code))


def _check_adapter(adapter: Checkpoint) -> Checkpoint:
    if not adapter.has_adapter:
        raise ModelError(f"{adapter.name} has no adapter_config.json", "give a folder that peft has saved")
    if not hub.complete_weights(adapter.folder, hub.ADAPTER_WEIGHTS):
        if "lora_parameters" in adapter.read_json(hub.ADAPTER_CONFIG):
            cause = f"{adapter.name} is an adapter for Apple's MLX, whose format peft does not read"
            raise ModelError(cause, "merge it into an unquantised base with mlx_lm.fuse, and give the result")
        raise adapter.damaged(hub.ADAPTER_WEIGHTS[0])
    needs_extra("peft", "peft")  # A missing extra should be reported before the base model is downloaded.
    return adapter


def _find_base(adapter: Checkpoint) -> Checkpoint:
    config = adapter.read_json(hub.ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    fix = Option("give the base as the model, and add {}", "adapter", adapter.name)
    if not name or not isinstance(name, str):
        raise ModelError(f"the adapter {adapter.name} names no base model", fix)
    revision = None if Path(name).is_dir() else config.get("revision")
    try:
        base = Checkpoint.find(name, revision, adapter.trust_remote_code)
    except DecodeError as error:
        place = f"cannot find the base of the adapter {adapter.name}"
        raise ModelError(error.cause, *error.fixes, fix).at(place) from None
    if base.is_adapter_only:
        raise ModelError(f"the base of {adapter.name}, {name}, is an adapter too", fix)
    return base


def _warn_of_other_base(base: Checkpoint, adapter: Checkpoint) -> None:
    trained_on = str(adapter.read_json(hub.ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    # Only the last part of each name is compared, since one model has many paths: `gpt2` is `openai-community/gpt2`.
    if trained_on and Path(trained_on).name not in (Path(base.name).name, base.folder.name):
        log.warning("the adapter %s was trained on %s, and is applied to %s", adapter.name, trained_on, base.name)


def bare_name(tensor: str) -> str:
    """Remove the base model's prefix from a tensor's name, since checkpoints are saved both with and without it."""
    return tensor.removeprefix("transformer.").removeprefix("model.").removeprefix("gpt_neox.")


def some_of(tensors: list[str]) -> str:
    return ", ".join(tensors[:3]) + (f" and {len(tensors) - 3} more" if len(tensors) > 3 else "")
