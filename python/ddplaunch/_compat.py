"""Every call of a private function of PyTorch. These may change with each of its versions."""

import contextlib
import copy
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
import torch._functorch.config
from torch import Tensor, fx, nn
from torch._decomp import decompositions as rules
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import aot_autograd
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.compile_fx import partition_fn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch._inductor.virtualized import V
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ddplaunch._errors import ExportError

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
VECTORS_OF_LEVEL = {"x86-64-v4": cpu_vec_isa.VecAVX512, "x86-64-v3": cpu_vec_isa.VecAVX2}


def inputs_of(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs_of(graph: fx.Graph) -> list[Any]:
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def was_changed(tensor: Tensor) -> bool:
    return tensor._version > 0


def has_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


@contextlib.contextmanager
def on_fakes(fake_mode: Any) -> Iterator[None]:
    """Some operators take symbolic sizes only in their Python versions."""
    with fake_mode, enable_python_dispatcher():
        yield


def fake_like(tensor: Tensor) -> Tensor:
    """Call it under a fake mode."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def expression_of(number: object) -> sympy.Basic:
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


def compute_size(number: object, carrier: fx.Node, number_of: Mapping[sympy.Symbol, int]) -> Any:
    """Adds the nodes that compute a symbolic number from the shape of `carrier`."""
    expression = expression_of(number)
    tracer = fx.proxy.GraphAppendingTracer(carrier.graph)
    symbols = {
        symbol: fx.Proxy(
            carrier.graph.call_function(aten.sym_size.int, (carrier, 1 + number_of[symbol])), tracer
        )
        for symbol in sorted(expression.free_symbols, key=str)
    }
    result = sympy_interp(PythonReferenceAnalysis, symbols, expression)
    return result.node if isinstance(result, fx.Proxy) else result


def assumptions_of(fake_mode: Any) -> list[sympy.Basic]:
    """What tracing and compiling have assumed of the sizes. Compiled code checks none of it."""
    shapes = fake_mode.shape_env
    found = [guard.expr for guard in shapes.guards]
    found += [check.expr for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    found = [shapes.replace(each) for each in found]
    return [each for each in dict.fromkeys(found) if each.free_symbols]


class Function(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.forward = function


class Partitioned(Exception):
    """Leaves AOTAutograd before it builds its Python wrappers."""


def differentiate(
    function: Callable[..., Sequence[Tensor]],
    fakes: Sequence[Tensor],
    fake_mode: Any,
    before_partition: Callable[[fx.Graph], None],
) -> tuple[fx.GraphModule, fx.GraphModule | None]:
    """Returns the forward graph, and the backward graph if any result has a gradient."""

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_partition(joint.graph)
        joint.recompile()
        raise Partitioned(*partition_fn(joint, *args, **kwargs))

    # Inductor would add an embedding's gradients with atomics, in an order that varies.
    decompositions = dict(select_decomp_table())
    del decompositions[aten.embedding_dense_backward.default]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(fake_mode)))
        stack.enter_context(V.set_fake_mode(fake_mode))
        stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        # oneDNN's LSTM keeps nothing for backward while gradients are off, as in compiled code.
        stack.enter_context(
            mock.patch.object(
                rules, "select_one_layer_lstm_function", lambda *_: rules.one_layer_lstm
            )
        )
        joint = aot_autograd.aot_export_joint_with_descriptors(
            stack,
            Function(function),
            tuple(fakes),
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )
        if not any(map(is_tangent, inputs_of(joint.graph_module.graph))):
            return plain_copy(joint.graph_module), None
        try:
            aot_autograd.aot_compile_joint_with_descriptors(joint, partition_fn=partition)
        except Partitioned as graphs:
            return plain_copy(graphs.args[0]), plain_copy(graphs.args[1])
    raise AssertionError("AOTAutograd has not partitioned the graph")


def plain_copy(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule(module, graph)


def is_tangent(node: fx.Node) -> bool:
    return node.name.startswith("tangents")


def output_of_tangent(node: fx.Node) -> int:
    return int(node.meta["desc"].output.idx)


@contextlib.contextmanager
def for_processors(level: str) -> Iterator[None]:
    """Inductor would compile for this very processor, and a cluster's nodes often have others.

    Naming the vector instructions also skips Inductor's test for them. With conda-forge's PyTorch
    that test fails, and the code would silently be scalar.
    """
    flags_for_this_machine = cpp_builder._get_optimization_cflags

    def flags(*args: Any, **kwargs: Any) -> tuple[list[str], list[str]]:
        compiler, linker = flags_for_this_machine(*args, **kwargs)
        kept = [flag for flag in compiler if not flag.startswith("march=") and flag != "g1"]
        return [*kept, f"march={level}"], [*linker, "s"]

    vectors = [VECTORS_OF_LEVEL[level]()] if level in VECTORS_OF_LEVEL else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(cpp_builder, "_get_optimization_cflags", flags))
        stack.enter_context(mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: vectors))
        for kind in VECTORS_OF_LEVEL.values():
            stack.enter_context(mock.patch.object(kind, "__bool__", lambda _: True))
        yield


@contextlib.contextmanager
def for_any_size() -> Iterator[None]:
    """These choose how to sum and how wide a vector is. Their code is right at any size, but they
    would record the example's side of each threshold as a condition."""

    def without_guards(choose: Callable[..., object]) -> Callable[..., object]:
        def chosen(*args: object, **kwargs: object) -> object:
            with V.graph.sizevars.shape_env.suppress_guards():
                return choose(*args, **kwargs)

        return chosen

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (cpp.CppKernel, "need_use_acc_helper"),
            (cpp.TilingSelect, "select_tiling"),
        ):
            stack.enter_context(
                mock.patch.object(owner, name, without_guards(getattr(owner, name)))
            )
        yield


