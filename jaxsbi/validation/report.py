"""What `validate` found, in plain words."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsbi.diagnostics import Calibration

_TRAIN_MORE = "Simulate more, or train a larger ensemble for more steps."
_FIX_THE_MODEL = (
    "Check the data's units and order, widen the prior, or add the missing effect to the simulator."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One check.

    Attributes:
        passed: None if it could not run.
        seen: What it found, or why it could not run.
        advice: What to try if it failed.
        result: The diagnostic's own record, which `jaxsbi.plots` can draw.
    """

    title: str
    passed: bool | None
    p_value: float
    seen: str
    advice: str = ""
    result: Any = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it to read it.

    Attributes:
        findings: By name: ``sampling``, ``sbc``, ``tarp``, ``coverage``, ``edges``, and with an observation
            ``typical``, ``local`` and ``predictive``.
        names: Of the curves of ``sbc``.
        held_out, effective: The pairs given, and those tested after thinning them to the prior.
        threshold: The p-value below which a check fails.
    """

    findings: dict[str, Finding]
    names: tuple[str, ...]
    held_out: int
    effective: int
    threshold: float

    @property
    def failed(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.passed is False]

    @property
    def ok(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        verdict = "No check failed" if self.ok else f"{len(self.failed)} of the checks failed"
        lines = [f"{verdict}, on {self.effective:,} effective cases from {self.held_out:,} held-out pairs."]
        lines[0] += f" A check fails below p = {self.threshold:.2g}."
        for finding in self.findings.values():
            mark = {True: "pass", False: "FAIL", None: "skip"}[finding.passed]
            chance = "" if np.isnan(finding.p_value) else f" (p = {finding.p_value:.2g})"
            text = f"{finding.title}{chance}. {finding.seen} {finding.advice * (finding.passed is False)}"
            lines.append(textwrap.fill(text, 110, initial_indent=f"{mark}  ", subsequent_indent=" " * 6))
        return "\n".join(lines)


def tested(title: str, result: Any, seen: str, advice: str) -> Finding:
    """Its verdict waits until the number of tests is known."""
    return Finding(title, True, float(result.p_value), seen, advice, result)


def skipped(title: str, why: str) -> Finding:
    return Finding(title, None, np.nan, why)


def _fault(ranks: Any, too_low: str, too_high: str) -> str:
    """The clearer of a shift and a wrong width, each in its own standard errors."""
    shift, width = (ranks.mean() - 0.5) * 12**0.5, (ranks.var() - 1 / 12) * 180**0.5
    if abs(shift) > abs(width):
        return too_low if shift > 0 else too_high
    return "too narrow" if width > 0 else "too wide"


def _held(ranks: Any) -> str:
    return f"90% intervals hold the truth {np.mean(np.abs(ranks - 0.5) < 0.45):.0%} of the time"


def of_sampling(failures: int, cases: int) -> Finding:
    return Finding(
        "Sampling",
        failures <= 0.01 * cases,
        np.nan,
        f"It gave draws in {cases - failures:,} of {cases:,} cases.",
        "Simulate from a proposal that is closer to the prior, such as jaxsbi.defensive(proposal, prior).",
    )


def of_sbc(result: Calibration, names: Sequence[str]) -> Finding:
    worst = int(np.argmin(result.p_values))
    ranks = result.ranks[:, worst]
    above = f"the median is above it {np.mean(ranks < 0.5):.0%} of the time"
    seen = f"For the worst, {names[worst]}, {_held(ranks)}, and {above}."
    fault = _fault(ranks, "shifted low", "shifted high")
    advice = f"It is {fault}. Check that the stated proposal is the one that θ came from. {_TRAIN_MORE}"
    return tested("Each parameter alone", result, seen, advice)


def of_regions(title: str, result: Calibration, advice: str) -> Finding:
    held = (f"{level:.0%} regions {np.mean(result.ranks < level):.0%}" for level in (0.5, 0.9))
    return tested(
        title, result, f"The truth lies in {', and in '.join(f'{h} of the time' for h in held)}.", advice
    )


def of_tarp(result: Calibration) -> Finding:
    advice = (
        "If each parameter alone passes, the posterior ignores some of the data, "
        "or has the wrong correlations. "
        f"Try a summary network that suits x. {_TRAIN_MORE}"
    )
    return of_regions("All parameters, around guesses from x", result, advice)


def of_coverage(result: Calibration) -> Finding:
    fault = "overconfident" if result.ranks.mean() > 0.5 else "too cautious"
    return of_regions("All parameters, where the density is highest", result, f"It is {fault}. {_TRAIN_MORE}")


def of_edges(title: str, result: Calibration) -> Finding:
    fault = _fault(result.ranks, "too far from the edge", "too close to the edge")
    advice = f"There the posterior is {fault}. If the rest passes, simulate from a TailedUniform proposal."
    return tested(title, result, f"In {len(result.ranks):,} cases, {_held(result.ranks)}.", advice)


def of_local(result: Any) -> Finding:
    seen = f"Asked whether a draw is a truth, a classifier strays {result.statistic**0.5:.2f} from a half."
    return tested(
        "At the observation", result, seen, "Simulate near the observation with fit_rounds, or use refine."
    )


def of_typicality(title: str, result: Any, labels: Sequence[str]) -> Finding:
    worst = int(np.argmax(np.abs(result.ranks - 0.5)))
    seen = f"Its most extreme value, {labels[worst]}, lies above {result.ranks[worst]:.1%} of them."
    return tested(title, result, seen, _FIX_THE_MODEL)
