"""What a user does with a model. Examples are arrays or tensors: flat, in the model's shape, or as they were stored."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from iwae_dist import rng
from iwae_dist.api.distribution import DataDistribution
from iwae_dist.api.tables import DEFAULT_K, impute_table, to_table
from iwae_dist.checkpointing.checkpoint import Checkpoint, write_checkpoint
from iwae_dist.config import MAX_EVAL_K, ObjectiveConfig
from iwae_dist.data.examples import Examples, check_finite, derive_evaluation_keys, read_examples
from iwae_dist.data.schema import NO_LIKELIHOOD, has_colour
from iwae_dist.data.source import summarize_values, to_tensor, wrap_data
from iwae_dist.errors import UserError
from iwae_dist.estimators import posterior
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.estimators.log_weights import sample_log_weights
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.estimators.objectives import Bound, compute_resampled_surrogate, compute_surrogate, log_mean_exp
from iwae_dist.model.iwae import IWAE
from iwae_dist.model.networks import use_mode
from iwae_dist.options import build_eval_config, build_objective
from iwae_dist.runtime.cpu import configure_cpu_runtime
from iwae_dist.runtime.precision import autocast, disable_tf32, resolve_precision

type Array = Tensor | np.ndarray


class Model(IWAE):
    """A `seed` makes a call repeatable. Without one, a call follows torch's global generator.

    `log_weights` and `loss` follow the model's own train or eval mode. The other methods run in eval mode.
    """

    header: dict[str, Any]  # of the checkpoint that the model came from, or of an untrained one
    bound: Bound | None = None  # the user's own

    def encode(self, x: Array) -> Distribution:
        """q(z_1 | x), with batch shape (B,)."""
        with use_mode(self, training=False):
            proposal = self.condition_on(self._to_inputs(x)).proposal
        std = _check_rows(proposal.log_std[:, 0].exp(), "proposal")
        mean = _check_rows(proposal.mean[:, 0], "proposal")
        if proposal.mixing is None:
            return Independent(Normal(mean, std, validate_args=False), 1)
        return MultivariateNormal(
            mean, scale_tril=std.diag_embed() + std[..., None] * proposal.mixing, validate_args=False
        )

    def decode(self, z: Array) -> Distribution:
        """z_1 (..., latents) -> p(x | z_1) over flat examples, with batch shape (...)."""
        with use_mode(self, training=False):
            values = self.predict(torch.as_tensor(z).to(self.data_mean))
        is_identity = self.schema.scale is None and not self.schema.channels_last
        return Independent(values, 1) if is_identity else DataDistribution(values, self.schema, self.data_mean)

    def log_likelihood(
        self,
        x: Array,
        k: int | None = None,
        seed: int | None = None,
        precision: str = "fp32",
        method: str = "importance",
        ais_steps: int | None = None,
    ) -> Tensor:
        """(B,): the k-sample estimate of log p(x), in nats. `method` and its default k are those of `eval.method`."""
        config = build_eval_config(method, k, ais_steps)
        with self._run_inference():
            sampler = build_sampler(self, config, resolve_precision(precision, self.device), max(1, len(x)))
            sampler.compile("auto", len(x))
            inputs = self._to_inputs(x, is_scored=True)
            rounds = zip(
                inputs.split(sampler.round_rows), self._derive_keys(inputs, seed).split(sampler.round_rows), strict=True
            )
            return _check_rows(
                torch.cat([log_mean_exp(sampler.sample_terms(*pair).sum(0)) for pair in rounds]), "score"
            )

    def sample(self, n: int, seed: int | None = None, mean: bool = False, precision: str = "fp32") -> Any:
        """n examples from p(x), or with `mean` the means of p(x | z), which make smoother images."""
        if n < 1:
            raise UserError(f"n must be at least 1, not {n}")
        with (
            self._run_inference(),
            rng.fork_generator(seed, self.device),
            autocast(self.device, resolve_precision(precision, self.device)),
        ):
            return self._to_output(self.sample_examples(n, mean))

    def posterior_mean(self, x: Array, k: int = 100, seed: int | None = None, precision: str = "fp32") -> Tensor:
        """(B, all layers' latents): E[z | x] by importance weighting."""
        with self._open_sampler(x, k, precision) as sampler:
            inputs = self._to_inputs(x)
            return _check_rows(
                posterior.compute_posterior_mean(sampler, inputs, self._derive_keys(inputs, seed)), "posterior mean"
            )

    def reconstruct(self, x: Array, k: int = 100, seed: int | None = None, precision: str = "fp32") -> Tensor:
        """The mean of p(x | z), for one z resampled from k proposals by importance weight. Shaped as x."""
        with self._open_sampler(x, k, precision, may_compile=True) as sampler:
            inputs = self._to_inputs(x)
            means = _check_rows(
                posterior.reconstruct(sampler, inputs, self._derive_keys(inputs, seed)), "reconstruction"
            )
            if self.schema.columns:
                return self._to_output(means)
            return self.schema.to_layout(self.schema.unstandardize(means), tuple(np.shape(x)[1:]))

    def interpolate(self, start: Array, end: Array, steps: int = 10, precision: str = "fp32") -> Tensor:
        """(B, steps, ...): decoded means along the line between two examples' proposal means."""
        with self._run_inference(), autocast(self.device, resolve_precision(precision, self.device)):
            lines = posterior.interpolate(self, self._to_inputs(start), self._to_inputs(end), steps)
            return self.schema.to_output(_check_rows(lines, "interpolation"))

    def impute(
        self,
        x: Any,
        hidden: Array | None = None,
        k: int | None = None,
        seed: int | None = None,
        chains: int | None = None,
        rounds: int | None = None,
        precision: str = "fp32",
        num_imputations: int | None = None,
    ) -> Any:
        """x with E[value | the observed values] wherever it is missing or `hidden` is true. No hidden value is read.

        A table model returns the type that it is given, and with `num_imputations` a list of sampled tables.
        """
        if self.schema.columns:
            if chains or rounds:
                raise UserError("chains and rounds have no effect here: a table model imputes in one pass")
            return self._impute_table(x, hidden, DEFAULT_K if k is None else k, seed, precision, num_imputations)
        if num_imputations:
            raise UserError("num_imputations needs a table model")
        values = to_tensor(x).to(self.device)
        if hidden is None and not values.isnan().any():
            raise UserError("x has no NaN, so hidden must say which values to impute")
        hidden = values.isnan() if hidden is None else to_tensor(hidden).to(self.device) != 0
        k, chains, rounds = 32 if k is None else k, chains or 8, rounds or 8
        layout = self.schema.get_layout(tuple(values.shape[1:]), "x")
        hidden = hidden[None] if self.schema.is_one_mask(tuple(hidden.shape)) else hidden
        if len(hidden) not in (1, len(values)):
            raise UserError(f"a mask of shape {tuple(hidden.shape)} does not fit x of shape {tuple(values.shape)}")
        mask = hidden.flatten(1)[:, self.schema.get_layout(tuple(hidden.shape[1:]), "the mask")].expand(len(values), -1)
        values = values.flatten(1)[:, layout].masked_fill(mask, 0)
        with self._open_sampler(x, k, precision) as sampler:
            inputs, divisor = self._convert_values(values, is_float=_is_float(x))
            inputs = inputs.masked_fill(mask, 0)
            imputed = _check_rows(
                posterior.impute(sampler, inputs, mask, self._derive_keys(inputs, seed), chains, rounds), "imputation"
            )
        imputed = self.schema.unstandardize(imputed) * divisor
        if self.is_standardized and not values.float().double().equal(values.double()):
            imputed = imputed.double()  # so that the observed values return exactly
        return self.schema.to_layout(imputed.where(mask, values.to(imputed)), tuple(np.shape(x)[1:]))

    def _impute_table(
        self, x: Any, hidden: Array | None, k: int, seed: int | None, precision: str, draw_count: int | None
    ) -> Any:
        examples = self._read_table(x)
        assert examples.source.table
        mask, shape = None, examples.source.table.frame.shape
        if hidden is not None:
            if np.shape(hidden) not in (shape, shape[1:]):
                raise UserError(f"a mask of shape {tuple(np.shape(hidden))} does not fit x of shape {shape}")
            mask = (to_tensor(hidden).cpu() != 0).expand(shape)[:, examples.source.column_index]
        with self._open_sampler(x, k, precision) as sampler:
            tables = impute_table(
                sampler, examples, int(torch.randint(2**62, ())) if seed is None else seed, mask, draw_count
            )
        results = [table.to_array() if examples.source.table.is_array else table.to_frame() for table in tables]
        results = [torch.from_numpy(result).to(x.device) for result in results] if isinstance(x, Tensor) else results
        return results if draw_count else results[0]

    def _read_table(self, x: Any) -> Examples:
        examples = read_examples(wrap_data("x", x), self.schema)
        for note in examples.source.notes:
            warnings.warn(note, stacklevel=4)
        return examples

    def _to_output(self, x: Tensor) -> Any:
        """A DataFrame for a model of one, else a tensor."""
        if self.schema.columns and not self.schema.is_array:
            return to_table(self, x).to_frame()
        return (
            torch.from_numpy(to_table(self, x).to_array()).to(x.device)
            if self.schema.columns
            else self.schema.to_output(x)
        )

    def log_weights(self, x: Array, k: int, seed: int | None = None) -> Tensor:
        """(B, k): log p(x, z) - log q(z | x) for reparameterized z, differentiable in every parameter."""
        inputs = self._to_inputs(x)
        return sample_log_weights(
            self.condition_on(inputs), self._sample_noise(len(inputs), _check_k(k), seed)[0]
        ).log_w()

    def loss(
        self,
        x: Array,
        objective: str | None = None,
        k: int = 5,
        seed: int | None = None,
        kl_weight: float = 1.0,
        **settings: float,
    ) -> Tensor:
        """Minus the objective's mean bound, with the gradient that training follows. `settings` are `objective.*`."""
        config: ObjectiveConfig = build_objective(objective or ("custom" if self.bound else "iwae"), k, settings)
        if config.name == "custom" and not self.bound:
            raise UserError("objective custom needs a model with a bound")
        inputs = self._to_inputs(x)
        densities, weight = self.condition_on(inputs), inputs.new_tensor(kl_weight)
        eps, u = self._sample_noise(len(inputs), config.sample_count, seed)
        if config.resample:
            return -compute_resampled_surrogate(densities, eps, u, config, weight)[0].mean()
        return -compute_surrogate(densities, eps, config, weight, self.bound if config.name == "custom" else None)[
            0
        ].mean()

    def save_checkpoint(self, path: str | Path) -> None:
        """The current weights, as a file for `iwae_dist.load`, `--init` and the commands."""
        write_checkpoint(Path(os.path.expanduser(path)), self.to_checkpoint())

    def to_checkpoint(self) -> Checkpoint:
        # No metrics, since the weights may have changed since they were measured.
        return Checkpoint(self.header | {"metrics": {}}, self.state_dict(), self.schema)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load_weights(self)
        self.set_schema(checkpoint.schema)
        self.header = {key: checkpoint.header[key] for key in ("config", "data", "split", "parent")}

    @contextmanager
    def _run_inference(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            use_mode(self, training=False),
            configure_cpu_runtime(),
            disable_tf32(),
            autocast(self.device, "fp32"),
        ):
            yield

    @contextmanager
    def _open_sampler(self, x: Array, k: int, precision: str, may_compile: bool = False) -> Iterator[ImportanceSampler]:
        with self._run_inference():
            sampler = ImportanceSampler(self, _check_k(k), resolve_precision(precision, self.device), max(1, len(x)))
            sampler.compile("auto" if may_compile else False, len(x))
            yield sampler

    def _derive_keys(self, x: Tensor, seed: int | None) -> Tensor:
        if seed is not None:
            return derive_evaluation_keys(x, self.schema, seed)
        # Without a seed, equal rows get independent noise, as repeated calls do.
        return rng.derive_keys(torch.arange(len(x), device=x.device), int(torch.randint(2**62, ())))

    def _sample_noise(self, row_count: int, k: int, seed: int | None) -> tuple[Tensor, Tensor]:
        """Normal eps (B, k, latents), and uniform u (B, 1) for resampling."""
        with rng.fork_generator(seed, self.device):
            like = self.data_mean
            return like.new_empty(row_count, k, sum(self.latent_sizes)).normal_(), like.new_empty(
                row_count, 1
            ).uniform_()

    def _to_inputs(self, x: Array, is_scored: bool = False) -> Tensor:
        """The user's examples -> model inputs (B, D)."""
        if self.schema.columns:
            return self._read_table(x).take(torch.arange(len(x))).to(self.data_mean)
        values = to_tensor(x).to(self.device)
        stored_shape = tuple(values.shape[1:])
        layout, values = self.schema.get_layout(stored_shape, "x"), values.flatten(1)
        if values.shape[1] > self.size and has_colour(values, stored_shape[1:] != self.shape[1:]).any():
            raise UserError(f"x is in colour, but the model takes grey images {self.shape}")
        return self._convert_values(values[:, layout], _is_float(x), is_scored)[0]

    def _convert_values(self, values: Tensor, is_float: bool, is_scored: bool = False) -> tuple[Tensor, int]:
        """Values (B, D) in the model's order -> model inputs, and the divisor that took them there."""
        if not len(values):
            raise UserError("x holds no examples")
        summary, schema = summarize_values(iter([values.detach()])), self.schema
        if (row := summary.nan_row) is not None or (row := summary.infinite_row) is not None:
            raise UserError(f"row {row} of x holds NaN or infinity")
        # Floats in [0, 1] are the methods' own scale, even in a batch of pure black and white.
        divisor = 1 if is_float and summary.is_unit else schema.get_divisor(summary, "x")
        if is_scored and schema.kind == "grey" and not summary.is_bits:
            warnings.warn(NO_LIKELIHOOD, stacklevel=4)
        elif is_scored:
            replace(schema, binarize="none").check_support(summary, "x")
        return schema.standardize(values.double() / divisor).to(self.data_mean), divisor


def _is_float(x: Array) -> bool:
    return x.is_floating_point() if isinstance(x, Tensor) else np.asarray(x).dtype.kind == "f"


def _check_rows(outputs: Tensor, noun: str) -> Tensor:
    return check_finite(outputs, noun, "row {} of x".format)


def _check_k(k: int) -> int:
    if not 1 <= k <= MAX_EVAL_K:
        raise UserError(f"k must be between 1 and {MAX_EVAL_K}, not {k}")
    return k
