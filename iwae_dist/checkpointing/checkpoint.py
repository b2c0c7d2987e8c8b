"""The checkpoint file format, as docs/checkpoints.md specifies it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from iwae_dist.atomic_io import write_atomic
from iwae_dist.checkpointing.format_1 import migrate_header
from iwae_dist.config import DataConfig, ModelConfig
from iwae_dist.data.columns import Column
from iwae_dist.data.schema import Schema
from iwae_dist.errors import UserError, format_error
from iwae_dist.model.iwae import IWAE
from iwae_dist.options import read_stored_config

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    header: dict[str, Any]
    tensors: dict[str, Tensor]  # weights under their own names; other state as "group/name"
    schema: Schema

    @cached_property
    def data_config(self) -> DataConfig:
        return read_stored_config({"data": self.header["config"]["data"]}).data

    @property
    def model_config(self) -> ModelConfig:
        return read_stored_config({"model": self.header["config"]["model"]}).model

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if "/" not in name}

    def get_group(self, prefix: str) -> dict[str, Tensor]:
        return {name.partition("/")[2]: t for name, t in self.tensors.items() if name.startswith(f"{prefix}/")}

    def load_weights(self, model: IWAE) -> None:
        """All of them or, where `model` is another architecture, none."""
        expected, actual = (
            {name: tuple(t.shape) for name, t in tensors.items()} for tensors in (self.weights, model.state_dict())
        )
        for name in sorted(expected.keys() | actual.keys()):
            if expected.get(name) != actual.get(name):
                raise UserError(
                    f"{name} has shape {expected.get(name, 'none')} in the checkpoint and "
                    f"{actual.get(name, 'none')} in the model"
                )
        if (model.shape, model.schema.likelihood) != (self.schema.shape, self.schema.likelihood):
            raise UserError(f"the checkpoint has {self.schema.describe()}, and the model {model.schema.describe()}")
        model.load_state_dict(self.weights)

    def compute_weights_digest(self) -> str:
        return _compute_checksum("", _copy_to_host(self.weights))


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    schema, tensors = checkpoint.schema, checkpoint.tensors
    if schema.location is not None and schema.scale is not None:
        tensors = tensors | {"schema/location": schema.location, "schema/scale": schema.scale}
    tensors = _copy_to_host(tensors)
    header = json.dumps(checkpoint.header | {"shape": schema.shape, "schema": schema.to_dict()})
    metadata = {"iwae_dist_format": str(FORMAT_VERSION), "header": header, "sha256": _compute_checksum(header, tensors)}
    write_atomic(path, safetensors.torch.save(tensors, metadata))


def _copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied weights and views of a flat buffer do."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if len(start) == 9 and not start.endswith(b"{"):
            raise UserError(f"{path} is not a safetensors file; pickles, such as .pt files, are never opened")
        with safetensors.safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
            version = metadata.get("iwae_dist_format")
            if version is None:
                raise UserError(f"{path} is a safetensors file, but not an iwae_dist checkpoint")
            if version not in ("1", str(FORMAT_VERSION)):
                raise UserError(f"{path} has format {version}, newer than {FORMAT_VERSION}; upgrade iwae_dist")
            tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
    except OSError as error:
        raise UserError(f"cannot read {path}: {format_error(error)}") from error
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged: {format_error(error)}") from error
    if metadata.get("sha256") != _compute_checksum(metadata.get("header", ""), tensors):
        raise UserError(f"{path} is damaged: its contents do not match its checksum")
    header = json.loads(metadata["header"])
    header = migrate_header(header, tensors) if version == "1" else header
    settings = header["schema"] | {"shape": tuple(header["shape"])}
    columns = [column | {"categories": tuple(column["categories"])} for column in settings.get("columns", [])]
    settings["columns"] = tuple(Column(**column) for column in columns)
    schema = Schema(**settings, location=tensors.get("schema/location"), scale=tensors.get("schema/scale"))
    return Checkpoint(header, tensors, schema)


def _compute_checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
