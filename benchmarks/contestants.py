"""One timing of one program on one workload: `contestants.py PROGRAM WORKLOAD`."""

import json
import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import common
import torch
from common import DEVICE, IS_GPU, measure_seconds
from torch import nn

import iwae_dist
from iwae_dist.config import Config
from iwae_dist.data.schema import Schema
from iwae_dist.model.builder import build_components
from iwae_dist.presets import resolve_config
from iwae_dist.runtime.precision import autocast

EVAL_K, SHAPE = 5000, (1, 28, 28)
AS_PEERS = {"model.covariance": "diagonal", "auto_size": False}  # they have no full covariance, and a fixed batch size
CONV = {"model.network": "conv", "model.conv_depth": 3, "model.widths": 192, "model.components": 512}
CONV |= {"model.encoder_depth": 2, "model.decoder_depth": 4}


class Workload(NamedTuple):
    preset: str
    options: dict
    cpu_images: int  # a GPU trains on 60,000 and evaluates 10,000
    is_evaluation: bool = False

    @property
    def config(self) -> Config:
        return resolve_config(self.preset, self.options | {"model.likelihood": "bernoulli"})

    @property
    def k(self) -> int:
        return EVAL_K if self.is_evaluation else self.config.objective.k

    @property
    def image_count(self) -> int:
        return self.cpu_images if not IS_GPU else 10_000 if self.is_evaluation else 60_000


WORKLOADS = {
    "reference, k=5": Workload("reference", {}, 30_000),
    "reference, k=50": Workload("reference", {"objective.k": 50}, 6_000),
    "mnist": Workload("mnist", AS_PEERS | {"model.latents": 28}, 15_000),
    "conv": Workload("mnist", AS_PEERS | CONV, 6_000),
    "evaluation, k=5000": Workload("reference", {}, 100, is_evaluation=True),
}


class Encoder(nn.Sequential):
    def forward(self, x):
        return super().forward(x.flatten(1)).chunk(2, -1)


def build_networks(workload: Workload) -> tuple[nn.Module, nn.Module, int]:
    """The preset's encoder and decoder, with torch's own linear layers, and its latent size."""
    components = build_components(workload.config.model, Schema("bits", SHAPE))
    encoder, decoder = Encoder(*components.encoders[0]), components.decoders[0]
    for module in (*encoder.modules(), *decoder.modules()):
        if isinstance(module, nn.Linear):
            module.__class__ = nn.Linear
    return encoder.to(DEVICE), decoder.to(DEVICE), components.latent_sizes[0]


def time_product(workload: Workload, directory: Path, compile: bool = True, is_custom: bool = False):
    """Each contestant returns images a second after warm-up, and the seconds that the warm-up cost."""
    count, model = workload.image_count, None
    options = workload.options | {"train.compile": compile, "train.epochs": 20 if IS_GPU else 1}
    if is_custom:
        model = iwae_dist.build_model(*build_networks(workload)[:2], SHAPE)
        options |= {"train.cuda_graph": IS_GPU}
    if workload.is_evaluation:
        options |= {"train.epochs": 1, "eval.k": EVAL_K, "wandb.mode": "disabled"}
        results = common.train(workload.preset, directory, common.make_digits(1000), options, count, model)
        return (rate := results["eval_images_per_second"]), results["eval_seconds"] - count / rate
    results = common.train(workload.preset, directory, common.make_digits(count), options, 2, model)
    assert results["compiled"] == compile and results["cuda_graph"] == IS_GPU
    rate = results["train_images_per_second"]
    return rate, results["train_seconds"] - results["epochs"] * results["train_examples"] / rate


