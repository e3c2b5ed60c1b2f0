"""Files of format 2 open with every stored value. The release that wrote fixtures/format-2 also gave answers.json."""

import dataclasses
import json

import pytest
from support import ROOT, approximate

import leastwise as lw
from leastwise.storage.model_file import compute_checksum
from leastwise.storage.records import RECORD_TYPES

DIRECTORY = ROOT / "tests/fixtures/format-2"
ANSWERS = json.loads((DIRECTORY / "answers.json").read_text())


def flatten_json(node, path=()):
    if not isinstance(node, dict | list):
        return {path: node}
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {leaf: value for key, child in items for leaf, value in flatten_json(child, (*path, key)).items()}


@pytest.mark.parametrize("name", ANSWERS)
def test_format_2_gives_the_released_numbers(name):
    model = lw.load(DIRECTORY / f"{name}.json")
    actual = {
        "coef": model.coef,
        "std_error": model.coefficients()["std_error"].to_list(),
        "prediction": model.predict(DIRECTORY / "data.csv")["prediction"][:4].to_list(),
    }
    assert actual == approximate(ANSWERS[name], 1e-12)


@pytest.mark.parametrize("name", ANSWERS)
def test_saving_format_2_again_keeps_every_value(tmp_path, name):
    lw.load(DIRECTORY / f"{name}.json").save(tmp_path / "model.json")
    old, new = (
        flatten_json(json.loads(path.read_text())) for path in (DIRECTORY / f"{name}.json", tmp_path / "model.json")
    )
    changed = {path for path, value in old.items() if path not in new or new[path] != value}
    assert changed == {("format_version",), ("checksum",), ("design", "habits", "decimal_comma")}


@pytest.mark.parametrize("runtime_type", RECORD_TYPES)
def test_each_runtime_field_has_a_stored_one(runtime_type):
    assert {field.name for field in dataclasses.fields(runtime_type)} == set(
        RECORD_TYPES[runtime_type].__struct_fields__
    )


def test_an_unknown_key_is_refused_and_not_replaced_by_a_default(tmp_path):
    content = json.loads((DIRECTORY / "weighted.json").read_text())
    del content["checksum"]
    content["tally"]["singleton_count"] = content["tally"].pop("singletons")
    (tmp_path / "model.json").write_text(json.dumps(content | {"checksum": compute_checksum(content)}))
    with pytest.raises(lw.ModelFileError, match="singleton_count"):
        lw.load(tmp_path / "model.json")
