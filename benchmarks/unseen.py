"""The comparison of `sbibm`, on five problems with exact posteriors that no default was tuned on."""

import argparse

from benchmarks import sbibm
from benchmarks.exact_problems import PROBLEMS

run = sbibm.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sbibm.add_arguments(parser)
    parser.set_defaults(tasks=list(PROBLEMS), libraries=["jaxsbi", "sbi"], seeds=1)
