import numpy as np
from helpers import KEY

from jaxsbi import Simulations
from jaxsbi.inference.sources import Stream
from jaxsbi.layout import Layout
from jaxsbi.training.entries import Entries


def test_a_stream_gives_every_valid_row_except_the_validation_rows():
    theta = np.arange(1000.0)
    data = Simulations(theta, np.where(theta % 10 == 0, np.nan, theta))
    entries = Entries.of(Layout.of("x", data.x), None, False)
    stream = Stream.of(KEY, data, entries, 0.1, True)
    feed = stream.feed(Layout.of("theta", theta), None, entries, None)
    streamed = np.concatenate([feed.fetch(i, 81)[0][:, 0] for i in range(10)])
    held_out = stream.loaded.x[np.isfinite(stream.loaded.x)][:90]
    assert sorted([*streamed, *held_out]) == list(theta[theta % 10 > 0])
