"""Train importance weighted autoencoders, and use them. torch is imported at the first use of a function."""

__lazy_modules__ = ["iwae_dist.api.functions", "iwae_dist.api.imputer"]

from iwae_dist.api.functions import build_model, load, train
from iwae_dist.api.imputer import IWAEImputer
from iwae_dist.config import Config
from iwae_dist.errors import StopRequested, UserError

__all__ = ["Config", "IWAEImputer", "StopRequested", "UserError", "build_model", "load", "train"]
