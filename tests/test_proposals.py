"""The proposal with full covariance, and the count of active units."""

import pytest
import torch
from helpers import make_model, sample_bits

from iwae_dist.evaluation.active_units import ActiveUnitCounter
from iwae_dist.model.proposals import build_proposal, count_encoder_outputs


@pytest.mark.parametrize("size", [2, 3, 4, 7])
def test_each_output_sets_one_entry_below_the_diagonal(size):
    output = torch.arange(1.0, count_encoder_outputs(size, True) + 1)
    mixing = build_proposal(output[None, None], [], (size,)).mixing[0]
    assert not mixing.triu().any()
    torch.testing.assert_close(mixing[mixing != 0].sort().values, 0.1 * output[2 * size :])


@pytest.mark.parametrize("size", [1, 5])
def test_encode_gives_the_distribution_that_is_sampled(size):
    model, x = make_model(latents=(size,), covariance="full"), sample_bits(3, 12)
    list(model.encoders[0].parameters())[-1].data.normal_(std=2)
    proposal, eps = model.condition_on(x).proposal, torch.randn(3, 10, size)
    z, log_q = proposal.sample(eps)
    torch.testing.assert_close(model.encode(x).log_prob(z[0].transpose(0, 1)).T, log_q, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(proposal.invert(z), eps, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"prior": "mixture"}, {"covariance": "full"}])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_active_units_ignore_the_latents_scale_and_rotation(settings, scale):
    counter = ActiveUnitCounter(make_model(latents=(6,), **settings))
    explained = torch.tensor([0.99, 0.5, 0.02, 0.005, 0, 0]).double()  # of each unit's variance, by the data
    latents = torch.randn(2, 5000, 6).double() * torch.stack([explained, 1 - explained])[:, None].sqrt()
    latents[0] += 3
    for rows in (latents @ (scale * torch.randn(6, 6).double())).split(2000, 1):
        counter.add(rows)
    assert counter.count_by_layer() == [3]
