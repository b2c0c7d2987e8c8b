"""From a config to everything that a run needs. All input is checked here, before any work."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from iwae_dist import rng
from iwae_dist.checkpointing.checkpoint import Checkpoint
from iwae_dist.config import Config, ModelConfig, abbreviate_home
from iwae_dist.data.batches import BatchSampler
from iwae_dist.data.source import Source
from iwae_dist.errors import UserError
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.estimators.objectives import Bound
from iwae_dist.model.builder import build_components, initialize_model
from iwae_dist.model.iwae import IWAE
from iwae_dist.options import apply_options, check_effective
from iwae_dist.runtime.distributed import DistributedContext
from iwae_dist.runtime.memory import CPU
from iwae_dist.training import plan
from iwae_dist.training.run_data import DataCache, load_run_data


class Job:
    def __init__(
        self,
        config: Config,
        context: DistributedContext,
        own: Checkpoint | None = None,
        parent: Checkpoint | None = None,
        model: IWAE | None = None,
        bound: Bound | None = None,
        arrays: Mapping[str, Source] | None = None,
        data_cache: DataCache | None = None,
        has_test: bool = True,
    ) -> None:
        """`own` is a checkpoint of this run, if it has started, and `parent` the one that it starts from."""
        self.context, self.bound, device = context, bound, context.device
        self.precision = context.resolve_precision(config.train.precision)
        config = _resolve_model_settings(
            config, parent or (own if own and own.header["parent"] else None), model, bound
        )
        if not own:  # a run that has started keeps its settings, even ones that a later release refuses
            check_effective(config)
        context.require_equal("the settings", config.get_result_settings())

        declared = model.schema if model else None
        if data_cache:
            data = data_cache.load(config, declared, own, parent, device)
        else:
            data = load_run_data(config, arrays or {}, declared, own, parent, device, has_test)
        config = apply_options(config, data.settings, is_explicit=False)
        has_architecture = bool(model or parent or (own and own.header["parent"]))
        self.config = config = plan.size_config(config, len(data.splits["train"]), data.schema, has_architecture)
        if config.train.batch_size < context.world_size:
            raise UserError(
                f"train.batch_size {config.train.batch_size} is smaller than the {context.world_size} processes"
            )
        self.schema, self.splits, self.notes = data.schema, data.splits, data.notes
        self.digests = {split: examples.digest for split, examples in self.splits.items()}
        context.require_equal("the data", self.digests)
        self.model = self._prepare_model(model, data.mean, own, parent).to(device)
        build_sampler(self.model, config.eval, self.precision, 1)  # refuses a model past its limit before training
        self.header: dict[str, Any] = {
            "config": self.config.to_shareable_dict(),
            "data": self.digests,
            "split": data.split_header,
            "parent": _describe_parent(config, parent) if parent else own and own.header["parent"],
        }

        self.batches = BatchSampler(
            self.splits["train"], config.train.batch_size, config.seed, context.rank, context.world_size, device
        )
        self.total_steps = config.train.epochs * self.batches.steps_per_epoch
        batch_size = self.batches.per_device_batch_size
        self.micro_batch_size = plan.get_micro_batch_size(self.model, config, batch_size)
        # The ranks must agree, since both choices decide which collectives the warm-up makes.
        self.compile_skip_reason = context.gather_first(
            plan.get_compile_skip_reason(self.model, config, batch_size, self.total_steps)
        )
        self.capture_skip_reason = context.gather_first(
            plan.get_capture_skip_reason(self.model, config.train.cuda_graph)
        )

    def _prepare_model(
        self, model: IWAE | None, mean: torch.Tensor, own: Checkpoint | None, parent: Checkpoint | None
    ) -> IWAE:
        settings, schema = self.config.model, self.schema
        with torch.device("meta"):
            plan.check_parameter_memory(model or IWAE(build_components(settings, schema), schema), self.context.device)
        if model:
            model.set_schema(schema)
        else:
            with rng.fork_generator(self.config.seed, CPU):
                model = IWAE(build_components(settings, schema), schema)
                initialize_model(model, settings, mean)
        if parent and not own:
            parent.load_weights(model)
        model.data_mean.copy_(mean)
        return model

    def get_identity(self) -> dict[str, Any]:
        """What, beside the settings, must be equal for a run directory to hold this run."""
        identity = {"data": self.digests, "parent": (self.header["parent"] or {}).get("weights_sha256")}
        if not self.model.is_builtin:
            modules = [(name, type(module).__name__) for name, module in self.model.named_modules() if name]
            shapes = [(name, tuple(tensor.shape)) for name, tensor in self.model.state_dict().items()]
            identity["model"] = hashlib.sha256(repr((modules, shapes)).encode()).hexdigest()
        return identity

    def list_messages(self) -> list[str]:
        """What a run prints before its first step."""
        schema, lines = self.schema, [self.describe()]
        if schema.columns:
            lines.append("columns:" if schema.is_named or schema.is_array else "columns (the table has no header):")
            lines += [f"  {column.describe()}" for column in schema.columns]
        return lines + [f"note: {note}" for note in self.notes]

    def describe(self) -> str:
        modes = [f"not compiled ({self.compile_skip_reason})" if self.compile_skip_reason else "compiled"]
        modes += ["CUDA graph"] * (not self.capture_skip_reason)
        if self.micro_batch_size < self.batches.per_device_batch_size:
            modes.append(f"micro-batches of {self.micro_batch_size}")
        sizes = ", ".join(f"{len(examples)} {split}" for split, examples in self.splits.items())
        hardware = ", ".join([self.context.describe(), self.precision, *modes])
        return f"{hardware}; {self.config.data.label}: {self.schema.describe()}; {sizes}"


def _resolve_model_settings(
    config: Config, parent: Checkpoint | None, model: IWAE | None, bound: Bound | None
) -> Config:
    """The model settings of the parent or of the user's model. The user may repeat them, but not contradict them."""
    if bound:
        if "objective.name" in config.explicit_keys and config.objective.name != "custom":
            raise UserError("objective.name has no effect here: the model has a bound of its own")
        config = apply_options(config, {"objective.name": "custom"}, is_explicit=False)
    elif config.objective.name == "custom":
        raise UserError("objective.name custom needs a model with a bound, from iwae_dist.build_model(..., bound=)")
    if model and model.has_batch_norm and config.train.averaging:
        if "train.averaging" in config.explicit_keys:
            raise UserError("train.averaging must be 0 with batch norm, whose statistics do not fit averaged weights")
        config = apply_options(config, {"train.averaging": 0}, is_explicit=False)
    settings, origin = (
        asdict(parent.model_config) if parent else {},
        f"--init {config.init}" if config.init else "the model",
    )
    if model and not model.is_builtin:
        settings = asdict(ModelConfig("custom", latents=model.latent_sizes, likelihood=model.schema.likelihood))  # type: ignore[arg-type]
        for key in config.explicit_keys - {"model.factory", "model.likelihood", "model.latents"}:
            if key.startswith("model."):
                raise UserError(f"{key} has no effect here: it is for built-in models")
    elif settings.get("network", config.model.network) == "custom":
        raise UserError("this run needs your own model; pass --model.factory module:function, or model= in Python")
    settings.pop("factory", None)
    for name, value in settings.items():
        if f"model.{name}" in config.explicit_keys and (given := getattr(config.model, name)) not in ("auto", value):
            raise UserError(f"model.{name} is {given}, but {origin} has {value}; leave the option out")
    return replace(config, model=replace(config.model, **settings))


def _describe_parent(config: Config, parent: Checkpoint) -> dict[str, Any]:
    source = abbreviate_home(config.init) if config.init else "a model passed in Python"
    return {"source": source, "weights_sha256": parent.compute_weights_digest()}
