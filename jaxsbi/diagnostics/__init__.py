"""Functions of arrays of draws: calibration, two-sample tests, scores and degeneracies."""

from jaxsbi.diagnostics.calibration import expected_coverage, references_from, sbc, tarp
from jaxsbi.diagnostics.degeneracy import Degeneracies, degeneracies
from jaxsbi.diagnostics.joint import joint_c2st
from jaxsbi.diagnostics.local import LocalTest, local_c2st
from jaxsbi.diagnostics.outliers import Typicality, typicality
from jaxsbi.diagnostics.scores import band_power, calibration_error, coverage, crps, nrmse, ssim
from jaxsbi.diagnostics.two_sample import c2st, logistic_error_rate
from jaxsbi.diagnostics.uniformity import Calibration

__all__ = [
    "Calibration",
    "Degeneracies",
    "LocalTest",
    "Typicality",
    "band_power",
    "c2st",
    "calibration_error",
    "coverage",
    "crps",
    "degeneracies",
    "expected_coverage",
    "joint_c2st",
    "local_c2st",
    "logistic_error_rate",
    "nrmse",
    "references_from",
    "sbc",
    "ssim",
    "tarp",
    "typicality",
]