@contextlib.contextmanager
def for_any_gpu() -> Iterator[None]:
    """An operator such as randperm would get the exporting GPU's index, and so use GPU 0."""
    with_fixed_index: Callable[..., str] = CppWrapperCpu.codegen_device

    def with_own_index(wrapper: CppWrapperCpu, device: torch.device) -> str:
        kind, index = with_fixed_index(wrapper, device).split(", ")
        return f"{kind}, {'this->device_idx_' if device.type == 'cuda' else index}"

    with mock.patch.object(CppWrapperCpu, "codegen_device", with_own_index):
        yield


@contextlib.contextmanager
def with_system_compiler() -> Iterator[None]:
    """Says when the tools have failed, and not the model."""

    # Inductor 2.11 does not quote these folders, and a venv's path may have a space.
    def quoted(options: cpp_builder.BuildOptionsBase) -> list[str]:
        folders = options._libraries_dirs
        return folders if torch.__version__ >= "2.14" else [shlex.quote(each) for each in folders]

    try:
        with mock.patch.object(cpp_builder.BuildOptionsBase, "get_libraries_dirs", quoted):
            yield
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if not isinstance(cause, CppCompileError | InvalidCxxCompiler | OSError):
            raise
        last_lines = "\n".join(str(cause).strip().splitlines()[-8:])
        raise ExportError(
            f"the compiler has failed:\n{last_lines}\nAn export needs openssl, and GCC 11 or later "
            "as g++ or in CXX. For GPUs it also needs the CUDA toolkit in CUDA_HOME."
        ) from error


def compile_graph(module: fx.GraphModule, folder: Path) -> tuple[bytes, bytes]:
    """Returns a shared library, and the list of the operators that it calls by name."""
    library = folder / "graph.so"
    options = {
        "aot_inductor.output_path": str(library),
        "aot_inductor.embed_kernel_binary": True,  # Otherwise a GPU's kernels are separate files.
        # The wrapper only calls the kernels, and optimizing it takes half as long again.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "cpp.dynamic_threads": True,
        "triton.mix_order_reduction": False,  # It holds only for sizes like the example's.
    }
    fakes = tuple(node.meta["val"] for node in inputs_of(module.graph))
    with torch.no_grad(), for_any_size(), for_any_gpu(), with_system_compiler():
        torch._inductor.aot_compile(module, fakes, options=options)
    operators = library.with_suffix(".json")
    return library.read_bytes(), operators.read_bytes() if operators.exists() else b""
