"""An 8-bit model's test bits/dim beside lossless WebP on the same test images: `webp.py RUN`."""

import io
import json
import math
import sys
from pathlib import Path

import torch
from PIL import Image
from torchvision.utils import make_grid

from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.presets import resolve_config
from iwae_dist.runtime.memory import CPU
from iwae_dist.training.run_data import load_run_data


def count_webp_bits(image: torch.Tensor) -> int:
    """(C, H, W) bytes."""
    buffer = io.BytesIO()
    Image.fromarray(image.expand(3, -1, -1).movedim(0, -1).numpy()).save(buffer, "WEBP", lossless=True, quality=100)
    return 8 * buffer.tell()


if __name__ == "__main__":
    run = Path(sys.argv[1])
    data = load_run_data(resolve_config(run / "config.yaml"), {}, None, open_checkpoint(run), None, CPU)
    images = data.splits["test"].take(torch.arange(len(data.splits["test"]))).view(-1, *data.schema.shape)
    sheet = make_grid(images, math.isqrt(len(images)), padding=0)  # one file: no header and code table for each image
    print(f"the model: {json.loads((run / 'results.json').read_text())['bits_per_dim']:.2f} bits/dim")
    print(f"WebP, a file for each image: {sum(map(count_webp_bits, images)) / images.numel():.2f}")
    print(f"WebP, one sheet: {count_webp_bits(sheet) / images.numel():.2f}")
