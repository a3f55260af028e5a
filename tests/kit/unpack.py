"""The archive's __main__.py. It unpacks the kit into a temporary folder, and runs it there."""

import runpy
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ddplaunch-kit-") as folder:
        with zipfile.ZipFile(sys.argv[0]) as archive:
            for entry in archive.infolist():
                Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777)
        tests = Path(folder, "source/tests")
        sys.path[:1] = [str(tests / "kit"), str(tests / "bench")]
        runpy.run_path(str(tests / "kit/run.py"), run_name="__main__")


if __name__ == "__main__":
    main()
