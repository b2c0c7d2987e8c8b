"""Score one pythae model with both packages. This needs `pip install pythae`."""

import numpy as np
import torch
from pythae.models import VAE, VAEConfig
from torch import nn

import iwae_dist
from iwae_dist.data.builtin import SAMPLE


class Encoder(nn.Module):
    def __init__(self, pythae_encoder):
        super().__init__()
        self.network = pythae_encoder

    def forward(self, x):
        output = self.network(x)
        return output.embedding, output.log_covariance


class Decoder(nn.Module):
    def __init__(self, pythae_decoder):
        super().__init__()
        self.network = pythae_decoder

    def forward(self, z):
        return self.network(z).reconstruction.logit(eps=1e-6)  # pythae's decoders return probabilities


torch.manual_seed(0)
digits = torch.tensor(np.load(SAMPLE)["train"] > 127).float()[:, None]
vae = VAE(VAEConfig(input_dim=(1, 28, 28), latent_dim=4, reconstruction_loss="bce"))
optimizer = torch.optim.Adam(vae.parameters(), 2e-3)
for batch in 3 * digits[100:].split(100):
    optimizer.zero_grad()
    vae({"data": batch}).loss.backward()
    optimizer.step()

x, model = digits[:40], iwae_dist.build_model(Encoder(vae.encoder), Decoder(vae.decoder), input_shape=(1, 28, 28))
with torch.no_grad():
    pythae_scores = torch.tensor([vae.get_nll(row[None], n_samples=3000, batch_size=500) for row in x])
# pythae omits the Gaussian constants of both p(z) and q(z | x), which cancel.
scores = model.log_likelihood(x, k=3000)
difference = scores - pythae_scores
print(f"log-likelihood: iwae_dist {scores.mean():.2f}, pythae {pythae_scores.mean():.2f}")
print(f"difference {difference.mean():.3f} +/- {difference.std() / len(x) ** 0.5:.3f}")
