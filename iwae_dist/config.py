"""Every setting: typed, frozen, and checked once, when a `Config` is made."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from iwae_dist.errors import UserError

MAX_EVAL_K = 1_000_000
MAX_TRAIN_K = 100_000
DEFAULT_EVAL_K = {"importance": 5000, "adaptive": 128, "ais": 8}
DATA_PATH_KEYS = ("data.root", "data.path", "data.validation_path", "data.test_path")
# These do not change the result. The data is compared by content, so its files may move.
RESUME_MUTABLE_KEYS = (
    *("out", "notes", "wandb.", "checkpoint.", "train.compile", "train.cuda_graph", "model.factory"),
    *("data.mirror", "data.device_gb", *DATA_PATH_KEYS),
)


def setting(default: Any, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True)
class DataConfig:
    name: Literal["mnist", "mnist-sample", "fashion-mnist", "kmnist", "custom"] = setting(
        "mnist", "a built-in data set; custom stands for arrays passed in Python"
    )
    root: str | None = setting(None, "the directory that holds MNIST/raw/; else ~/.cache/iwae_dist")
    mirror: str | None = setting(None, "a URL to download from, in place of torchvision's")
    path: str | None = setting(
        None, "your own examples: .npy, .npz, .amat, IDX, .csv, .tsv, .parquet or a directory of images"
    )
    validation_path: str | None = setting(None, "your own validation examples")
    test_path: str | None = setting(None, "your own test examples; else data.path's test split, or about a tenth")
    shape: tuple[int, ...] | None = setting(None, "the shape of one example, such as 1,28,28; else inferred", 1)
    binarize: Literal["auto", "dynamic", "static", "threshold", "none"] = setting(
        "auto", "how grey pixels become bits; auto is dynamic for built-in sets and an explicit bernoulli"
    )
    columns: str | None = setting(
        None, "tables: NAME:KIND,... with real, nonnegative, integer, binary, categorical or ignore"
    )
    header: Literal["auto", True, False] = setting("auto", "text tables: whether the first line names the columns")
    validation: int = setting(1000, "examples held out for validation, at most a tenth of the set", 1)
    device_gb: float = setting(2.0, "a larger set stays on the host and is fed batch by batch", 0)

    @property
    def label(self) -> str:
        return Path(self.path).name if self.path else self.name


@dataclass(frozen=True)
class ModelConfig:
    network: Literal["mlp", "residual", "conv", "conv-decoder", "custom"] = setting(
        "mlp", "the kind of encoder and decoder; conv-decoder has residual's encoder; custom stands for your own"
    )
    activation: Literal["tanh", "relu", "silu", "gelu"] = setting("tanh", "the non-linearity")
    latents: tuple[int, ...] = setting((50,), "units in each stochastic layer, from the pixels up", 1, 16384)
    widths: tuple[int, ...] = setting((200,), "hidden width below each stochastic layer, or one for all", 1, 16384)
    encoder_depth: int = setting(2, "hidden layers, or residual blocks, in each encoder network", 0, 100)
    decoder_depth: int = setting(2, "the same for the decoder; 0 with mlp is linear", 0, 100)
    channels: int = setting(32, "conv, conv-decoder: features at each 4x4 patch", 1, 4096)
    conv_depth: int = setting(2, "conv, conv-decoder: blocks in each convolutional network", 0, 100)
    prior: Literal["normal", "mixture"] = setting("normal", "standard normal, or a learned Gaussian mixture")
    components: int = setting(128, "Gaussians in the mixture prior", 1, 16384)
    covariance: Literal["diagonal", "full"] = setting("diagonal", "of the proposal for the first stochastic layer")
    context: bool = setting(False, "condition each pixel on its earlier neighbours too")
    likelihood: Literal["auto", "bernoulli", "gaussian", "logistic", "mixed"] = setting(
        "auto", "for bits, reals, 8-bit images or tables; auto infers it from the training data"
    )
    init: Literal["torch", "glorot"] = setting("torch", "glorot also sets the output bias from the mean pixel")
    center: bool = setting(False, "subtract the mean example from the encoder's input")
    factory: str | None = setting(None, "module:function that returns your own model, from iwae_dist.build_model")

    @property
    def has_convolutions(self) -> bool:
        return self.network in ("conv", "conv-decoder")


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["vae", "iwae", "dreg", "miwae", "ciwae", "piwae", "renyi", "custom"] = setting(
        "iwae", "the training bound; custom stands for your own"
    )
    k: int = setting(5, "samples per example (per group for miwae and piwae)", 1, MAX_TRAIN_K)
    m: int = setting(1, "miwae, piwae: groups of k samples", 1, MAX_TRAIN_K)
    beta: float = setting(0.5, "ciwae: the weight of the VAE bound", 0, 1)
    alpha: float = setting(0.5, "renyi: the order; 0 is iwae and 1 is vae", 0)
    kl_warmup: float = setting(0.0, "fraction of training over which the KL weight rises from 0.1 to 1", 0, 1)
    resample: int = setting(0, "iwae, dreg: samples, resampled by weight, that take the backward pass; 0 is all", 0)
    early_share: float = setting(0.0, "fraction of training, at its start, that uses early_k and no resampling", 0, 1)
    early_k: int = setting(1, "k during that fraction", 1, MAX_TRAIN_K)

    @property
    def early(self) -> "ObjectiveConfig":
        return replace(self, k=self.early_k, resample=0) if self.early_share else self

    @property
    def sample_count(self) -> int:
        return self.k * self.m if self.name in ("miwae", "piwae") else self.k


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adam", "muon"] = setting("adam", "muon: Muon on the matrices and Adam on the rest")
    lr: float = setting(1e-3, "the peak learning rate", 0)
    schedule: Literal["constant", "linear", "stages"] = setting("constant", "how the rate falls")
    beta1: float = setting(0.9, "momentum", 0, 0.9999)
    eps: float = setting(1e-8, "Adam's epsilon", 1e-30)
    weight_decay: float = setting(0.0, "decoupled decay of the matrices", 0)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = setting(50, "passes over the training set", 1)
    batch_size: int = setting(250, "examples per step, over all processes together", 1)
    early_stopping: float = setting(
        0.0, "stop once validation has not improved for this fraction of train.epochs; 0 never does", 0, 1
    )
    averaging: float = setting(
        0.0, "validate and save the weights' moving average over this fraction of the epochs so far; 0 is off", 0, 1
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "the type of the matrix products")
    compile: Literal["auto", True, False] = setting(
        "auto", "auto compiles jobs long enough to repay it; on a GPU, evaluation is never compiled"
    )
    cuda_graph: Literal["auto", True, False] = setting(
        "auto", "replay the step on a GPU; auto does for built-in models"
    )


@dataclass(frozen=True)
class EvalConfig:
    k: int = setting(5000, "samples per example for the test NLL; adaptive has 128, and ais 8 chains", 1, MAX_EVAL_K)
    method: Literal["importance", "adaptive", "ais"] = setting("importance", "how the test NLL is estimated")
    ais_steps: int = setting(500, "ais: intermediate distributions", 1, 10**6)
    validation_k: int = setting(32, "samples per example for the validation NLL", 1, MAX_EVAL_K)


@dataclass(frozen=True)
class CheckpointConfig:
    every_seconds: float = setting(120.0, "time between checkpoints", 0)
    keep: int = setting(3, "checkpoints kept", 2)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = setting(
        "auto", "auto follows wandb's settings, and is offline without a key"
    )
    project: str = setting("iwae-dist", "the wandb project")
    entity: str | None = setting(None, "the wandb user or team")
    log_examples: bool = setting(False, "upload reconstructions, which show examples of your own data")


@dataclass(frozen=True)
class Config:
    out: str = setting("runs/iwae", "the run directory; runs/NAME for --config NAME")
    seed: int = setting(0, "sets the initial weights, the order, the binarization and the noise", 0, 2**63 - 1)
    init: str | None = setting(None, "start from this checkpoint's architecture and weights")
    auto_size: bool = setting(
        False,
        "let the data decide train.batch_size, and a table's model.latents and train.epochs, unless they are given",
    )
    notes: str = setting("", "free text for wandb and reports")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()
    # The dotted keys that the user gave, as opposed to those from a preset or a stored config.
    explicit_keys: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, spec, value in iterate_settings(self):
            _check_value(key, spec, value)
        model, objective = self.model, self.objective
        if not self.out.strip():
            raise UserError("out must not be empty")
        if len(model.widths) not in (1, len(model.latents)):
            raise UserError("model.widths needs one width, or one for each entry of model.latents")
        if objective.m > 1 and objective.sample_count == objective.k:
            raise UserError(f"objective.m is for miwae and piwae, not {objective.name}")
        if objective.resample and objective.name not in ("iwae", "dreg"):
            raise UserError(f"objective.resample is for iwae and dreg, not {objective.name}")
        if max(objective.resample, objective.early.k) > objective.k:
            raise UserError(f"objective.resample and objective.early_k must be at most objective.k ({objective.k})")
        if objective.sample_count > MAX_TRAIN_K:
            raise UserError(f"objective.m times objective.k must be at most {MAX_TRAIN_K}")

    def to_dict(self) -> dict[str, Any]:
        """Nested, with the types that JSON and YAML give back."""
        tree = asdict(self, dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items})
        del tree["explicit_keys"]
        return tree

    def to_shareable_dict(self) -> dict[str, Any]:
        """As `to_dict`, for what leaves this machine: the home directory is spelled `~`."""
        tree = self.to_dict()
        for section, name in [(tree, "out"), (tree, "init"), *((tree["data"], key[5:]) for key in DATA_PATH_KEYS)]:
            section[name] = section[name] and abbreviate_home(section[name])
        return tree

    def get_result_settings(self) -> dict[str, Any]:
        """The dotted settings on which the result depends."""
        return {key: value for key, value in flatten(self.to_dict()).items() if not key.startswith(RESUME_MUTABLE_KEYS)}


def abbreviate_home(path: str) -> str:
    home = Path.home()
    return str("~" / Path(path).relative_to(home)) if home != home.parent and Path(path).is_relative_to(home) else path


def iterate_settings(config: Any = None, prefix: str = "") -> Iterator[tuple[str, Field, Any]]:
    """The dotted key, field and value of each setting."""
    config = config or Config()
    for spec in fields(config):
        value = getattr(config, spec.name)
        if is_dataclass(value):
            yield from iterate_settings(value, f"{prefix}{spec.name}.")
        elif spec.metadata:
            yield prefix + spec.name, spec, value


def get_choices(spec: Field) -> list[str]:
    return [str(choice).lower() for choice in get_args(spec.type)] if get_origin(spec.type) is Literal else []


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _check_value(key: str, spec: Field, value: Any) -> None:
    if value is None and type(None) not in get_args(spec.type):
        raise UserError(f"{key} needs a value")
    if get_choices(spec) and value not in get_args(spec.type):
        raise UserError(f"{key} must be one of {', '.join(get_choices(spec))}, not {value!r}")
    if value == () or (value == "" and key in (*DATA_PATH_KEYS, "init")):
        raise UserError(f"{key} must not be empty")
    low, high = spec.metadata["low"], spec.metadata["high"]
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and not (low <= number <= high and number != math.inf):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"{key} must be {allowed}, not {number}")
