"""The files of earlier formats open. contract/test_saved_models.py checks their samples and densities."""

import dataclasses
import json
import re

from helpers import DATA_DIRECTORY

from jaxsbi import files, load
from jaxsbi.storage import names

FORMAT_1_FILES = [DATA_DIRECTORY / name for name in ("format-1.jaxsbi", "format-1-models.jaxsbi")]
ADDED_IN_FORMAT_2 = {"Concatenated", "NNXSummary", "Permuted", "Preconditioner", "Tabulated"}
CLASSES = {name: value for name, value in names.known().items() if "." not in name}


def test_the_reference_files_hold_every_class_and_network():
    headers = json.dumps([files.read(path)[0] for path in FORMAT_1_FILES])
    assert set(CLASSES) - set(re.findall(r'"class": "(\w+)"', headers)) == ADDED_IN_FORMAT_2
    assert all(f'"{name}"' in headers for name in ("UNet_0", "Block_0", "backbone", "encoder", "decoder"))
    assert all(load(path) for path in FORMAT_1_FILES)


def test_no_saved_class_has_changed_its_fields():
    """A change here needs a new format, and a migration."""
    actual = {
        name: " ".join(field.name for field in dataclasses.fields(value))
        for name, value in CLASSES.items()
        if dataclasses.is_dataclass(value)
    }
    assert actual == json.loads((DATA_DIRECTORY / "format-2-fields.json").read_text())
