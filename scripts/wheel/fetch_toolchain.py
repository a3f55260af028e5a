"""Fetches the wheel's compiler and libraries from conda-forge, with no conda installed."""

import argparse
import asyncio
import json
import shutil
from pathlib import Path

import rattler

# GCC 12 and glibc 2.28, so that the result runs on older systems than the one that builds it.
COMPILER_AND_LIBRARIES = (
    "gxx_impl_linux-64=12.4",
    "sysroot_linux-64=2.28",
    "libstdcxx=15",
    "libboost-devel=1.88",  # Later versions of Boost.Process load ICU, which has 35 MB.
    "spdlog=1.17",
    "fmt=12.1",
    "cli11=2.7",
    "xxhash=0.8",
)
HWLOC = ("libhwloc=2.15", "libxml2-16=2.15")
# The packages whose code ends up in the wheel.
CARRIED = (
    "cli11",
    "fmt",
    "libboost",
    "libhwloc",
    "libiconv",
    "libstdcxx",
    "libxml2-16",
    "libzlib",
    "spdlog",
    "xxhash",
)


async def install(channel: str, prefix: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    # Boost's package asks for ICU, so hwloc is solved apart, for a libxml2 that does not load it.
    records = [
        *await rattler.solve([channel], HWLOC, constraints=["icu<0"], virtual_packages=machine),
        *await rattler.solve([channel], COMPILER_AND_LIBRARIES, virtual_packages=machine),
    ]
    await rattler.install(
        list({record.name.normalized: record for record in records}.values()),
        prefix,
        show_progress=False,
        # Otherwise the libraries would look for their settings in this temporary folder.
        alternative_target_prefix="/nonexistent",
    )
    # conda's addition to GCC's settings puts the prefix into every RPATH.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()


def collect_licences(prefix: Path) -> None:
    packages = [json.loads(file.read_text()) for file in prefix.glob("conda-meta/*.json")]
    by_name = {package["name"]: package for package in packages}
    notice = "The wheel has code of these conda-forge packages, whose recipes name the sources.\n\n"
    for name in CARRIED:
        package = by_name[name]
        texts = Path(package["extracted_package_dir"], "info/licenses")
        if name == "libstdcxx":
            texts = prefix / "share/licenses/libstdc++"
        shutil.copytree(texts, prefix / "licences" / name)
        notice += f"{package['fn']}: {package['license']}\n"
    # The package of libstdc++ has only its exception to the GPL.
    binutils = Path(by_name["binutils_impl_linux-64"]["extracted_package_dir"])
    shutil.copy(binutils / "info/licenses/COPYING3", prefix / "licences/libstdcxx")
    (prefix / "licences/NOTICE").write_text(notice)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("channel")
    parser.add_argument("prefix", type=Path)
    args = parser.parse_args()
    # The copy is made last, so an interrupted run starts again.
    done, recipe = args.prefix / "fetched-by.py", Path(__file__).read_text()
    if done.exists() and done.read_text() == recipe:
        return
    shutil.rmtree(args.prefix, ignore_errors=True)
    asyncio.run(install(args.channel, args.prefix))
    collect_licences(args.prefix)
    done.write_text(recipe)


if __name__ == "__main__":
    main()