def time_plain(workload: Workload, directory: Path, compile: bool = False):
    """What a careful user would write: data on the device, and no validation, logging or saving."""
    (encoder, decoder, latent_size), k = build_networks(workload), workload.k
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
    images = torch.tensor(common.make_digits(workload.image_count), device=DEVICE).flatten(1) / 255
    batch_size = (50 if IS_GPU else 1) if workload.is_evaluation else workload.config.train.batch_size

    def compute_bound(grey: torch.Tensor) -> torch.Tensor:
        x = torch.bernoulli(grey)
        with autocast(DEVICE, common.PRECISION if compile else "fp32"):
            mean, log_variance = (output.float()[:, None] for output in encoder(x))
            eps = torch.randn(len(x), k, latent_size, device=DEVICE)
            z = mean + (log_variance / 2).exp() * eps
            logits = decoder(z).float()
        log_px = (x[:, None] * logits - nn.functional.softplus(logits)).sum(-1)
        return (log_px + 0.5 * (eps**2 - z**2 + log_variance).sum(-1)).logsumexp(1).mean() - math.log(k)

    function = torch.compile(compute_bound) if compile else compute_bound

    def run_epoch(x: torch.Tensor) -> None:
        with torch.set_grad_enabled(not workload.is_evaluation):
            for index in torch.randperm(len(x), device=DEVICE).split(batch_size):
                bound = function(x[index])
                if not workload.is_evaluation:
                    optimizer.zero_grad()
                    (-bound).backward()
                    optimizer.step()

    warm_up_seconds = measure_seconds(lambda: run_epoch(images[: 3 * batch_size]))
    return len(images) / measure_seconds(lambda: run_epoch(images)), warm_up_seconds


def time_pythae(workload: Workload, directory: Path):
    from pythae.data.datasets import BaseDataset
    from pythae.models import IWAE, IWAEConfig
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder
    from pythae.trainers import BaseTrainer, BaseTrainerConfig

    class PythaeEncoder(BaseEncoder):
        def forward(self, x):
            mean, log_variance = self.network(x)
            return ModelOutput(embedding=mean, log_covariance=log_variance)

    class PythaeDecoder(BaseDecoder):
        def forward(self, z):
            return ModelOutput(reconstruction=self.network(z).sigmoid())

    encoder, decoder, batch_size = PythaeEncoder(), PythaeDecoder(), workload.config.train.batch_size
    encoder.network, decoder.network, latent_size = build_networks(workload)
    config = IWAEConfig(input_dim=(784,), latent_dim=latent_size, number_samples=workload.k, reconstruction_loss="bce")
    model = IWAE(config, encoder, decoder).to(DEVICE)
    x = torch.bernoulli(torch.tensor(common.make_digits(workload.image_count)).flatten(1) / 255)
    if workload.is_evaluation:
        x = x[:500].to(DEVICE)
        with torch.no_grad():
            score = partial(model.get_nll, n_samples=EVAL_K, batch_size=EVAL_K if IS_GPU else 500)
            warm_up_seconds = measure_seconds(lambda: score(x[:2]))
            return len(x) / measure_seconds(lambda: score(x)), warm_up_seconds

    def time_epoch(x: torch.Tensor) -> float:
        settings = BaseTrainerConfig(output_dir=str(directory), per_device_train_batch_size=batch_size)
        trainer = BaseTrainer(model, BaseDataset(x, torch.zeros(len(x))), training_config=settings)
        trainer.prepare_training()
        return measure_seconds(lambda: trainer.train_step(1))

    warm_up_seconds = time_epoch(x[: 2 * batch_size])
    return len(x) / time_epoch(x), warm_up_seconds


PROGRAMS = {
    "iwae_dist": time_product,
    "iwae_dist, not compiled": partial(time_product, compile=False),
    "iwae_dist, user's modules": partial(time_product, is_custom=True),
    "pythae": time_pythae,
    "plain": time_plain,
    "plain compiled": partial(time_plain, compile=True),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        timing = PROGRAMS[sys.argv[1]](WORKLOADS[sys.argv[2]], Path(scratch))
    print("\nRESULT", json.dumps([*timing, torch.cuda.max_memory_allocated() / 1e9 if IS_GPU else None]))
