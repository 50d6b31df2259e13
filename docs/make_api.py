"""``python docs/make_api.py`` writes api.md from the docstrings."""

import ast
import dataclasses
import inspect
import textwrap
from pathlib import Path

import jaxsbi

MODULES = ["", "diagnostics", "plots", "boundary", "latent", "proposals", "tasks"]
FITTED = {
    jaxsbi.Posterior: "sample log_prob check distribution sites with_prior "
    "with_steps solver_error sample_codes",
    jaxsbi.Likelihood: "log_prob sample failure_rate distribution sites sample_posterior",
}


def arguments(function):
    """As written, less the annotations."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree).removeprefix("self, ")


def signature(value):
    if not inspect.isclass(value):
        return arguments(value)
    if inspect.unwrap(value.__init__).__code__.co_filename.startswith(jaxsbi.__path__[0]):
        return arguments(value.__init__)
    return ", ".join(
        field.name
        if field.default is dataclasses.MISSING
        else f"{field.name}={getattr(field.default, '__name__', field.default)}"
        for field in dataclasses.fields(value)
        if field.name not in ("parent", "name")
    )


def entry(name, value):
    call = name if value in FITTED else f"{name}({signature(value)})"
    lines = [textwrap.fill(call, 110, subsequent_indent="    "), "", inspect.cleandoc(value.__doc__)]
    return [f"### {name}", "```text\n" + "\n".join(lines) + "\n```"]


def page():
    parts, seen = (
        ["# API reference", "`python docs/make_api.py` builds this page from the docstrings."],
        set(),
    )
    for path in MODULES:
        module = getattr(jaxsbi, path) if path else jaxsbi
        parts.append(f"## jaxsbi.{path}".rstrip("."))
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if callable(value) and value not in seen:
                seen.add(value)
                parts += entry(f"{path}.{name}".lstrip("."), value)
                for method in FITTED.get(value, "").split():
                    parts += entry(f"{name}.{method}", getattr(value, method))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
