"""The commands that write a model's outputs: select rows, call an estimator, write an image or an array."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from iwae_dist import rng
from iwae_dist.checkpointing.sources import open_checkpoint
from iwae_dist.cli.command import MAX_BLOCK_VALUES, Command, Options
from iwae_dist.cli.files import MaskReader, write_array, write_output, write_table
from iwae_dist.cli.tables import write_imputed_tables, write_new_table
from iwae_dist.data.examples import Examples, check_finite
from iwae_dist.errors import UserError
from iwae_dist.estimators import posterior
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.evaluation.selection import Selection
from iwae_dist.runtime.cpu import configure_cpu_runtime
from iwae_dist.runtime.launcher import select_device
from iwae_dist.tracking.images import render_comparison, render_grid


@contextmanager
def _open_command(checkpoint: str, options: Options, seed: int) -> Iterator[Command]:
    with configure_cpu_runtime(), torch.no_grad():
        yield Command(open_checkpoint(checkpoint, options.get("wandb.mode", "auto")), options, select_device(), seed)


def _check_rows(outputs: Tensor, noun: str, selection: Selection, index: np.ndarray) -> Tensor:
    return check_finite(outputs, noun, lambda position: selection.describe_row(index[position]))


def sample(checkpoint: str, options: Options, out: str, n: int, seed: int) -> None:
    with _open_command(checkpoint, options, seed) as command, rng.fork_generator(seed, command.model.device):
        path, model = command.check_image_or_array(out, n, may_be_table=True), command.model
        if model.schema.columns:
            write_new_table(command, path, (model.sample_examples(len(index)) for index in command.split_blocks(n)), n)
        elif _is_png(path):
            write_output(path, render_grid(command.to_images(model.sample_examples(n, mean=True)), round(n**0.5)))
        else:
            write_array(path, (model.sample(len(index)) for index in command.split_blocks(n)), n)


def reconstruct(checkpoint: str, options: Options, out: str, n: int, k: int, seed: int, split: str | None) -> None:
    with _open_command(checkpoint, options, seed) as command:
        path, selection = command.check_image_or_array(out, n, may_be_table=True), command.select_rows(split)
        count, sampler = min(n, len(selection)), ImportanceSampler(command.model, k)

        def compute_block(index: np.ndarray) -> tuple[Tensor, Tensor]:
            x, key = command.read_inputs(selection, index)
            return x, _check_rows(posterior.reconstruct(sampler, x, key), "reconstruction", selection, index)

        if command.schema.columns:
            write_new_table(command, path, (compute_block(index)[1] for index in command.split_blocks(count)), count)
        elif _is_png(path):
            write_output(path, render_comparison(*map(command.to_images, compute_block(np.arange(count)))))
        else:
            write_array(
                path,
                (command.schema.to_output(compute_block(index)[1]) for index in command.split_blocks(count)),
                count,
            )


def interpolate(checkpoint: str, options: Options, out: str, n: int, steps: int, seed: int, split: str | None) -> None:
    with _open_command(checkpoint, options, seed) as command:
        path, selection = command.check_image_or_array(out, n * steps), command.select_rows(split)
        if not (count := min(n, len(selection) // 2)):
            raise UserError("interpolation needs at least two examples")
        if steps * command.model.size > MAX_BLOCK_VALUES:
            raise UserError(f"--steps must be at most {MAX_BLOCK_VALUES // command.model.size} for this model")

        def compute_block(index: np.ndarray) -> Tensor:
            start, end = (command.read_inputs(selection, 2 * index + offset)[0] for offset in (0, 1))
            lines = posterior.interpolate(command.model, start, end, steps)
            return check_finite(
                lines, "interpolation", lambda i: " or ".join(selection.describe_row(2 * index[i] + j) for j in (0, 1))
            )

        if _is_png(path):
            write_output(path, render_grid(command.to_images(compute_block(np.arange(count)).flatten(0, 1)), steps))
        else:
            write_array(
                path, map(command.schema.to_output, map(compute_block, command.split_blocks(count, steps))), count
            )


def impute(
    checkpoint: str,
    options: Options,
    out: str,
    n: int | None,
    k: int | None,
    seed: int,
    split: str | None,
    mask: str | None,
    num_imputations: int | None,
) -> None:
    with _open_command(checkpoint, options, seed) as command:
        if command.schema.columns:
            write_imputed_tables(command, out, n, k, split, mask, num_imputations)
            return
        if num_imputations:
            raise UserError("--num_imputations needs a table model; train one with --config tabular")
        path = command.check_image_or_array(out, n or 32, (mask or "",))
        selection, k = command.select_rows(split, allow_nan=True), k or 32
        if mask is None and all(part.source.summary.nan_row is None for part in selection.parts.values()):
            mask = "bottom"
        count = min(n or (32 if _is_png(path) else len(selection)), len(selection))
        schema, sampler = command.schema, ImportanceSampler(command.model, k)
        masks, source = (
            MaskReader(mask, schema, selection, count, seed) if mask else None,
            next(iter(selection.parts.values())).source,
        )

        def read_stored(part: Examples, part_index: Tensor, _: np.ndarray) -> Tensor:
            return part.source.read_rows(part.rows[part_index.numpy()])[:, part.layout].double()

        def compute_block(index: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            stored = selection.gather(index, read_stored)
            hidden = masks.read(index) if masks else stored.isnan()
            for position in (stored.isnan() & ~hidden).any(1).nonzero()[:1]:
                raise UserError(f"{selection.describe_row(index[position])} holds NaN outside --mask {mask}")
            x, key = command.read_inputs(selection, index, hidden)
            imputed = posterior.impute(sampler, x, hidden.to(x.device), key)
            return x.cpu(), hidden, _check_rows(imputed, "imputation", selection, index).cpu(), stored

        def to_stored_form(index: np.ndarray) -> Tensor:
            _, hidden, imputed, stored = compute_block(index)
            values = schema.unstandardize(imputed)
            if schema.binarize == "none":  # the observed values are copied, and the imputed ones take their scale
                divisor = selection.gather(index, lambda part, rows, _: torch.full((len(rows), 1), part.divisor))
                dtype = values.dtype if source.array.itemsize <= 4 else torch.float64
                values = (values * divisor).to(dtype).where(hidden, stored.to(dtype))
            return schema.to_layout(values, schema.output_shape if source.is_builtin else source.shape)

        if _is_png(path):
            _, hidden, imputed, _ = compute_block(np.arange(count))
            original, imputed = map(
                command.to_images, (command.read_inputs(selection, np.arange(count))[0].cpu(), imputed)
            )
            masked = original.masked_fill(hidden.view_as(original), (original.min() + original.max()) / 2)
            write_output(path, render_comparison(original, masked, imputed))
        else:
            write_array(path, map(to_stored_form, command.split_blocks(count)), count)


def encode(
    checkpoint: str,
    options: Options,
    out: str,
    n: int | None,
    k: int,
    seed: int,
    split: str | None,
    index_out: str | None,
) -> None:
    with _open_command(checkpoint, options, seed) as command:
        path, index_path = (
            command.check_output(out, ".npy"),
            None if index_out is None else command.check_output(index_out, ".csv"),
        )
        selection, sampler = command.select_rows(split), ImportanceSampler(command.model, k)
        count = min(n or len(selection), len(selection))

        def compute_block(index: np.ndarray) -> Tensor:
            means = posterior.compute_posterior_mean(sampler, *command.read_inputs(selection, index))
            return _check_rows(means, "posterior mean", selection, index)

        write_array(path, map(compute_block, command.split_blocks(count)), count)
        if index_path:
            write_table(index_path, selection, count, {})


def _is_png(path: Path) -> bool:
    return path.suffix.lower() == ".png"
