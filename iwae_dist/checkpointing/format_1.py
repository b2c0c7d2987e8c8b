"""Format 1's header, migrated to today's. Its tensors need no change."""

from typing import Any

from torch import Tensor

from iwae_dist.data.schema import KINDS_BY_LIKELIHOOD


def migrate_header(header: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    config = header["config"]
    data, kind = config["data"], KINDS_BY_LIKELIHOOD[config["model"]["likelihood"]]
    binarize = data["binarize"] if kind == "bits" else "none"
    divisor = 1
    if kind == "bits" and binarize == "none" and not header["binary_data"]:
        kind = "grey"
    if kind == "reals":  # data in [0, 1], as bytes were after their division by 255, got one scale for all values
        scale, mean = tensors["likelihood.scale"], tensors["data_mean"]
        divisor = 255 if scale.min() == scale.max() <= 0.5 and mean.min() >= 0 and mean.max() <= 1 else 1
    return header | {
        "schema": {"kind": kind, "shape": header["shape"], "binarize": binarize, "divisor": divisor},
        "split": {
            "is_format_1": True,
            "is_builtin": not data["path"],
            "held_out_of_train": ["validation", "test"] if data["path"] and not data["test_path"] else ["validation"],
            "is_held_out": not config["init"],
            "min_seen_hash": 0.0,
        },
        "parent": config["init"] and {"source": config["init"]},
    }
