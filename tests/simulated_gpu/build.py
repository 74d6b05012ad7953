"""Build a virtual environment in which a CUDA 13 build of torch runs without a GPU. See README.md."""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent
PROJECT_ROOT = SOURCE_DIRECTORY.parent.parent
RUNTIME_LIBRARY = "libcudart.so.13"
RUNTIME_ALIASES = ["libnccl.so.2", "libcuda.so.1", "libnvidia-ml.so.1"]
DLSYM_SYMBOLS = """nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown nvmlDeviceGetHandleByPciBusId_v2
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlSystemGetCudaDriverVersion_v2
    nvmlDeviceGetGpuFabricInfoV""".split()
NVIDIA_SYMBOL_PATTERN = re.compile(r"__cuda|cu[A-Zdbfprs]|nccl|nvrtc|nvshmem|nvml")
DEFAULT_STUB = "() { return 0; }"
CUSTOM_STUBS = {
    # torch warns at each matrix multiplication unless cuBLASLt returns an algorithm.
    "cublasLtMatmulAlgoGetHeuristic": (
        "(long, long, long, long, long, long, long, int, long, int* count) { *count = 1; return 0; }"
    )
}
TORCH_DEPENDENCIES = ["filelock", "fsspec", "jinja2", "networkx", "numpy", "setuptools", "sympy", "typing-extensions"]
HEADER_PACKAGES = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"]
# Without sibling calls, a blocking function's exported name stays on the native stack.
COMPILER = ["g++", "-std=c++20", "-O1", "-fno-optimize-sibling-calls", "-fPIC", "-pthread"]

SymbolsByVersion = dict[str, set[str]]


def run_command(*argv: object, **options) -> str:
    return subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install_packages(venv: Path, *arguments: object) -> None:
    """The torch version is exact, so an empty PIP_CONSTRAINT file overrides any inherited constraints."""
    environment = {**os.environ, "PIP_CONSTRAINT": os.devnull}
    run_command(venv / "bin/pip", "install", "--quiet", "--no-warn-conflicts", *arguments, env=environment)


def find_version_providers(library: Path) -> dict[str, str]:
    """Map each symbol version that `library` requires to the soname that provides it."""
    requirements = run_command("readelf", "-V", library).partition("Version needs")[2]
    providers, soname = {}, ""
    for field, value in re.findall(r"(File|Name): (\S+)", requirements):
        soname = value if field == "File" else soname
        providers[value] = soname
    return providers


def find_required_symbols(torch_libraries: list[Path]) -> dict[str, SymbolsByVersion]:
    """Return the symbols that `torch_libraries` import from each NVIDIA library, keyed by soname."""
    required: dict[str, SymbolsByVersion] = {}
    for library in torch_libraries:
        for soname in re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", run_command("readelf", "-d", library)):
            required.setdefault(soname, defaultdict(set))
    runtime_symbols = required[RUNTIME_LIBRARY][RUNTIME_LIBRARY]
    runtime_symbols.update(DLSYM_SYMBOLS)
    for library in torch_libraries:
        providers = find_version_providers(library)
        for line in run_command("nm", "-D", "--undefined-only", library).splitlines():
            symbol, _, version = line.split()[-1].partition("@")
            if providers.get(version) in required:
                required[providers[version]][version].add(symbol)
            elif not version and NVIDIA_SYMBOL_PATTERN.match(symbol):
                runtime_symbols.add(symbol)
    return {soname: symbols for soname, symbols in required.items() if soname not in RUNTIME_ALIASES}


def write_stubs(output_directory: Path, soname: str, symbols_by_version: SymbolsByVersion) -> None:
    """Write a version script and a weak definition of each symbol that only returns success."""
    stubs = [
        f'extern "C" __attribute__((weak)) long {symbol}{CUSTOM_STUBS.get(symbol, DEFAULT_STUB)}\n'
        for symbol in sorted(set().union(*symbols_by_version.values()))
    ]
    version_nodes = [
        f"{version} {{ global: {'*' if soname == RUNTIME_LIBRARY else '; '.join(sorted(symbols))}; }};"
        for version, symbols in symbols_by_version.items()
    ]
    (output_directory / f"{soname}.cpp").write_text("".join(stubs))
    (output_directory / f"{soname}.map").write_text("\n".join(version_nodes) or "{ local: *; };")


def link_library(output_directory: Path, soname: str, *arguments: object) -> None:
    """Replace the library atomically, because running jobs may have it mapped."""
    path = output_directory / soname
    linker_options = f"-Wl,-soname,{soname},--version-script,{path}.map"
    run_command(*COMPILER, "-shared", linker_options, f"{path}.cpp", *arguments, "-o", f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


def install_environment(venv: Path, torch_version: str) -> None:
    """Install torch without NVIDIA's libraries, this checkout and the CUDA headers, and build the stub libraries."""
    output_directory = venv / "simulated"
    run_command(sys.executable, "-m", "venv", venv)
    install_packages(venv, *TORCH_DEPENDENCIES, "--editable", PROJECT_ROOT)
    install_packages(venv, "--no-deps", f"torch=={torch_version}")
    install_packages(venv, "--no-deps", "--upgrade", "--target", output_directory, *HEADER_PACKAGES)
    torch_libraries = sorted(venv.glob("lib/*/site-packages/torch/lib/*.so"))
    for soname, symbols_by_version in find_required_symbols(torch_libraries).items():
        write_stubs(output_directory, soname, symbols_by_version)
        if soname != RUNTIME_LIBRARY:
            link_library(output_directory, soname)
    for alias in RUNTIME_ALIASES:
        (output_directory / alias).unlink(missing_ok=True)
        (output_directory / alias).symlink_to(RUNTIME_LIBRARY)


def compile_runtime(venv: Path) -> None:
    output_directory = venv / "simulated"
    sources = sorted(SOURCE_DIRECTORY.glob("*.cpp"))
    link_library(output_directory, RUNTIME_LIBRARY, f"-I{output_directory}/nvidia/cu13/include", *sources)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    install_parser = commands.add_parser("install", help="install the packages and build the stub libraries")
    install_parser.add_argument("venv", type=Path)
    install_parser.add_argument("torch_version")
    commands.add_parser("compile", help="compile the C++ sources").add_argument("venv", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "install":
        install_environment(arguments.venv.resolve(), arguments.torch_version)
    else:
        compile_runtime(arguments.venv.resolve())


if __name__ == "__main__":
    main()
