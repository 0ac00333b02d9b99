"""Pooling as a graph that is composed onto the model's. The engine then sees that no output reads a padded token."""

from typing import Any

import onnx.parser

import trunkline as rt
from trunkline_server.repository.config import Pooling

EMBEDDING = "trunkline/embedding"

_MASKED = """
    column = Unsqueeze(mask, feature_axis)
    kept = Cast <to = 1> (column)
    masked = Mul(states, kept)
    count = ReduceSum <keepdims = 0> (kept, token_axis)
"""
_FORMULAS: dict[Pooling, str] = {
    "cls": "pooled = Gather <axis = 1> (states, first)",
    "mean": f"""{_MASKED}
        total = ReduceSum <keepdims = 0> (masked, token_axis)
        pooled = Div(total, count)""",
    "mean_sqrt_len": f"""{_MASKED}
        total = ReduceSum <keepdims = 0> (masked, token_axis)
        root = Sqrt(count)
        pooled = Div(total, root)""",
    "weighted_mean": f"""{_MASKED}
        position = CumSum(kept, one)
        weighted = Mul(masked, position)
        total = ReduceSum <keepdims = 0> (weighted, token_axis)
        weights = Mul(position, kept)
        weight = ReduceSum <keepdims = 0> (weights, token_axis)
        pooled = Div(total, weight)""",
    "last": f"""{_MASKED}
        remaining = CumSum <reverse = 1, exclusive = 1> (kept, one)
        is_last = Equal(remaining, zero)
        chosen = Where(is_last, masked, zero)
        pooled = ReduceSum <keepdims = 0> (chosen, token_axis)""",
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
         float zero = {{0}}, float lowest = {{-3.4e38}}>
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
