"""The benchmark's own arithmetic, and the sizes of its real models."""

import io
import unittest
from contextlib import redirect_stdout

import torch
from contenders import Result
from peak_flops import share_of_peak
from peer_models import WORKLOADS, flops_per_item
from steps import Race, print_goals, print_races


def result(step_ms: float, losses: tuple[float, ...] = (2, 1)) -> list[Result]:
    return [Result(step_ms, items=1000, peak_mib=1, losses=list(losses), wall_seconds=0)]


class Benchmark(unittest.TestCase):
    def test_the_models_have_their_published_sizes(self) -> None:
        with torch.device("meta"):
            gpt2, resnet50 = (WORKLOADS[name](True).model for name in ("gpt2", "resnet50"))
        padding = (50304 - 50257) * 768
        self.assertEqual(sum(p.numel() for p in gpt2.parameters()), 124_439_808 + padding)
        self.assertEqual(sum(p.numel() for p in resnet50.parameters()), 25_557_032)
        # The usual estimates: 6 for each weight and 12 for each layer, position and channel, and
        # three times forward's 4.09 billion multiply-adds.
        gpt2_flops = 6 * 123.7e6 + 12 * 12 * 1024 * 768
        self.assertAlmostEqual(flops_per_item("gpt2", True) / gpt2_flops, 1, delta=0.01)
        self.assertAlmostEqual(flops_per_item("resnet50", True) / (6 * 4.09e9), 1, delta=0.02)

    def test_only_a_whole_known_gpu_has_a_peak(self) -> None:
        sxm = share_of_peak("gpt2", 400_000, "NVIDIA H100 80GB HBM3")
        pcie = share_of_peak("gpt2", 400_000, "NVIDIA H100 PCIe")
        assert sxm and pcie
        self.assertAlmostEqual(sxm, 0.346, places=2)
        self.assertAlmostEqual(pcie / sxm, 989 / 756)
        for gpu in ("NVIDIA L40", "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"):
            self.assertIsNone(share_of_peak("gpt2", 1, gpu))

    def test_the_peers_best_is_the_best_of_all_its_modes(self) -> None:
        race = Race({"whole": result(10), "tuned": result(20), "compile": result(5)})
        with redirect_stdout(io.StringIO()) as tables:
            print_races({"gpt2": race}, ranks=2, gpu="NVIDIA H200")
        for row in (
            "gpt2 | compile | 0.50x | - | -",
            "100,000 | 50,000 | 200,000",
            "gpt2 | 4.3% |",
        ):
            self.assertIn(row, tables.getvalue())

    def test_goals_are_judged_where_both_sides_have_run(self) -> None:
        on_gpu = Race({"graph": result(10), "tuned": result(31), "reduce-overhead": result(10.5)})
        on_cpu = Race({"split": result(13), "floor": result(10), "sharded": result(1)})
        with redirect_stdout(io.StringIO()) as tables:
            print_goals({"mlp": on_gpu}, "cuda", ranks=1)
            print_goals({"mlp": on_gpu}, "cuda", ranks=2)
            print_goals({"mlp": on_cpu, "gpt2": on_cpu}, "cpu", ranks=2)
            print_goals({"gpt2": Race({**on_cpu.results, "fsdp2": result(2)})}, "cpu", ranks=2)
        self.assertEqual(
            [line for line in tables.getvalue().splitlines() if ": " in line],
            [
                "| mlp, Graph | 3.10x tuned | 3x: met |",
                "| mlp, Graph | 1.05x reduce-overhead | 1.1x: MISSED |",
                "| mlp, ZeRO-2 | 1.30 floors | 1.2 floors: MISSED |",
                "| gpt2, FSDP | 2.00x fsdp2, in 1.00 of its memory | 1.5x in less memory: MISSED |",
            ],
        )

    def test_losses_must_move_and_agree(self) -> None:
        for ours, peer in [((2, 1.1), (2, 1)), ((2, float("nan")), (2, 1)), ((2, 2), (2, 2))]:
            race = Race({"split": result(1, ours), "fsdp2": result(1, peer)})
            self.assertRaises(SystemExit, race.loss_gap, 0.02)
        close = Race({"split": result(1, (2, 1.01)), "fsdp2": result(1)})
        self.assertAlmostEqual(close.loss_gap(0.02), 0.01)

    def test_only_a_late_step_may_differ_by_more_than_the_limit(self) -> None:
        peer = tuple(2 - step / 500 for step in range(500))

        def race(step: int, gap: float) -> Race:
            ours = (*peer[:step], peer[step] + gap, *peer[step + 1 :])
            return Race({"split": result(1, ours), "default": result(1, peer)})

        self.assertAlmostEqual(race(499, 4e-4).loss_gap(1e-4), 4e-4)
        self.assertRaisesRegex(SystemExit, "at step 500", race(499, 6e-4).loss_gap, 1e-4)
        self.assertRaisesRegex(SystemExit, "at step 100", race(99, 1.1e-4).loss_gap, 1e-4)


if __name__ == "__main__":
    unittest.main()
