"""The floating-point type of the matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from iwae_dist.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def supports_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()  # without oneDNN, bf16 is 8x slower than fp32


def resolve_precision(requested: str, device: torch.device) -> str:
    if requested == "auto":
        return "bf16" if supports_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    if requested not in DTYPES:
        raise UserError(f"precision must be one of auto, {', '.join(DTYPES)}, not {requested!r}")
    if requested == "fp16" and device.type != "cuda":
        raise UserError("precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    if requested == "bf16" and device.type == "cuda" and not supports_bf16(device):
        raise UserError(f"precision bf16 is unsupported on {torch.cuda.get_device_name(device)}; use fp16 or fp32")
    return requested


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """With fp32, this also turns off an autocast that the caller has entered."""
    device_type = "cuda" if device.type == "cuda" else "cpu"
    dtype = None if precision == "fp32" else DTYPES[precision]
    # The cache of cast weights lasts until the outermost autocast ends, so it would outlive an update.
    return torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Full fp32 products, whatever the caller has set: TF32 shifts a mixture's log-density by up to a nat."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    previous = [backend.fp32_precision for backend in backends]
    if not {"tf32", "bf16"} & set(previous):
        yield
        return
    previous_global = "highest"
    with suppress(RuntimeError):  # raised if the caller has used the per-backend settings
        previous_global = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_global)
        for backend, value in zip(backends, previous, strict=True):
            backend.fp32_precision = value


def multiply_in_fp32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b for a density. Compiled code follows the TF32 setting of its caller, which disables it too."""
    with autocast(a.device, "fp32"), nullcontext() if torch.compiler.is_compiling() else disable_tf32():
        return a @ b
