"""The step and its optimizers: what a CUDA graph needs of them, checked without a GPU."""

import copy
import math

import pytest
import torch
from helpers import VARIANTS, assert_same_run, make_job, make_model
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import iwae_dist
from iwae_dist import UserError, rng
from iwae_dist.checkpointing.checkpoint import read_checkpoint
from iwae_dist.config import EvalConfig, OptimizerConfig
from iwae_dist.data.batches import Batch
from iwae_dist.estimators.importance import ImportanceSampler
from iwae_dist.estimators.methods import build_sampler
from iwae_dist.model.iwae import IWAE
from iwae_dist.runtime import compilation, cuda_graph
from iwae_dist.training import optimizer, plan
from iwae_dist.training.step import Step

ONE = torch.ones(())


def get_first_batch(job):
    return next(job.batches.iterate_batches(0))


def get_gradient(step):
    return torch.cat([weights.grad for weights in step.loss.parameters()])


@pytest.mark.parametrize("variant", VARIANTS)
def test_step_reads_nothing_back_and_creates_no_cpu_tensor(variant, tiny):
    """The meta device raises on both, as a stand-in for a GPU."""
    job, meta = make_job(tiny | VARIANTS[variant]), torch.device("meta")
    batch = Batch(*(tensor.to(meta) for tensor in get_first_batch(job)))
    job.context.device, job.model = meta, job.model.to(meta)
    step = Step(job)
    step.uses_loss_scaling = True
    for step_index in (0, job.total_steps - 1):
        step(batch, step_index)
    assert get_gradient(step).is_meta
    key = rng.derive_keys(torch.arange(3, device=meta))
    assert ImportanceSampler(job.model, 7).sample_terms(torch.zeros(3, 784, device=meta), key).shape == (2, 3, 7)


