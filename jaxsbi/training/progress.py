"""The progress bar of one training stage."""

import sys

from tqdm.auto import tqdm

_STAGE_NAMES = {
    "teacher": "surrogate likelihood",
    "student": "distillation",
    "success": "failure model",
    "code": "latent model",
    "residual": "residual model",
}


def describe_stage(stage: str, label: str) -> str:
    """Return a title such as "surrogate likelihood, member 1 (MAF)" for the stage "teacher-member0"."""

    def describe_part(part: str) -> str:
        index = part.removeprefix("member")
        return f"member {int(index) + 1}" if index.isdigit() else _STAGE_NAMES.get(part, part)

    return f"{', '.join(map(describe_part, stage.split('-')))} ({label})" if stage else label


def open_progress_bar(stage: str, label: str, step_count: int, is_enabled: bool) -> tqdm:
    """Return a bar that says "compiling" until its postfix is set. Only a terminal or a notebook shows it."""
    # Without ipywidgets, a notebook gets tqdm's text bar, which `disable=None` would hide.
    is_notebook = "ipykernel.zmqshell" in sys.modules
    return tqdm(
        total=step_count,
        desc=describe_stage(stage, label),
        postfix="compiling",
        unit="step",
        leave=False,
        disable=None if is_enabled and not is_notebook else not is_enabled,
    )
