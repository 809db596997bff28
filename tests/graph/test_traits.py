"""The declared traits, against what ONNX's schemas say of each operator."""

import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest

from tensorkiln.graph.traits import Trait, has_trait, is_deterministic, traits_of

SCHEMAS = [each for each in onnx.defs.get_all_schemas() if not each.domain]


@pytest.mark.parametrize(
    ("trait", "is_told_by"),
    [
        (Trait.RANDOM, lambda schema: "seed" in schema.attributes),
        (Trait.LOOP, lambda schema: "body" in schema.attributes),
        (Trait.RECURRENT, lambda schema: "hidden_size" in schema.attributes),
        (
            Trait.QUANTIZES,
            lambda schema: "y_scale" in [x.name for x in (*schema.inputs, *schema.outputs)],
        ),
    ],
)
def test_a_trait_is_declared_by_just_the_operators_that_have_it(trait, is_told_by):
    declared = {each.name for each in SCHEMAS if trait in traits_of(each.name)}
    assert declared == {each.name for each in SCHEMAS if is_told_by(each)}


def test_a_trait_brings_those_that_it_implies_and_stays_in_its_domain():
    assert Trait.VIEW | Trait.MOVES in traits_of("Reshape", "ai.onnx")
    assert not has_trait(ir.node("Reshape", [], domain="own"), Trait.MOVES)


def test_traits_are_known_before_anything_imports_the_definitions():
    code = "from tensorkiln.graph.traits import *; assert Trait.VIEW in traits_of('Slice')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_randomness_is_found_inside_bodies():
    def branching(op_type):
        body = ir.Graph([], [], nodes=[ir.node(op_type, [ir.val("x")])])
        return ir.node("If", [ir.val("condition")], {"then_branch": body})

    assert is_deterministic(branching("Neg"))
    assert not is_deterministic(branching("RandomNormalLike"))
    assert is_deterministic(ir.node("Dropout", [ir.val("x")]))
    assert not is_deterministic(ir.node("Dropout", [ir.val("x"), None, ir.val("training")]))
