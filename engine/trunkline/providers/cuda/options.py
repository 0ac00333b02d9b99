"""The provider's options, under ONNX Runtime's names where it has them."""

from collections.abc import Mapping
from typing import NamedTuple

from trunkline.errors import InvalidArgument
from trunkline.providers.cuda.kernel import BF16, F16, F32
from trunkline.providers.cuda.kernels.product import Arithmetic

PRECISIONS = {
    "fp32": Arithmetic(F32),
    "tf32": Arithmetic(F32, "tf32"),
    "fp16": Arithmetic(F16),
    "bf16": Arithmetic(BF16),
}
_SEARCHES = ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")
_KNOWN = ("device_id", "gpu_mem_limit", "precision", "use_tf32", "cudnn_conv_algo_search")
# These tune machinery of ONNX Runtime's that this provider does not have.
_WITHOUT_EFFECT = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "prefer_nhwc",
    "tunable_op_enable",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
)


class Options(NamedTuple):
    device_id: int
    memory_limit: int
    arithmetic: Arithmetic
    """For the products of a float32 model."""
    convolution_search: str


def parse(given: Mapping[str, str]) -> Options:
    if unknown := [name for name in given if name not in (*_KNOWN, *_WITHOUT_EFFECT)]:
        raise InvalidArgument(f"the CUDA provider has no option {unknown[0]!r}; its options are {list(_KNOWN)}")

    def count(name: str, default: int) -> int:
        if not (text := given.get(name, str(default)).strip()).isdecimal():
            raise InvalidArgument(f"the CUDA provider's {name} must be a whole number, not {text!r}")
        return int(text)

    def one_of(name: str, values: Mapping[str, str], default: str) -> str:
        text = given.get(name, default).strip()
        if text.lower() not in values:
            raise InvalidArgument(f"the CUDA provider's {name} must be one of {list(values)}, not {text!r}")
        return values[text.lower()]

    implied = one_of("use_tf32", {"0": "fp32", "1": "tf32", "false": "fp32", "true": "tf32"}, "0")
    precision = one_of("precision", {name: name for name in PRECISIONS}, implied)
    searches = {key: name for number, name in enumerate(_SEARCHES) for key in (name.lower(), str(number))}
    search = one_of("cudnn_conv_algo_search", searches, _SEARCHES[0])
    return Options(count("device_id", 0), count("gpu_mem_limit", 2**63), PRECISIONS[precision], search)
