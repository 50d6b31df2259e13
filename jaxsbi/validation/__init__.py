"""Checks of a fitted posterior."""

from jaxsbi.validation.predictive import predict
from jaxsbi.validation.report import Finding, Report
from jaxsbi.validation.validate import validate

__all__ = ["Finding", "Report", "predict", "validate"]
