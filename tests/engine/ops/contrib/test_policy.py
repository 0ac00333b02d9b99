"""A contrib operator stays at version 1, so a change to its schema must leave every valid file valid."""

from pathlib import Path

import numpy as np
import pytest

from tests.engine.ops.nn.cases import floats
from tests.engine.support import assert_same, node_model, run
from trunkline.errors import TrunklineError
from trunkline.ops import registry
from trunkline.ops.contrib import DOMAIN
from trunkline.ops.contrib.schemas import parse, schemas

SNAPSHOT = parse(Path(__file__).with_name("schemas.snapshot.toml").read_text())


def breaking_changes(old, new):
    if new.version != 1:
        yield "the version is not 1"
    for side in ("inputs", "outputs"):
        before, after = getattr(old, side), getattr(new, side)
        if [p.name for p in before] != [p.name for p in after[: len(before)]]:
            yield f"{side} were removed or reordered"
            continue
        yield from (f"{p.name} is new and required" for p in after[len(before) :] if p.required)
        for was, now in zip(before, after):
            if was.mark and was.mark != now.mark:
                yield f"{was.name} is no longer optional or repeated"
            if set(old.dtypes(was)) - set(new.dtypes(now)):
                yield f"{was.name} lost a type"
    for name, was in old.attributes.items():
        if name not in new.attributes:
            yield f"attribute {name} was removed"
        elif new.attributes[name].type != was.type:
            yield f"attribute {name} changed type"
    for name, now in new.attributes.items():
        if now.required and not (name in old.attributes and old.attributes[name].required):
            yield f"attribute {name} is newly required"


@pytest.mark.parametrize("name", SNAPSHOT)
def test_schema_keeps_what_the_snapshot_promised(name):
    assert list(breaking_changes(SNAPSHOT[name], schemas()[name])) == []


def test_every_operator_has_a_schema_a_snapshot_and_one_version():
    defined = {name: versions for (domain, name), versions in registry._definitions.items() if domain == DOMAIN}
    assert defined.keys() == schemas().keys() == SNAPSHOT.keys()
    assert all([version.since for version in versions] == [1] for versions in defined.values())


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[4] / "docs" / "contrib.md").read_text()
    assert [name for name in schemas() if f"`{name}`" not in manual] == []


EXAMPLE = """
[Op]
inputs = "x:T w:T bias?:T"
outputs = "y:T z?:int32"
attributes = "heads:int scale?:float"
types.T = "float32 float16"
"""


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("scale?:float", "scale?:float mode?:string", True),
        ("bias?:T", "bias?:T mask?:int32", True),
        ("z?:int32", "z?:int32 extra?:T", True),
        ("float16", "float16 float64", True),
        ("[Op]", "[Op]\nversion = 2", False),
        ("heads:int", "heads:int window:int", False),
        ("heads:int", "", False),
        ("heads:int", "num_heads:int", False),
        ("heads:int", "heads:float", False),
        ("scale?:float", "scale:float", False),
        ("bias?:T", "bias?:T mask:int32", False),
        ("bias?:T", "bias:T", False),
        ("bias?:T", "", False),
        ("x:T w:T", "w:T x:T", False),
        ("z?:int32", "z?:int32 extra:T", False),
        ("z?:int32", "", False),
        ("y:T z?:int32", "z?:int32 y:T", False),
        (" float16", "", False),
    ],
)
def test_the_policy(old, new, allowed):
    changes = list(breaking_changes(parse(EXAMPLE)["Op"], parse(EXAMPLE.replace(old, new))["Op"]))
    assert (not changes) == allowed


@pytest.mark.parametrize("name", ["Gelu", "Trilu"])
def test_an_adopted_operator_answers_alike_in_both_domains(name):
    x = floats(3, 4)
    assert_same(run(*node_model(name, [x], domain=DOMAIN)), run(*node_model(name, [x])), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "cause"),
    [
        ("BiasGelu", [floats(2)], {}, "input B is missing"),
        ("Gelu", [floats(2), floats(2)], {}, "at most 1 inputs"),
        ("Gelu", [np.int32([1])], {}, "not int32"),
        ("Gelu", [floats(2)], {"approximate": "tanh"}, "no attribute approximate"),
        ("MultiHeadAttention", [floats(1, 2, 4)] * 3, {}, "needs attribute num_heads"),
        ("QuickGelu", [floats(2)], {"alpha": "big"}, "alpha as float"),
    ],
)
def test_a_node_that_breaks_its_schema_is_refused(name, inputs, attrs, cause):
    with pytest.raises(TrunklineError, match=cause):
        run(*node_model(name, inputs, domain=DOMAIN, **attrs))
