import copy
import json
import operator

import pytest
from support import FIXTURES

import ggmlkit

EDITS = {
    "set": lambda part, key: operator.setitem(part, key, part[key]),
    "delete": operator.delitem,
    "pop": lambda part, key: part.pop(key),
    "update": lambda part, key: part.update({key: part[key]}),
    "merge": lambda part, key: operator.ior(part, {key: part[key]}),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["config", "tensors"])
@pytest.mark.parametrize("canonical", [True, False])
def test_an_edit_in_place_is_refused_and_so_never_lost(edit, name, canonical):
    checkpoint = ggmlkit.load(FIXTURES / "hf", canonical=canonical)
    for each in (checkpoint, checkpoint.replace(config={"norm_eps": 1e-4})):
        part = getattr(each, name)
        with pytest.raises(ggmlkit.UsageError, match="replace"):
            EDITS[edit](part, next(iter(part)))


def test_a_config_is_still_a_dict_whose_copies_are_free():
    config = ggmlkit.load(FIXTURES / "hf").config
    assert json.loads(json.dumps(config)) == config
    for free in (config.copy(), config | {}, copy.copy(config), copy.deepcopy(config)):
        free["norm_eps"] = 1.0
        assert config["norm_eps"] != 1.0
