"""Grids of images, as PNG."""

__lazy_modules__ = ["torchvision.utils"]

import io

import torch
from torch import Tensor
from torchvision.utils import make_grid, save_image

from iwae_dist import rng
from iwae_dist.data.examples import Examples
from iwae_dist.estimators import posterior
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.model.iwae import IWAE
from iwae_dist.model.networks import use_mode

MIN_WIDTH = 600  # small images are enlarged to about this, pixel by pixel


def render_grid(images: Tensor, columns: int) -> bytes:
    """(n, C, H, W), nominally in [0, 1]."""
    is_unit = bool(images.min() > -0.5 and images.max() < 1.5)  # else real values with a scale of their own
    grid = make_grid(images.cpu(), nrow=columns, padding=1, pad_value=0.25, normalize=not is_unit)
    zoom = max(1, MIN_WIDTH // max(grid.shape[-1], grid.shape[-2] // 8))
    buffer = io.BytesIO()
    save_image(grid.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2), buffer, format="png")
    return buffer.getvalue()


def render_comparison(*versions: Tensor, columns: int = 16) -> bytes:
    """Versions of the same n images, each under the one before."""
    columns = min(columns, len(versions[0]))
    blank = versions[0].new_zeros(-len(versions[0]) % columns, *versions[0].shape[1:])
    rows = [torch.cat([version, blank]).unflatten(0, (-1, columns)) for version in versions]
    return render_grid(torch.stack(rows, 1).flatten(0, 2), columns)


@torch.no_grad()
def render_run_images(model: IWAE, validation: Examples) -> dict[str, bytes]:
    x, key = validation.get_inputs(torch.arange(min(30, len(validation)), device=model.device))
    with use_mode(model, training=False), rng.fork_generator(0, model.device):
        outputs = model.sample_examples(60, mean=True), x, posterior.reconstruct(ImportanceSampler(model, 10), x, key)
    samples, *pair = (model.schema.unstandardize(output).unflatten(-1, model.shape) for output in outputs)
    return {"samples": render_grid(samples, 10), "reconstructions": render_comparison(*pair, columns=10)}