class OperationRecorder(TorchDispatchMode):
    """Every operation with its Python arguments, which a CUDA graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, [repr(value) for value in args if isinstance(value, int | float)]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("variant", ["dreg", "ciwae"])
def test_state_addresses_and_operations_are_fixed_across_steps_and_a_resume(variant, tiny, tmp_path):
    options = tiny | VARIANTS[variant] | {"out": tmp_path, "optimizer.schedule": "linear"}
    iwae_dist.train("reference", options)
    step = Step(job := make_job(options))

    def get_addresses():
        tensors = [
            *step.get_mutable_tensors(),
            *step.get_state().values(),
            *job.model.parameters(),
            step.lr,
            step.kl_weight,
        ]
        return [tensor.data_ptr() for tensor in tensors]

    addresses, traces = get_addresses(), []
    step.warm_up(get_first_batch(job))
    for step_index, batch in zip((0, 5, 20), job.batches.iterate_batches(0), strict=False):
        step(batch, step_index)
        with OperationRecorder() as recorder:
            step.functions[-1](*batch)
        traces.append(recorder.calls)
        step.restore(checkpoint := read_checkpoint(max(tmp_path.glob("checkpoints/*"))))
    assert get_addresses() == addresses and traces[0] == traces[1] == traces[2]
    assert all(tensor.equal(checkpoint.tensors[name]) for name, tensor in step.get_state().items())


@pytest.mark.parametrize(
    ("fault", "message"),
    [(None, None), ("raises", "capture failed: injected"), ("differs", "a replay differs from a direct call")],
)
def test_failed_or_differing_capture_continues_uncaptured(
    fault, message, tiny, tiny_run, tmp_path, monkeypatch, capsys
):
    def capture(function, inputs):
        if fault == "raises":
            raise RuntimeError("injected\nin two lines")
        return lambda values, keys, weight: function(values, keys + (fault == "differs"), weight)

    monkeypatch.setattr(plan, "get_capture_skip_reason", lambda *_: None)
    monkeypatch.setattr(cuda_graph, "CapturedFunction", capture)
    assert iwae_dist.train("reference", tiny | {"out": tmp_path})["cuda_graph"] == (fault is None)
    assert (f"continuing without a CUDA graph; {message}\n" in capsys.readouterr().out) == bool(fault)
    assert_same_run(tmp_path, tiny_run)


def test_replay_check_accepts_boolean_integer_and_infinite_buffers(tiny, monkeypatch):
    monkeypatch.setattr(plan, "get_capture_skip_reason", lambda *_: None)
    monkeypatch.setattr(cuda_graph, "CapturedFunction", lambda function, inputs: function)
    job = make_job(tiny)
    for name, values in {"flags": [True, False], "index": [1, 2], "mask": [0, -math.inf], "empty": []}.items():
        job.model.register_buffer(name, torch.tensor(values))
    step = Step(job)
    step.warm_up(get_first_batch(job))
    assert step.capture_skip_reason is None


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_fp16_overflow_skips_steps_until_the_scale_fits(name, tiny):
    options = tiny | {"optimizer.name": name, "optimizer.weight_decay": 0.1}
    job, plain_job = make_job(options), make_job(options)
    job.precision = "fp16"
    step, batch = Step(job), get_first_batch(job)
    step.loss_scale.fill_(2.0**24)
    before = copy.deepcopy(job.model.state_dict())
    step(batch, 0)
    torch.testing.assert_close(job.model.state_dict(), before, atol=0, rtol=0)
    assert not any(tensor.any() for key, tensor in step.get_state().items() if key.startswith("optimizer"))
    for _ in range(19):
        step(batch, 0)
    skipped, consecutive = step.skip_counts.tolist()
    assert 1 < skipped < 19 and consecutive == 0 and step.loss_scale == 2 ** (24 - skipped)

    scale = step.loss_scale.div_(8).item()  # so that the next step does not overflow too
    plain_job.model.load_state_dict(job.model.state_dict())
    plain = Step(plain_job)
    step.growth_count.fill_(1999)
    step(batch, 0)
    plain(batch, 0)
    assert (get_gradient(step) / scale - get_gradient(plain)).norm() < 0.01 * get_gradient(plain).norm()
    assert step.get_scaler_state() == {"scale": 2 * scale, "_growth_tracker": 0}


@pytest.mark.parametrize("variant", ["piwae", "resampled"])
def test_micro_batches_give_the_same_run(variant, tiny, tmp_path, monkeypatch, capsys):
    options = tiny | VARIANTS[variant]
    iwae_dist.train("reference", options | {"out": tmp_path / "whole"})
    model = (job := make_job(options)).model
    budget = plan.BYTES_PER_PARAMETER * sum(weight.numel() for weight in model.parameters())
    budget += plan.BYTES_PER_ACTIVATION * plan.measure_cost(model).count_values(7, job.config.objective.sample_count)
    monkeypatch.setattr(plan, "get_memory_budget", lambda _: budget)
    iwae_dist.train("reference", options | {"out": tmp_path / "parts"})
    assert "micro-batches of 6" in capsys.readouterr().out
    assert_same_run(tmp_path / "whole", tmp_path / "parts", atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_traces_as_whole_graphs_with_the_same_update(variant, tiny, monkeypatch):
    monkeypatch.setattr(
        compilation,
        "compile_function",
        lambda function, device: torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager"),
    )
    steps = [Step(make_job(tiny | VARIANTS[variant] | {"train.compile": mode})) for mode in (False, True)]
    for step in steps:
        step.warm_up(batch := get_first_batch(step.job))
        step(batch, 12)
    assert steps[1].compile_skip_reason is None
    # Biases are added in another order, and fp32 resolves a log-weight of thousands of nats to about 5e-4.
    torch.testing.assert_close(*map(get_gradient, steps), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(*(step.get_state() for step in steps), atol=1e-3, rtol=2e-3)


def test_compiled_run_equals_an_eager_one(tiny, tiny_run, tmp_path):
    torch.compiler.reset()
    counters.clear()
    assert iwae_dist.train("reference", tiny | {"train.compile": True, "out": tmp_path})["compiled"]
    assert counters["stats"]["unique_graphs"] == 4  # binarization, loss, update and the test's chunk
    assert_same_run(tmp_path, tiny_run, atol=2e-5)


def test_compiled_is_false_past_the_recompile_limit(tiny, tiny_run, tmp_path, capsys):
    torch.compiler.reset()
    with torch._dynamo.config.patch(accumulated_recompile_limit=0):
        assert not iwae_dist.train("reference", tiny | {"train.compile": True, "out": tmp_path})["compiled"]
    assert "continuing in eager mode; compilation failed" in capsys.readouterr().out
    assert_same_run(tmp_path, tiny_run)


@pytest.mark.parametrize("mode", ["auto", True])
@pytest.mark.parametrize("method", ["importance", "adaptive", "ais"])
def test_no_estimator_is_compiled_on_a_gpu(method, mode, monkeypatch):
    sampler = build_sampler(make_model(), EvalConfig(method=method), "fp32", 100)
    monkeypatch.setattr(IWAE, "device", torch.device("cuda"))
    assert sampler.compile(mode, 1e9) == compilation.GPU_EVALUATION_REASON and not sampler.is_compiled


@pytest.mark.parametrize("missing", ["C\\+\\+ compiler", "Python.h"])
def test_missing_build_tool_is_named(missing, monkeypatch, tmp_path):
    if missing == "Python.h":
        monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
    arguments = torch.device("cpu"), compilation.Workload(1e9, 100, 1e6)
    with pytest.raises(UserError, match=missing) as error:
        compilation.get_compile_skip_reason(True, *arguments)
    assert compilation.get_compile_skip_reason("auto", *arguments) in str(error.value)


def make_parameters(*shapes):
    torch.manual_seed(0)
    return {str(index): torch.nn.Parameter(torch.randn(shape)) for index, shape in enumerate(shapes)}


def test_flat_parameters_keep_their_values_and_are_aligned_in_16_and_32_bits():
    parameters = make_parameters((3, 7), (1,), (3, 7), (5,), (4, 4))
    expected = copy.deepcopy(parameters)
    flat = optimizer.FlatParameters(parameters)
    torch.testing.assert_close(parameters, expected, atol=0, rtol=0)
    views = [*parameters.values(), *flat.unflatten(flat.weights.bfloat16()).values()]
    assert [view.data_ptr() % 16 for view in views] == [0] * 10


def test_adamw_matches_torch():
    actual, expected = make_parameters((3, 4), (5,)), make_parameters((3, 4), (5,))
    flat, config = optimizer.FlatParameters(actual), OptimizerConfig(beta1=0.8, eps=1e-4)
    adam, oracle = (
        optimizer.AdamW(flat, config, 0.3),
        torch.optim.AdamW(expected.values(), 0.05, (0.8, 0.999), 1e-4, 0.3),
    )
    for _ in range(30):
        for name, view in flat.unflatten(grad := torch.randn_like(flat.weights)).items():
            expected[name].grad = view
        oracle.step()
        with torch.no_grad():
            adam.update(grad, 0.05 * ONE, ONE)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("max_padding_macs", "batch_count"), [(0, 3), (1e9, 1)])
@torch.no_grad()
def test_muon_steps_along_each_polar_factor(max_padding_macs, batch_count, monkeypatch):
    monkeypatch.setitem(optimizer.MAX_PADDING_MACS, "cpu", max_padding_macs)
    matrices = make_parameters((8, 20), (20, 8), (3, 12), (3, 12), (8, 20), (6, 2, 3, 5))
    flat = optimizer.FlatParameters(matrices)
    muon, grad = optimizer.Muon(flat, OptimizerConfig(), torch.float32), flat.weights.clone()
    flat.weights.zero_()
    muon.update(grad, ONE, ONE)
    assert len(muon.batch_ranges) == batch_count
    for name, matrix_grad in flat.unflatten(grad).items():
        u, _, vh = torch.linalg.svd(matrix_grad.flatten(1), full_matrices=False)
        in_singular_basis = u.T @ -matrices[name].flatten(1) @ vh.T / (0.2 * math.sqrt(max(len(u), vh.shape[1])))
        torch.testing.assert_close(in_singular_basis, in_singular_basis.diag().diag(), atol=1e-3, rtol=0)
        assert in_singular_basis.diag().min() > 0.6 and in_singular_basis.diag().max() < 1.25
