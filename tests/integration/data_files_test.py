"""The loader reads what numpy, webdataset, pyarrow and datasets write. Takes the build folder."""

import json
import subprocess
import sys
import tarfile
import tempfile
import unittest
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

BUILD = Path(sys.argv.pop(1))
SHARDS = [range(3), range(3, 40), range(40, 51)]
datasets.disable_progress_bars()


def launch(ranks, *arguments):
    launcher = [BUILD / "bin/ddplaunch", "--device", "cpu", "--nproc", ranks]
    words = [*launcher, BUILD / "tests/data_files.so", *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120)


def tensor(dtype, array):
    return {"dtype": dtype, "shape": list(np.shape(array)), "values": np.ravel(array).tolist()}


def table_of(numbers):
    return pa.table({"input_ids": [[n, n + 1] for n in numbers], "label": list(numbers)})


class DataFiles(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" \u00e9")))

    def lines(self, ranks, *arguments):
        done = launch(ranks, *arguments)
        self.assertEqual(done.returncode, 0, done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]

    def write_tar(self, name, numbers):
        with webdataset.TarWriter(str(self.folder / name)) as tar:
            for n in numbers:
                tar.write({"__key__": f"a.b/{n}", "npy": np.array([n, n + 1]), "cls": n})
        return self.folder / name

    def write_arrow(self, name, table, writer):
        with writer(self.folder / name, table.schema) as file:
            file.write_table(table, 4)
        return self.folder / name

    def resumed_epoch(self, *arguments):
        """One epoch on one rank, which must equal one that moves from three ranks to two."""
        arguments = (*arguments, "--print", "--shuffle", "--batch", 6)
        whole = self.lines(1, *arguments)[:-1]
        arguments = (*arguments, "--checkpoints", tempfile.mkdtemp(dir=self.folder))
        start = self.lines(3, *arguments, "--batches", 3, "--workers", 2)[:-1]
        self.assertEqual(start + self.lines(2, *arguments, "--workers", 1)[:-1], whole)
        return [value for step in whole for value in step["data"]], [
            value for step in whole for value in step["target"]
        ]

    def assert_each_sample_once(self, *arguments):
        data, labels = self.resumed_epoch(*arguments)
        self.assertEqual(sorted(labels), list(range(51)))
        self.assertEqual(data, [value for n in labels for value in (n, n + 1)])

    def test_token_files(self):
        files, expected = [], []
        for number, dtype in enumerate(["<u2", "<i2", "<u4", "<i4", ">i4", "<i8", "raw", "llm.c"]):
            tokens = np.arange(9 + number) + (70_000 if "4" in dtype else 0) + 100 * number
            files.append(self.folder / f"{number}.{'bin' if dtype[0].isalpha() else 'npy'}")
            if dtype[0].isalpha():
                header = np.array([20240520, 1, len(tokens), *[0] * 253], np.int32).tobytes()
                files[-1].write_bytes(header * (dtype != "raw") + tokens.astype("<u2").tobytes())
            else:
                np.save(files[-1], tokens.astype(dtype))
            expected += tokens[: (len(tokens) - 1) // 3 * 3].tolist()
        data, targets = self.resumed_epoch("tokens", *files, "--sequence-length", 3)
        self.assertEqual(sorted(data), sorted(expected))
        self.assertEqual(targets, [token + 1 for token in data])

    def test_webdataset_shards(self):
        names = ["0.tar", "1.tar.gz", "2.tar"]
        files = [self.write_tar(name, numbers) for name, numbers in zip(names, SHARDS, strict=True)]
        self.assert_each_sample_once("tar", *files)
        self.assert_each_sample_once("tar", *files, "--lengths", *map(len, SHARDS))

    def test_what_a_webdataset_sample_holds(self):
        path, matrix = self.folder / "odd.tar", np.arange(6).reshape(2, 3)
        key = "\u00e9" + "x" * 120
        with webdataset.TarWriter(str(path)) as tar:
            arrays = {"f.npy": np.asfortranarray(matrix, ">f4"), "npy": np.array(True)}
            tar.write({"__key__": key, "Seg.TXT": b"text", **arrays})
        with tarfile.open(path, "a") as tar:
            for name in ["README", "._x.jpg", "__index__/a.txt", "next.txt"]:
                tar.addfile(tarfile.TarInfo(name))
        first = {"seg.txt": "text", "f.npy": tensor("Float", matrix), "npy": tensor("Bool", 1)}
        self.assertEqual(
            self.lines(1, "tar", path, "--print-samples"),
            [{"__key__": key, **first}, {"__key__": "next", "txt": ""}],
        )

    def test_parquet_and_arrow_shards(self):
        datasets.Dataset(table_of(SHARDS[0])).save_to_disk(self.folder / "saved")
        datasets.Dataset(table_of(SHARDS[1])).to_parquet(self.folder / "1.parquet", batch_size=10)
        feather = self.write_arrow("2.feather", table_of(SHARDS[2]), pa.ipc.new_file)
        saved = next(self.folder.glob("saved/*.arrow"))
        self.assert_each_sample_once("arrow", saved, self.folder / "1.parquet", feather)

    def test_every_kind_of_column(self):
        matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
        columns = {
            "flags": [[False], [True, False, True]],
            "half": pa.array(np.array([1, 2.5], np.float16)),
            "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.uint16(), 2)),
            "empty": pa.array([[1], []], pa.large_list(pa.int32())),
            "absent": [1, None],
            "holes": [[1], [2, None]],
            "ragged": [[[1]], [[1], [2, 3]]],
            "words": ["a", "b"],
            "text": pa.array(["a", "\u00e9"]).dictionary_encode(),
            "image": [{"text": b"x", "size": 1}, {"text": b"yz", "size": 2}],
            "matrix": datasets.Dataset.from_dict(
                {"m": [-matrix, matrix]}, datasets.Features(m=datasets.Array2D((2, 3), "float32"))
            ).data["m"],
        }
        pq.write_table(pa.table(columns), self.folder / "a.parquet")
        files = [
            self.folder / "a.parquet",
            self.write_arrow("a", pa.table(columns), pa.ipc.new_stream),
        ]
        names = [*(name for name in columns if name != "image"), "image.text", "image.size"]
        rows = self.lines(1, "arrow", *files, "--print-samples", "--columns", *names)
        self.assertEqual(rows[:2], rows[2:])
        for name, words in [("holes", "null"), ("ragged", "of 1 and of 2"), ("words", "bytes()")]:
            self.assertIn(words, rows[1].pop(name)["error"])
        expected = {
            "flags": tensor("Bool", [1, 0, 1]),
            "half": tensor("Half", 2.5),
            "pair": tensor("UInt16", [3, 4]),
            "empty": tensor("Int", []),
            "absent": None,
            "text": "\u00e9",
            "matrix": tensor("Float", matrix),
            "image.text": "yz",
            "image.size": tensor("Long", 2),
        }
        self.assertEqual(rows[1], expected)

    def assert_damage(self, kind, sound, problems):
        """Each file is refused with its problem. With the option, all are skipped and counted."""
        files = [self.folder / f"bad{number}" for number in range(len(problems))]
        for file, (content, _) in zip(files, problems, strict=True):
            file.write_bytes(content)
        arguments = (kind, sound, *files, self.folder / "missing")
        done = launch(2, *arguments, "--skip-damaged")
        self.assertEqual(json.loads(done.stdout)["skipped"], len(files) + 1, done.stderr)
        for file, (_, problem) in zip(files, problems, strict=True):
            self.assertRegex(done.stderr, f"{file.name}: {problem}")
        done = launch(2, kind, sound, files[0])
        self.assertEqual(done.returncode, 1)
        self.assertRegex(done.stderr, f"bad0: {problems[0][1]}")

    def test_damaged_tar_files(self):
        sound = self.write_tar("sound.tar", range(9))
        content = sound.read_bytes()
        with tarfile.open(sound) as tar:
            fifth = tar.getmembers()[4].offset
        giant = tarfile.TarInfo("a.npy")
        giant.size = 2**31
        problems = [
            (content[:fifth], f"at byte {fifth}, the file ends without the marker"),
            (content[:fifth] + b"?" + content[fifth + 1 :], f"at byte {fifth}, libarchive"),
            (giant.tobuf(tarfile.GNU_FORMAT) + content, "at byte 0, an entry claims"),
            (content[:fifth] + content[fifth // 2 :], r"at byte \d+, .* has a second"),
            (content[:fifth] + bytes(1024) + content[fifth:], f"at byte {fifth}, zeros mark"),
            (b"", "at byte 0, "),
        ]
        self.assert_damage("tar", sound, problems)

    def test_damaged_arrow_files(self):
        sound = self.folder / "sound"
        pq.write_table(table_of(range(9)), sound, row_group_size=4, write_page_checksum=True)
        content = sound.read_bytes()
        second = pq.read_metadata(sound).row_group(1).column(0)
        last = second.dictionary_page_offset + second.total_compressed_size - 1
        stream = self.write_arrow("stream", table_of(range(9)), pa.ipc.new_stream).read_bytes()
        problems = [
            (
                content[:last] + bytes([content[last] ^ 1]) + content[last + 1 :],
                f"at byte {second.dictionary_page_offset}, .*checksum",
            ),
            (content[:-9], f"at byte {len(content) - 9}, "),
            (content[:-8] + b"\xff\xff\xff\x7fPAR1", r"at byte \d+, "),
            (stream[:-8], f"at byte {len(stream) - 8}, the batches stop"),
            (stream[:-8] + bytes(99), f"at byte {len(stream) - 8}, the batches stop"),
            (stream[:-20], r"at byte \d+, "),
            (b"version https", "at byte 0, it starts neither"),
        ]
        self.assert_damage("arrow", sound, problems)


if __name__ == "__main__":
    unittest.main()
