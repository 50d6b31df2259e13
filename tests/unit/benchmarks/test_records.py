import numpy as np
import pytest

from benchmarks import records


def test_interrupted_run_resumes(tmp_path):
    def interrupt_run():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        records.remembered(tmp_path / "run.json", interrupt_run)
    assert records.remembered(tmp_path / "run.json", lambda: np.arange(2)) == [0, 1]
    assert records.remembered(tmp_path / "run.json", interrupt_run) == [0, 1]
