"""Pooling as a graph that is composed onto the model's. The engine then sees that no output reads a padded token."""

from typing import Any

import onnx.parser

import trunkline as rt
from trunkline_server.repository.config import Pooling

EMBEDDING = "trunkline/embedding"

# The token states meet the mask in one product or choice, the form from which the engine learns what it may skip.
_KEPT = """
    column = Unsqueeze(mask, feature_axis)
    kept = Cast <to = 1> (column)
"""
_WEIGHTED_SUM = """
    weighted = Mul(states, weights)
    total = ReduceSum <keepdims = 0> (weighted, token_axis)
    weight = ReduceSum <keepdims = 0> (weights, token_axis)
"""
_FORMULAS: dict[Pooling, str] = {
    "cls": "pooled = Gather <axis = 1> (states, first)",
    "mean": f"""{_KEPT}
        weights = Identity(kept) {_WEIGHTED_SUM}
        pooled = Div(total, weight)""",
    "mean_sqrt_len": f"""{_KEPT}
        weights = Identity(kept) {_WEIGHTED_SUM}
        root = Sqrt(weight)
        pooled = Div(total, root)""",
    "weighted_mean": f"""{_KEPT}
        position = CumSum(kept, one)
        weights = Mul(position, kept) {_WEIGHTED_SUM}
        pooled = Div(total, weight)""",
    "last": f"""{_KEPT}
        position = CumSum(kept, one)
        count = ReduceSum(kept, token_axis)
        reached = Equal(position, count)
        from_last = Cast <to = 1> (reached)
        weights = Mul(from_last, kept) {_WEIGHTED_SUM}
        pooled = Identity(total)""",
    "max": """
        column = Unsqueeze(mask, feature_axis)
        kept = Cast <to = 9> (column)
        masked = Where(kept, states, lowest)
        pooled = ReduceMax <keepdims = 0> (masked, token_axis)""",
}


def with_pooling(session: Any, token_states: str, pooling: Pooling) -> Any:
    """A session over the same weights whose one output, `EMBEDDING`, pools the output `token_states`."""
    types = {arg.name: arg.type[len("tensor(") : -1] for arg in (*session.get_inputs(), *session.get_outputs())}
    states_type, mask_type = types[token_states], types.get("attention_mask", "int64")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        pool ({states_type}[batch, length, width] given, {mask_type}[batch, length] mask)
            => (float[batch, width] pooled)
        <int64[1] token_axis = {{1}}, int64[1] feature_axis = {{2}}, int64 first = {{0}}, int64 one = {{1}},
         float lowest = {{-3.4e38}}>
        {{
            states = Cast <to = 1> (given)
            {_FORMULAS[pooling]}
        }}""")
    steps = [
        rt.Step(session, {arg.name: arg.name for arg in session.get_inputs()}, {token_states: token_states}),
        rt.Step(
            rt.InferenceSession(model.SerializeToString()),
            {"given": token_states, "mask": "attention_mask"},
            {"pooled": EMBEDDING},
        ),
    ]
    providers = list(session.get_provider_options().items())
    return rt.compose(steps, outputs=[EMBEDDING], sess_options=session.get_session_options(), providers=providers)
