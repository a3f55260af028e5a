"""Weights that Python saves go into a C++ module, and come back through export_weights."""

import json
import subprocess
import sys
import tempfile
import unittest
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, load_model, save, save_file, save_model
from torch import Tensor, nn

BUILD_DIR = Path(sys.argv.pop(1))
FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-v1/step-00000001"


class Net(nn.Module):
    """As TwinOfPython in scenarios/stored.cpp."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.conv = nn.Conv2d(4, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = self.embed.weight
        self.norm(torch.randn(3, 4, 2, 2))


class Subclass(Tensor):
    pass


class Named(dict[str, Tensor]):
    pass


class Trap:
    """Unpickling this creates a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[object, ...]:
        return (Path.mkdir, (self.folder,))


class PythonWeights(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.file = self.folder / "weights"
        self.exported = self.folder / "new folder/back.safetensors"
        self.net = Net()

    def pass_on(self, path: Path, prefix: str = "") -> subprocess.CompletedProcess[str]:
        job: list[str | Path] = [
            BUILD_DIR / "bin/ddplaunch",
            "--device=cpu",
            BUILD_DIR / "tests/scenarios.so",
        ]
        command: list[str | Path] = [*job, "pass_weights_on", path, self.exported, prefix]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def expect_back(self, path: Path, prefix: str = "") -> None:
        done = self.pass_on(path, prefix)
        self.assertEqual(done.returncode, 0, done.stderr)
        back = Net()
        back.load_state_dict(load_file(self.exported), strict=True)
        torch.testing.assert_close(
            back.state_dict(), self.net.state_dict(), rtol=0, atol=0, check_dtype=False
        )

    def expect_refusal(self, path: Path, cause: str, prefix: str = "") -> None:
        done = self.pass_on(path, prefix)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn(cause, done.stderr)

    def untied(self, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + key: value.clone() for key, value in self.net.state_dict().items()}

    def test_safetensors_with_a_tied_weight_left_out(self) -> None:
        save_model(self.net, str(self.file))
        self.assertEqual(len(load_file(self.file)), len(self.net.state_dict()) - 1)
        self.expect_back(self.file)

    def test_an_index_of_either_kind_of_file(self) -> None:
        weights = self.untied("module.")
        files = {key: "b.bin" if "norm" in key else "sub/a.safetensors" for key in weights}
        (self.folder / "sub").mkdir()
        save_file(
            {k: v for k, v in weights.items() if "norm" not in k}, self.folder / "sub/a.safetensors"
        )
        torch.save({k: v for k, v in weights.items() if "norm" in k}, self.folder / "b.bin")
        index = json.dumps({"metadata": {"total_size": 1}, "weight_map": files}, indent=2)
        (self.folder / "model.safetensors.index.json").write_text(
            index, "utf-8-sig", newline="\r\n"
        )
        self.expect_back(self.folder)

    def test_torch_save_in_each_format_and_dtype(self) -> None:
        for dtype, protocol, zipped in [
            (torch.float32, 2, True),
            (torch.float32, 5, True),
            (torch.float32, 4, False),
            (torch.float16, 2, False),
            (torch.bfloat16, 2, True),
            (torch.float8_e4m3fn, 2, True),
            (torch.float8_e5m2fnuz, 2, True),
        ]:
            with self.subTest(dtype=dtype, protocol=protocol, zipped=zipped):
                torch.save(
                    self.net.to(dtype).state_dict(),
                    self.file,
                    pickle_protocol=protocol,
                    _use_new_zipfile_serialization=zipped,
                )
                self.net.float()
                self.expect_back(self.file)

    def test_a_compiled_model_in_a_parallel_wrapper(self) -> None:
        compiled = torch.compile(nn.DataParallel(self.net))
        assert isinstance(compiled, nn.Module)
        self.assertIn("_orig_mod.module.head", compiled.state_dict())
        torch.save(compiled.state_dict(), self.file)
        self.expect_back(self.file)

    def test_a_file_from_a_gpu(self) -> None:
        with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
            torch.save(self.net.state_dict(), self.file)
        self.assertIn(b"cuda:3", self.file.read_bytes())
        self.expect_back(self.file)

    def test_parameters_that_are_views_of_one_storage(self) -> None:
        flat = torch.randn(999)
        self.net.conv.weight = nn.Parameter(flat[5:149].view(3, 3, 4, 4).permute(3, 2, 1, 0))
        self.net.conv.bias = nn.Parameter(flat[500::100][:4])
        torch.save(self.net.state_dict(keep_vars=True), self.file)
        self.expect_back(self.file)

    def test_a_training_checkpoint_needs_its_prefix(self) -> None:
        optimizer = torch.optim.Adam(self.net.parameters())
        self.net.head.sum().backward()
        optimizer.step()
        whole = {"model": self.untied("module."), "optimizer": optimizer.state_dict(), "big": 2**80}
        torch.save(whole | {"set": {1.5}, "bytes": b"\xff", "path": self.folder}, self.file)
        self.expect_refusal(self.file, 'Pass {.prefix = "model."}')
        self.expect_back(self.file, "model.")

    def test_protocol_five_with_arrays_beside_the_weights(self) -> None:
        frozen = np.ones(3)
        frozen.flags.writeable = False
        extras = {"array": np.arange(4), "frozen": frozen, "bytes": bytearray(3), "big": 2**9000}
        torch.save(self.untied() | extras, self.file, pickle_protocol=5)
        self.expect_back(self.file)

    def test_dicts_of_any_class_and_lists_around_them(self) -> None:
        weights = self.untied()
        for saved in [
            Named(weights),
            defaultdict(list, weights),
            [weights],
            (3, weights, {"state": {0: torch.ones(1)}}),
            weights | {"log": [{"loss": torch.ones(1)}]},
        ]:
            with self.subTest(type(saved)):
                torch.save(saved, self.file)
                self.expect_back(self.file)

    def test_wrappers_around_a_part_and_around_the_prefix(self) -> None:
        inside = {k.replace("conv.", "conv.module."): v for k, v in self.untied().items()}
        torch.save(inside, self.file)
        self.expect_back(self.file)
        for stored in ["_orig_mod.gan.net.", "gan._orig_mod.net.", "gan.module.net._orig_mod."]:
            torch.save(self.untied(stored) | {"other": torch.ones(1)}, self.file)
            self.expect_back(self.file, "gan.net.")

    def test_batch_norm_without_its_count(self) -> None:
        self.net.norm.num_batches_tracked = torch.tensor(0)
        torch.save({k: v for k, v in self.untied().items() if "tracked" not in k}, self.file)
        self.expect_back(self.file)

    def test_eight_bit_weights_are_multiplied_by_their_scale(self) -> None:
        stored = torch.randn(4, 4, 3, 3).to(torch.float8_e4m3fn)
        blocks = torch.rand(2, 2, 1, 1)
        rows = torch.rand(4)
        for name, scale, factors in [
            ("weight_scale", torch.tensor(0.3), torch.tensor(0.3)),
            ("scale_weight", rows, rows.view(4, 1, 1, 1)),
            ("weight_scale_inv", blocks, blocks.repeat_interleave(2, 0).repeat_interleave(2, 1)),
        ]:
            self.net.conv.weight = nn.Parameter(stored.float() * factors)
            save_file(self.untied() | {"conv.weight": stored, f"conv.{name}": scale}, self.file)
            self.expect_back(self.file)
        unclear = {"conv.weight": stored, "conv.weight_scale": torch.ones(3)}
        save_file(self.untied() | unclear, self.file)
        self.expect_refusal(self.file, "not clear how 'conv.weight_scale'")

    def test_a_flipped_bit_is_found(self) -> None:
        torch.save(self.net.state_dict(), self.file)
        whole = self.file.read_bytes()
        for part, name in [
            (self.net.conv.weight.detach().numpy().tobytes(), "'conv.weight' is damaged"),
            (b"running_var", "data.pkl is damaged"),
        ]:
            self.file.write_bytes(whole.replace(part, bytes([part[0] ^ 1]) + part[1:]))
            self.expect_refusal(self.file, name)
        with mock.patch("torch.utils.serialization.config.save.compute_crc32", False):
            torch.save(self.net.state_dict(), self.file)
        self.expect_back(self.file)

    def test_other_zips_are_named_for_what_they_are(self) -> None:
        program = self.folder / "model.pt2"
        torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)), program)
        self.expect_refusal(program, "it is a .pt2 archive")
        np.savez(self.folder / "arrays.npz", weight=np.ones(2))
        self.expect_refusal(self.folder / "arrays.npz", "has no data.pkl")

    def test_load_model_takes_an_export_with_tied_weights_once(self) -> None:
        torch.save(self.net.state_dict(), self.file)
        self.expect_back(self.file)
        back = Net()
        load_model(back, f"{self.exported}.once", strict=True)
        torch.testing.assert_close(back.head, self.net.head, rtol=0, atol=0)

    def test_a_whole_pickled_module(self) -> None:
        torch.save(self.net, self.file)
        self.expect_back(self.file)

    def test_tensors_with_attributes_or_of_a_subclass(self) -> None:
        self.net.norm.running_mean = nn.Buffer(torch.randn(4))
        self.net.norm.running_var = torch.rand(4).as_subclass(Subclass)
        vars(self.net.conv.bias)["note"] = "no weight decay"
        torch.save(self.net, self.file)
        self.assertIn(b"_rebuild_from_type_v2", self.file.read_bytes())
        self.net.norm.running_var = self.net.norm.running_var.as_subclass(Tensor)
        self.expect_back(self.file)

    def save_with_raw_tensors(self, raw: dict[str, tuple[str, list[int], bytes]]) -> None:
        """Each is its dtype's name, its shape and its bytes. Not every safetensors has them all."""
        stored = {
            key: torch.tensor(list(data), dtype=torch.uint8) for key, (*_, data) in raw.items()
        }
        content = save(self.untied("model.") | stored)
        length = int.from_bytes(content[:8], "little")
        fields = json.loads(content[8 : 8 + length])
        for key, (dtype, shape, _) in raw.items():
            fields[key] |= {"dtype": dtype, "shape": shape}
        header = json.dumps(fields).encode()
        self.file.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + length :])

    def test_each_eight_bit_float_of_safetensors(self) -> None:
        bits = torch.tensor([0x38, 0x41, 0x7E, 0x70], dtype=torch.uint8)
        for name, dtype in [
            ("F8_E4M3FNUZ", torch.float8_e4m3fnuz),
            ("F8_E5M2FNUZ", torch.float8_e5m2fnuz),
            ("F8_E8M0", torch.float8_e8m0fnu),
        ]:
            with self.subTest(name):
                self.net.conv.bias = nn.Parameter(bits.view(dtype).float())
                self.save_with_raw_tensors({"model.conv.bias": (name, [4], bytes(bits.tolist()))})
                self.expect_back(self.file, "model.")

    def test_values_of_under_eight_bits_matter_only_if_they_are_wanted(self) -> None:
        packed = {"F4": b"12", "F6_E2M3": b"123", "F6_E3M2": b"123"}
        self.save_with_raw_tensors({name: (name, [4], data) for name, data in packed.items()})
        self.expect_back(self.file, "model.")
        self.save_with_raw_tensors({"model.conv.bias": ("F4", [4], b"12")})
        self.expect_refusal(self.file, "'model.conv.bias' has values of 4 or 6 bits", "model.")

    def test_no_code_in_a_file_is_run(self) -> None:
        sprung = self.folder / "sprung"
        torch.save(OrderedDict(self.untied(), trap=Trap(sprung)), self.file)
        self.expect_back(self.file)
        self.assertFalse(sprung.exists())
        torch.load(self.file, weights_only=False)
        self.assertTrue(sprung.exists())

    def test_storages_that_are_too_short(self) -> None:
        torch.save(self.net.state_dict(), self.file)
        short = self.folder / "short"
        with zipfile.ZipFile(self.file) as whole, zipfile.ZipFile(short, "w") as cut:
            for name in whole.namelist():
                cut.writestr(name, whole.read(name)[: -1 if name.endswith("data/1") else None])
        self.expect_refusal(short, "lacks the values of 'conv.weight'")
        torch.save(self.net.state_dict(), self.file, _use_new_zipfile_serialization=False)
        short.write_bytes(self.file.read_bytes()[:-1])
        self.expect_refusal(short, "cut short")

    def test_python_opens_a_checkpoint(self) -> None:
        state: dict[str, Tensor] = {}
        for file in json.loads((FIXTURE / "manifest.json").read_text())["files"]:
            if file["name"].startswith("shared-"):
                state |= load_file(FIXTURE / file["name"])
        model = {k.removeprefix("model/"): v for k, v in state.items() if k.startswith("model/")}
        nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).load_state_dict(model, strict=True)
        self.assertEqual(state["optimizer/state/model/0.weight/exp_avg"].shape, (2, 2))
        self.assertEqual(state["optimizer/groups/0/lr"].item(), 0.125)
        self.assertEqual(load_file(FIXTURE / "rank-00001.safetensors")["own"].item(), 11)


if __name__ == "__main__":
    unittest.main()
