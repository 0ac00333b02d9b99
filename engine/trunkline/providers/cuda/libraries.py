"""cuBLAS and cuDNN, as variants that compete with the generated products. Each is loaded when first wanted."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

from cuda import pathfinder

from trunkline.bounded import Bounded
from trunkline.errors import Fail
from trunkline.ops.windows import Window
from trunkline.providers.cuda.kernel import BF16, F16, F32, SCRATCH
from trunkline.providers.cuda.kernels.product import Arithmetic
from trunkline.providers.cuda.launch import LibraryCall, SizeOf
from trunkline.providers.strided import View

_SCRATCH_BYTES = 32 << 20
_MOST_PLANS = 4
_MOST_CONVOLUTIONS = 1024
_BLAS_TYPES = {F32: 0, F16: 2, BF16: 14}
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_SUMS_STAY_IN_FLOAT32 = 16


def _load(name: str) -> ctypes.CDLL:
    """From NVIDIA's wheels or from the system's toolkit."""
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise Fail(f"the library {name} is not installed (pip install '.[cuda]')") from None


class Blas:
    """Called directly, since CuPy's binding refuses a stream that is being recorded."""

    def __init__(self) -> None:
        self._library = _load("cublas")
        self._handle = ctypes.c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._call("cublasSetMathMode", self._handle, _SUMS_STAY_IN_FLOAT32)

    def product(self, a: View, b: View, out: View, sizes: Sequence[int], arithmetic: Arithmetic) -> LibraryCall:
        """`a` and `out` are row-major, and `b` is column-major. `sizes` are the rows, columns and inner size."""
        (rows, columns, depth), pointer = sizes, ctypes.c_void_p
        operand, result = _BLAS_TYPES[arithmetic.dtype], _BLAS_TYPES[out.dtype]
        compute = _COMPUTE_TF32 if arithmetic == Arithmetic(F32, "tf32") else _COMPUTE_32F
        one, zero = (ctypes.byref(ctypes.c_float(factor)) for factor in (1, 0))

        def enqueue(stream: int, left: int, right: int, target: int, scratch: int) -> None:
            self._call("cublasSetStream_v2", self._handle, pointer(stream))
            self._call("cublasSetWorkspace_v2", self._handle, pointer(scratch), ctypes.c_size_t(_SCRATCH_BYTES))
            # cuBLAS is column-major, so it is asked for the transpose.
            operands = (pointer(right), operand, depth, pointer(left), operand, depth)
            into = (pointer(target), result, columns)
            self._call(
                "cublasGemmEx", self._handle, 1, 0, columns, rows, depth, one, *operands, zero, *into, compute, -1
            )

        buffers = [a.buffer, b.buffer, out.buffer, SCRATCH]
        return LibraryCall("cuBLAS", (*sizes, operand, result, compute), buffers, _SCRATCH_BYTES, enqueue)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise Fail(f"{name} failed with status {status}")


class Dnn:
    def __init__(self) -> None:
        for name in ("cudart", "cudnn"):  # the front end only looks where the system's loader does
            _load(name)
        try:
            import cudnn
        except ImportError:
            raise Fail(
                "convolutions need nvidia-cudnn-frontend (pip install '.[cuda]'), "
                "unless cudnn_conv_algo_search is DEFAULT"
            ) from None
        self._cudnn, self._handle = cudnn, cudnn.create_handle()
        self._types = {F32: cudnn.data_type.FLOAT, F16: cudnn.data_type.HALF, BF16: cudnn.data_type.BFLOAT16}
        self._graphs: Bounded[Any, tuple[Any, list[int]]] = Bounded(_MOST_CONVOLUTIONS)

    def convolutions(
        self, tensors: Sequence[View], window: Window, arithmetic: Arithmetic, size: SizeOf
    ) -> list[LibraryCall]:
        """cuDNN's best plans, in its own order. `tensors` are input, weights and output, each with channels last."""
        shapes = tuple(tuple(map(size, view.shape)) for view in tensors)
        key = (shapes, window.strides, window.dilations, window.pads_before, window.pads_after, arithmetic)
        graph, plans = self._graphs.get(key) or self._graphs.put(key, self._plan(shapes, window, arithmetic))
        buffers = [*(view.buffer for view in tensors), SCRATCH]
        return [
            LibraryCall(
                "cuDNN",
                (key, plan),
                buffers,
                graph.get_workspace_size_plan_at_index(plan),
                partial(self._enqueue, graph, plan),
            )
            for plan in plans
        ]

    def _enqueue(self, graph: Any, plan: int, stream: int, *addresses: int) -> None:
        self._cudnn.set_stream(handle=self._handle, stream=stream)
        graph.execute_plan_at_index(dict(enumerate(addresses[:3], 1)), addresses[3], plan, handle=self._handle)

    def _plan(self, shapes: Sequence[Sequence[int]], window: Window, arithmetic: Arithmetic) -> tuple[Any, list[int]]:
        cudnn, graph = self._cudnn, self._graph(shapes, window, arithmetic)
        plans: list[int] = []
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            if arithmetic == Arithmetic(F32):  # cuDNN's matrix units would round float32 operands
                graph.deselect_numeric_notes(
                    [cudnn.numerical_note.TENSOR_CORE, cudnn.numerical_note.DOWN_CONVERT_INPUTS]
                )
            graph.deselect_numeric_notes([cudnn.numerical_note.NONDETERMINISTIC])
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.deselect_workspace_greater_than(_SCRATCH_BYTES)
            graph.check_support()
        except cudnn.cudnnGraphNotSupportedError:
            return graph, plans
        for plan in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(plan)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue  # deselected, or not for these sizes
            plans.append(plan)
            if len(plans) == _MOST_PLANS:
                break
        return graph, plans

    def _graph(self, shapes: Sequence[Sequence[int]], window: Window, arithmetic: Arithmetic) -> Any:
        single = self._types[F32]
        graph = self._cudnn.pygraph(
            handle=self._handle,
            io_data_type=self._types[arithmetic.dtype],
            intermediate_data_type=single,
            compute_data_type=single,
        )

        def layout(shape: Sequence[int]) -> tuple[list[int], list[int]]:
            batch, height, width, channels = shape
            return [batch, channels, height, width], [height * width * channels, 1, width * channels, channels]

        x, weights = (graph.tensor(*layout(shape)).set_uid(uid) for uid, shape in enumerate(shapes[:2], 1))
        y = graph.conv_fprop(
            image=x,
            weight=weights,
            pre_padding=list(window.pads_before),
            post_padding=list(window.pads_after),
            stride=list(window.strides),
            dilation=list(window.dilations),
        )
        dims, strides = layout(shapes[2])
        y.set_output(True).set_dim(dims).set_stride(strides).set_uid(3)
        return graph
