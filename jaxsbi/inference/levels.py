"""What kind of number each column of x is, for a likelihood: a count, a level, or a measurement."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxsbi.estimators.lattice import Cells
from jaxsbi.training.features import QUANTILE_ROWS
from jaxsbi.training.warps import median_and_spread, quantiles

MOST_LEVELS = 32
_MOST_STEPS = 2**14  # of a spacing other than one; rounding would hide whether more of them fit
_TOLERANCE = 0.01  # of a step


class Levels(struct.PyTreeNode):
    """Codes each column so that its discrete values are the whole numbers and the ends of `Cells`."""

    cells: Cells
    origin: jax.Array
    step: jax.Array
    logged: jax.Array  # positive measurements that come close to zero
    table: (
        jax.Array
    )  # (MOST_LEVELS, columns): the values of a column with a few uneven ones, or else infinity
    smallest: jax.Array
    largest: jax.Array

    @classmethod
    def fit(cls, x: jax.Array, valid: jax.Array) -> Levels:
        """A subsample suggests each column's kind, and all the valid rows must bear it out."""
        x = jnp.where(valid[:, None], x, x[valid.argmax()])
        some = jnp.sort(x[jnp.argsort(~valid)[:QUANTILE_ROWS]], 0, stable=False)
        low, high, gaps = x.min(0), x.max(0), jnp.diff(some, axis=0)
        rises = gaps > 8 * jnp.finfo(x.dtype).eps * jnp.abs(some[1:])
        step = _spacing(x, jnp.where(rises, gaps, jnp.inf).min(0))
        table = _table(x, some, rises, jnp.isnan(step) & (4 * rises.sum(0) < valid.sum()))
        even, tabled = ~jnp.isnan(step), jnp.isfinite(table[0])
        at_low, at_high = (((x == end) & valid[:, None]).sum(0) for end in (low, high))
        # A measurement repeats only where it is clipped. A count can also repeat in an open tail.
        enough = jnp.where(even, jnp.clip(valid.sum() / 50, 5, 20), 3)
        closed_low = (at_low >= enough) | (even & (low == 0)) | tabled
        closed_high = (at_high >= enough) | tabled
        median, spread = median_and_spread(quantiles(some, jnp.asarray(len(some))))
        logged = ~even & ~tabled & (low > 0) & (low < median / 10)
        origin = jnp.where(even, low, jnp.where(logged, jnp.log(jnp.abs(median)), median))
        step = jnp.where(even, step, jnp.where(logged, 0.25, jnp.where(spread > 0, spread, high - low) / 2))
        open_ended = Cells(even | tabled, jnp.full_like(low, -jnp.inf), jnp.full_like(low, jnp.inf))
        levels = cls(open_ended, origin, step, logged, table, low, high)
        margin = jnp.where(open_ended.whole, 0.0, 0.5)
        return levels.replace(
            cells=open_ended.replace(
                low=jnp.where(closed_low, levels.encode(low)[0] - margin, -jnp.inf),
                high=jnp.where(closed_high, levels.encode(high)[0] + margin, jnp.inf),
            )
        )

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """The range of x that has any probability."""
        low = jnp.where(jnp.isfinite(self.cells.low), self.smallest, jnp.where(self.logged, 0.0, -jnp.inf))
        return low, jnp.where(jnp.isfinite(self.cells.high), self.largest, jnp.inf)

    def encode(self, x: jax.Array, log_slopes: ArrayLike = 0.0) -> tuple[jax.Array, jax.Array]:
        """The coded rows, and each one's log-determinant: minus infinity if it cannot occur.

        ``log_slopes`` are those of an earlier transform of each column. They apply only to densities.
        """
        cells, (low, high), tabled = self.cells, self.bounds(), jnp.isfinite(self.table[0])
        positive = jnp.where(self.logged & (x > 0), x, 1.0)
        coded = (jnp.where(self.logged, jnp.log(positive), x) - self.origin) / self.step
        distances = jnp.abs(x[..., None, :] - self.table)
        miss = jnp.where(tabled, distances.min(-2) / self.step, jnp.abs(coded - jnp.round(coded)))
        coded = jnp.where(tabled, distances.argmin(-2), jnp.where(cells.whole, jnp.round(coded), coded))
        possible = jnp.where(
            cells.whole,
            (miss < _TOLERANCE) & (cells.low <= coded) & (coded <= cells.high),
            (low <= x) & (x <= high) & (~self.logged | (x > 0)),
        )
        coded = jnp.where((x <= low) & jnp.isfinite(cells.low), cells.low, coded)
        coded = jnp.where((x >= high) & jnp.isfinite(cells.high), cells.high, coded)
        log_slopes = jnp.where(cells.hold(coded), 0.0, log_slopes - jnp.log(self.step) - jnp.log(positive))
        return jnp.where(jnp.isfinite(x), coded, jnp.nan), jnp.where(possible, log_slopes, -jnp.inf).sum(-1)

    def decode(self, coded: jax.Array) -> jax.Array:
        coded, (low, high) = self.cells.snap(coded), self.bounds()
        x = self.origin + self.step * coded
        x = jnp.where(self.logged, jnp.exp(jnp.where(self.logged, x, 0.0)), x)
        listed = self.table[jnp.clip(coded, 0, MOST_LEVELS - 1).astype(int), jnp.arange(len(low))]
        x = jnp.clip(jnp.where(jnp.isfinite(self.table[0]), listed, x), low, high)
        return jnp.where(jnp.isnan(coded), jnp.nan, x)

    def is_unfamiliar(self, x: jax.Array) -> jax.Array:
        """Whether any value lies clearly outside the simulated ones."""
        low, high, coded = (self.encode(values)[0] for values in (self.smallest, self.largest, x))
        return jnp.any(jnp.maximum(low - coded, coded - high) > (high - low) / 8)


def _spacing(x: jax.Array, smallest_gap: jax.Array) -> jax.Array:
    """The step between each column's possible values, or NaN if they are not evenly spaced."""
    low, width = x.min(0), x.max(0) - x.min(0)
    count = jnp.maximum(jnp.round(width / smallest_gap), 1)
    constant = width <= 4 * jnp.finfo(x.dtype).eps * jnp.abs(low)
    step = jnp.where(constant, jnp.where(low == 0, 1.0, jnp.abs(low)), width / count)
    places = (x - low) / step
    fits = (jnp.abs(places - jnp.round(places)) < _TOLERANCE).all(0) & (count < _MOST_STEPS)
    # Floats that are large enough are all whole.
    whole = ((x == jnp.round(x)) & (jnp.abs(x) < 1 / jnp.finfo(x.dtype).eps)).all(0)
    return jnp.where(fits, step, jnp.where(whole, 1.0, jnp.nan))


def _table(x: jax.Array, ordered: jax.Array, rises: jax.Array, wanted: jax.Array) -> jax.Array:
    ranks = jnp.pad(jnp.cumsum(rises, 0), ((1, 0), (0, 0)))
    table = (
        jnp.full((MOST_LEVELS, x.shape[1]), jnp.inf)
        .at[ranks, jnp.arange(x.shape[1])]
        .min(ordered, mode="drop")
    )
    listed = jax.lax.fori_loop(
        0,
        MOST_LEVELS,
        lambda i, seen: seen | (jnp.abs(x - table[i]) <= 16 * jnp.finfo(x.dtype).eps * jnp.abs(x)),
        jnp.zeros(x.shape, bool),
    )
    return jnp.where(wanted & listed.all(0), table, jnp.inf)
