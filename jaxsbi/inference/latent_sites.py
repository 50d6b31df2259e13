"""A latent posterior inside a NumPyro model. θ has no density, but its code and its residual's noise do."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from jaxsbi.compiling import jit
from jaxsbi.inference.conditional import Conditional, Reading
from jaxsbi.inference.distribution import PosteriorDistribution
from jaxsbi.latent.model import LatentModel


def has_latent_sites(conditional: Conditional) -> bool:
    model = conditional.model
    return (
        isinstance(model, LatentModel)
        and conditional.is_exact
        and (model.residuals is None or model.residuals.takes_noise)
    )


def _noise(name: str, at: Reading, size: int) -> jax.Array:
    return jnp.asarray(numpyro.sample(name, dist.Normal().expand((*at.batch_shape, size)).to_event(1)))


def latent_sites(name: str, conditional: Conditional, at: Reading) -> jax.Array:
    """Flat θ, as a smooth function of the sites ``name_latent`` and ``name_residual``."""
    model = conditional.model
    assert isinstance(model, LatentModel)
    if model.codes.takes_noise:
        latent = _noise(f"{name}_latent", at, model.codes.dim)
    else:
        of_codes = Conditional.plain(model.codes, conditional.sound, conditional.x_layout)
        law = PosteriorDistribution(of_codes, at.replace(content=at.content[0]), jnp.zeros(()))
        latent = jnp.asarray(numpyro.sample(f"{name}_latent", law))
    if model.residuals is not None:
        latent = jnp.concatenate([latent, _noise(f"{name}_residual", at, model.residuals.dim)], -1)
    codes, theta = _decode(conditional, latent, at)
    numpyro.deterministic(f"{name}_code", codes.reshape(*codes.shape[:-1], *model.code.shape))
    return theta


@jit
def _decode(conditional: Conditional, latent: jax.Array, at: Reading) -> tuple[jax.Array, jax.Array]:
    model = conditional.model
    assert isinstance(model, LatentModel)

    def decode(latent: jax.Array, at: Reading) -> tuple[jax.Array, jax.Array]:
        free, noise = jnp.split(latent, [model.codes.dim])
        code = model.edges(model.codes.from_noise(free, at.content[0]) if model.codes.takes_noise else free)
        theta = model.complete(
            code[None],
            at.content,
            noise[None],
            lambda of, noise, read: of.from_noise(noise, read),
            model.bounds,
        )
        return code, conditional.or_nan(conditional.coordinates.from_box(theta[0][0]), at)

    return conditional.each(decode, latent, at, for_density=False)
