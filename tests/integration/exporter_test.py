"""What ddplaunch.export writes and what it refuses. No C++ is compiled, as that takes minutes."""

import json
import random
import tempfile
import unittest
import warnings
from collections import namedtuple
from pathlib import Path
from unittest import mock

import ddplaunch
import numpy as np
import torch
from ddplaunch import _compat
from torch import nn
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.nn import functional as F

X = torch.randn(4, 3)
COMPILE_GRAPH = _compat.compile_graph


class With(nn.Module):
    """A linear layer and a buffer, with any function for its forward."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


class ExporterTest(unittest.TestCase):
    def setUp(self):
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory()), "new folder/model.ddpm")
        self.compile = self.enterContext(
            mock.patch.object(_compat, "compile_graph", return_value=(b"code", b""))
        )

    def export(self, model, example=X, **options):
        ddplaunch.export(model, example, self.path, **{"modes": "train", **options})
        return json.loads(bytes(torch.load(self.path)["ddplaunch/manifest"]))

    def assert_refused(self, pattern, model, example=X, **options):
        with self.subTest(pattern), self.assertRaisesRegex(ddplaunch.ExportError, pattern):
            self.export(model, example, **options)
        self.assertEqual(list(self.path.parent.glob("*")), [])


class Refusals(ExporterTest):
    def test_what_would_be_silently_wrong(self):
        def count(self, x):
            self.calls = getattr(self, "calls", 0) + 1
            return x * self.calls

        def hook(self, x):
            (y := self.linear(x)).register_hook(torch.neg)
            return y.tanh()

        def keep_graph(self, x):
            self.total = self.linear(x).sum(0)
            return x + 1

        def other_when_traced(self, x):
            return self.linear(x) * (2 if torch.compiler.is_exporting() else 1)

        for pattern, function in {
            "uses Reverse, a torch.autograd.Function": lambda m, x: Reverse.apply(m.linear(x)),
            "changes attribute 'calls'": count,
            "Python's random module": lambda _, x: x * random.random(),
            "gradient of parameter 'linear.weight' differs|register a hook": hook,
            "buffer 'total' gets a value with a gradient": keep_graph,
            "output 'output' differs": other_when_traced,
        }.items():
            self.assert_refused(pattern, With(function))
        hooked = nn.Linear(3, 3)
        hooked.bias.register_hook(torch.neg)
        self.assert_refused("parameter 'bias' has a hook", hooked)
        self.assert_refused("module '0' .SyncBatchNorm", nn.Sequential(nn.SyncBatchNorm(3)))
        shared = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        shared[1].weight.data = shared[0].weight.data
        self.assert_refused("'1.weight' shares its memory with parameter '0.weight'", shared)
        ids = torch.arange(3)
        self.assert_refused("changes parameter 'weight'", nn.Embedding(3, 9, max_norm=0.1), ids)

    def test_what_cannot_be_compiled(self):
        for pattern, function in {
            r"exporter_test.py:\d+ .*x.sum\(\) > 0": lambda _, x: x if x.sum() > 0 else -x,
            "aten.(index|nonzero).*depends on a tensor's values": lambda _, x: x[x > 0],
            "tests.twice.*no operator of LibTorch": lambda _, x: twice(x),
            "dimension 0 of input 'x' .* only if it is 4": lambda _, x: x.view(12),
            "output 'cache' is a object": lambda _, x: {"y": x + 1, "cache": object()},
            "returns no tensor": lambda _, x: None,
            "fails on the example.*shapes cannot be multiplied": lambda m, x: m.linear(x.t()),
        }.items():
            self.assert_refused(pattern, With(function))
        self.assert_refused("sparse gradient", nn.Embedding(3, 3, sparse=True), torch.arange(3))
        self.assert_refused("'weight' has no values", nn.LazyLinear(3))

    def test_a_missing_compiler(self):
        self.compile.side_effect = COMPILE_GRAPH
        with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
            self.assert_refused("(?s)no-such-compiler.*GCC 11 or later", nn.Tanh())

    def test_arguments(self):
        model = nn.Sequential(nn.Linear(3, 3))
        self.assert_refused("Give a torch.nn.Module", torch.tanh)
        self.assert_refused("'input' is a ndarray", model, np.zeros((4, 3)))
        self.assert_refused("has no tensor", model, ())
        self.assert_refused("is empty", model, X[:0])
        self.assert_refused("input 'input' is on meta", model, X.to("meta"))
        self.assert_refused("by position and by name", model, kwargs={"input": X})
        self.assert_refused("one of: Linear", model, blocks="Linear")
        self.assert_refused(r"inputs are \['input'\]", model, dynamic_dims={"x": [0]})
        self.assert_refused(r"the shape \[4, 3\]", model, dynamic_dims={"input": [2]})
        self.assert_refused(r"returns \['output'\]", model, outputs="loss")
        self.assert_refused("Give 'train', 'eval' or both", model, modes=["test"])
        self.assert_refused("Give torch.bfloat16", model, autocast=True)


class Files(ExporterTest):
    def test_equal_blocks_and_equal_modes_are_compiled_once(self):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
        model[3].weight = model[2].weight
        manifest = self.export(model, blocks=nn.Linear, modes=("train", "eval"))
        for mode in manifest["modes"].values():
            self.assertEqual([call["graph"] for call in mode["calls"]], [0, 1, 1, 1])
        self.assertLessEqual(self.compile.call_count, 4)
        blocks = {entry["names"][-1]: entry["block"] for entry in manifest["state"]}
        self.assertEqual((blocks["3.weight"], blocks["3.bias"]), ("", "3"))

    def test_names_of_nested_inputs_and_outputs(self):
        pair = namedtuple("pair", "first rest")
        model = With(lambda m, x: pair(m.linear(x["a"]) + x["b"][1], [x["a"], None]))
        manifest = self.export(model, ({"a": X, "b": ["text", X]},))
        self.assertEqual([each["name"] for each in manifest["inputs"]], ["x.a", "x.b.1"])
        self.assertEqual(manifest["modes"]["train"]["output_names"], ["first", "rest.0"])
        self.assertEqual(manifest["modes"]["train"]["outputs"][1], ["input", 0])

    def test_one_sample_is_dynamic_and_a_broadcast_is_not(self):
        self.assertEqual(self.export(nn.Linear(3, 3), X[:1])["inputs"][0]["shape"], [-1, 3])
        inputs = self.export(With(lambda _, x: x[0] + x[1]), ([X, X[:1]],))["inputs"]
        self.assertEqual([each["shape"] for each in inputs], [[-1, 3], [1, 3]])

    def test_what_the_trace_has_assumed_becomes_a_condition(self):
        for function, text in (
            (lambda _, x: x + 1 if x.size(0) > 1 else x - 1, "x.size(0) >= 2"),
            (lambda _, x: x + 1 if x.size(0) < 9 else x - 1, "x.size(0) < 9"),
        ):
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                conditions = self.export(With(function))["modes"]["train"]["conditions"]
            self.assertEqual([each["text"] for each in conditions], [text])
            self.assertEqual(any("cannot be 1" in str(w.message) for w in said), ">=" in text)

    def test_a_view_of_an_input_keeps_its_gradient(self):
        graph = self.export(With(lambda m, _: m.linear.weight.t()))["graphs"][0]
        self.assertEqual((graph["differentiable"], graph["gradients"]), ([0], [0]))

    def test_a_buffer_that_changes_is_written_and_saved(self):
        def replace(self, x):
            self.total = self.total + x.sum(0)
            return self.linear(x)

        not_persistent = With(lambda m, x: m.linear(x) + m.total.add_(x.sum(0)))
        not_persistent.register_buffer("total", torch.zeros(3), persistent=False)
        for model in (With(replace), not_persistent):
            manifest = self.export(model)
            (written,) = manifest["graphs"][0]["written"]
            _, index = manifest["modes"]["train"]["calls"][0]["inputs"][written]
            self.assertEqual(manifest["state"][index]["names"], ["total"])

    def test_the_model_and_the_generator_stay_as_they_were(self):
        layers = [nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval(), nn.Dropout()]
        model, generator = nn.Sequential(*layers), torch.get_rng_state()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            manifest = self.export(model, modes=("eval", "train"))
        self.assertEqual([layer.training for layer in layers], [True, False, True])
        self.assertEqual(model[0].num_batches_tracked, 0)
        self.assertIsNone(model[0].weight.grad)
        self.assertTrue(torch.get_rng_state().equal(generator))
        self.assertEqual([len(graph["written"]) for graph in manifest["graphs"]], [0, 3])
        model.load_state_dict({k: v for k, v in torch.load(self.path).items() if "/" not in k})

    def test_autocast_takes_matrices_in_16_bits_and_keeps_its_exceptions(self):
        def partly(self, x):
            with torch.autocast("cpu", enabled=False):
                x = self.exact(x)
            return F.gelu(self.linear(x))

        model = With(partly, exact=nn.Linear(3, 3))
        inputs = self.export(model, autocast=torch.bfloat16)["graphs"][0]["forward"]["inputs"]
        matrices = [each["dtype"] for each in inputs if each["shape"] == [3, 3]]
        self.assertEqual(matrices, ["float32", "bfloat16"])

    def test_pytorchs_own_attention_with_dropout_is_not_refused(self):
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        manifest = self.export(layer, torch.randn(3, 5, 4), dynamic_dims=(0, 1))
        self.assertEqual(manifest["modes"]["train"]["conditions"], [])

    def test_an_lstm_does_not_use_the_kernel_that_needs_grad_mode(self):
        with warnings.catch_warnings(action="ignore"):
            self.export(nn.LSTM(3, 2, batch_first=True), torch.randn(4, 2, 3))
        self.assertEqual(self.compile.call_count, 2)
        self.assertFalse(any("mkldnn" in call.args[0].code for call in self.compile.call_args_list))

    def test_code_for_gpus_names_the_gpu_that_loads_it(self):
        wrapper = mock.Mock()
        with _compat.for_any_gpu():
            texts = [
                CppWrapperCpu.codegen_device(wrapper, torch.device(d)) for d in ("cuda:0", "cpu")
            ]
        self.assertEqual([text.split(", ")[1] for text in texts], ["this->device_idx_", "0"])

    def test_a_failure_leaves_the_earlier_file(self):
        self.export(nn.Linear(3, 3))
        earlier = self.path.read_bytes()
        with mock.patch("os.fsync", side_effect=OSError), self.assertRaises(OSError):
            self.export(nn.Linear(3, 4))
        self.assertEqual([file.read_bytes() for file in self.path.parent.iterdir()], [earlier])


if __name__ == "__main__":
    unittest.main()
