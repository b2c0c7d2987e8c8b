"""Autoregressive context. A model that saw the pixel that it predicts would report an excellent, false likelihood."""

import itertools

import pytest
import torch
from helpers import make_model, sample_bits

from iwae_dist.model.context import ADJACENT, DISTANT, PixelContext
from iwae_dist.model.likelihoods import LIKELIHOODS

SMALL_SHAPES = [(1, 3, 4), (1, 2, 6), (1, 5, 2), (3, 2, 2), (7,)]


def randomize(context):
    """A new context has no effect."""
    torch.nn.init.normal_(context.weights[-1], std=0.15)
    return context.requires_grad_(False)


def make_context(shape, likelihood="bernoulli"):
    torch.manual_seed(0)
    context = randomize(PixelContext(LIKELIHOODS[likelihood](torch.Size(shape).numel()), shape))
    return context, torch.randn(context.output_size)


def list_images(size):
    """Image n spells n in binary."""
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=size)))


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_probabilities_of_all_images_sum_to_one_and_samples_follow_them(shape):
    context, output = make_context(shape)
    images, values = list_images(context.size), context.get_distribution(output)
    probabilities = context(output, images).exp()
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(values.log_prob(images).sum(-1).exp(), probabilities)
    assert (probabilities - context.base(output[: context.size], images).exp()).abs().sum() > 0.2  # the context matters

    index = (values.sample((50_000,)) @ 2.0 ** torch.arange(context.size).flip(0)).long()
    counts, expected = index.bincount(minlength=len(images)), 50_000 * probabilities
    assert ((counts - expected).square() / expected)[
        expected > 5
    ].mean() < 1.35  # chi-square for each degree of freedom
    means = context.get_distribution(output.expand(20_000, -1)).mean
    torch.testing.assert_close(means.mean(0), probabilities @ images, atol=0.012, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 2, 1), (2, 1, 1)])
def test_probabilities_of_all_8_bit_images_sum_to_one_and_samples_follow_them(shape):
    context, output = make_context(shape, "logistic")
    images = torch.cartesian_prod(*[torch.arange(256) / 255] * 2)
    probabilities, samples = context(output, images).exp(), context.get_distribution(output).sample((50_000,))
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    for statistic in (lambda x: x[:, 1], lambda x: x.prod(1), lambda x: (x[:, 1] > x[:, 0]).float()):
        assert statistic(samples).mean() == pytest.approx(float(probabilities @ statistic(images)), abs=0.006)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("shape", [(1, 5, 7), (3, 4, 6), (1, 4, 1), (1, 4, 3)])
def test_changing_a_pixel_changes_no_output_at_or_before_it(shape, likelihood):
    context, output = make_context(shape, likelihood)
    x, u = sample_bits(context.size), torch.rand(context.size)
    changed = (x - torch.eye(context.size)).abs()  # row i has pixel i flipped
    before, after = (context.adjust_output(output, images) for images in (x.expand_as(changed), changed))
    is_affected = (after != before).unflatten(1, (context.base.channels, -1)).any(1)
    assert not is_affected.tril().any() and is_affected[:-1].any(1).float().mean() > 0.7

    image, means = context.sample_pixels(output, u)  # by diagonals, which must equal one pass over the image
    torch.testing.assert_close(
        means, context.base.get_distribution(context.adjust_output(output, image)).mean, atol=1e-4, rtol=1e-3
    )


def test_logits_equal_the_formula_pixel_by_pixel():
    context, output = make_context((1, 4, 5))
    x, (logits, responses) = sample_bits(4, 5), output.view(2, 4, 5)
    padded, residuals = (torch.nn.functional.pad(image, (2, 2, 2, 0)) for image in (x, x - logits.sigmoid()))
    adjusted = context.adjust_output(output, x.flatten()).view(4, 5)
    for row, column in itertools.product(range(4), range(5)):
        index = tuple(
            zip(*[(2 + row + down, 2 + column + right) for _, down, right in ADJACENT + DISTANT], strict=True)
        )
        response_weight, *weights, gain, bias = context._run_network(padded[index][:, None]).flatten().tolist()
        expected = logits[row, column] * (1 + gain) + bias + response_weight * responses[row, column]
        torch.testing.assert_close(adjusted[row, column], expected + torch.tensor(weights) @ residuals[index][:4])


def test_lookup_equals_the_network_on_each_pixel():
    context, output = make_context((1, 6, 6))
    expected = context(output, x := sample_bits(20, 36))
    context.has_patterns = False
    torch.testing.assert_close(context(output, x), expected)


@pytest.mark.parametrize("hidden", [[0, 1, 2], [6, 7, 8], [0, 4, 5, 8]])
def test_imputation_and_likelihood_equal_the_exact_conditionals(hidden):
    model = make_model((1, 3, 3), latents=(2,), context=True, covariance="full").requires_grad_(False)
    randomize(model.likelihood)
    list(model.decoders[0].parameters())[-2].mul_(4)
    grid, images = torch.cartesian_prod(*[torch.linspace(-5, 5, 41)] * 2), list_images(9)
    weights = (-0.5 * grid.square().sum(1)).softmax(0)
    probabilities = model.decode(grid).log_prob(images[:, None]).exp() @ weights
    x, mask = images[[5, 300, 461]], torch.zeros(9, dtype=torch.bool).index_fill(0, torch.tensor(hidden), True)
    posterior = probabilities * ((images == x[:, None]) | mask).all(-1)
    expected = posterior @ images / posterior.sum(1, keepdim=True)
    torch.testing.assert_close(model.impute(x, mask, k=5000, seed=0, rounds=1), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(
        model.log_likelihood(x, 20_000, 0), probabilities[[5, 300, 461]].log(), atol=0.05, rtol=0
    )


def test_reconstruction_follows_its_seed_and_not_its_batch():
    model, x = make_model((1, 5, 5), context=True), sample_bits(6, 25)
    randomize(model.likelihood)
    torch.testing.assert_close(model.reconstruct(x, seed=0)[3:], model.reconstruct(x[3:], seed=0))
    torch.testing.assert_close(model.interpolate(x, 1 - x)[3:], model.interpolate(x[3:], 1 - x[3:]))
