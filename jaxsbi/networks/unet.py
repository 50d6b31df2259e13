"""A U-Net (Ronneberger et al. 2015) for grids with sides of any length."""

import flax.linen as nn
import jax

from jaxsbi.networks.layers import Block, Linear, from_patches, to_patches

_COARSEST = 4  # two convolutions see all of a grid this small


class UNet(nn.Module):
    """Maps ``(..., rows, columns, width)`` to the same shape, steered by an embedding.

    Each level halves the sides, and is wider than the last by the first one's width, up to four times it.
    """

    depth: int = 1

    @nn.compact
    def __call__(self, state: jax.Array, embedding: jax.Array) -> jax.Array:
        def blocks(state: jax.Array) -> jax.Array:
            for _ in range(self.depth):
                state = Block()(state, embedding)
            return state

        width, skips = state.shape[-1], []
        state = blocks(state)
        while max(state.shape[-3:-1]) > _COARSEST:
            skips.append(state)
            state = blocks(Linear(min(len(skips) + 1, 4) * width)(to_patches(state, 2)))
        for skip in reversed(skips):
            state = blocks(skip + from_patches(Linear(4 * skip.shape[-1])(state), 2, skip.shape[-3:-1]))
        return state
