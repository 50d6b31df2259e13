"""Inference in a learnt latent space, after Kühmichel et al., with a model of the decoder's residual."""

from jaxsbi.latent.autoencoder import InfoVAE
from jaxsbi.latent.checks import error_terms, intrinsic_dimension, reconstruction_test
from jaxsbi.latent.code import Code, fit_code
from jaxsbi.latent.linear import PCA, LowPass
from jaxsbi.latent.model import Latent

__all__ = [
    "PCA",
    "Code",
    "InfoVAE",
    "Latent",
    "LowPass",
    "error_terms",
    "fit_code",
    "intrinsic_dimension",
    "reconstruction_test",
]
