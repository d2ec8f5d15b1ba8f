#!/usr/bin/env bash
# Run Python for another platform on x86-64 Linux, with this checkout on its path:
#
#     tests/emulate.sh windows -m anystride doctor
#     tests/emulate.sh arm -m pytest tests/jit/test_launch.py
#
# It needs micromamba and pip, and Wine or qemu-user, which it installs with apt-get if it is run as root. What it
# downloads is kept under build/.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:-}
root=${EMULATION_DIR:-$PWD/build}/$platform

case $platform in
windows)
    program=wine debian="wine wine64" conda="--platform win-64" torch=2.13.0 tags=(win_amd64)
    ;;
arm)  # Later wheels of PyTorch for Arm need CUDA's libraries.
    program=qemu-aarch64 debian=qemu-user conda="--platform linux-aarch64 libstdcxx sysroot_linux-aarch64=2.28"
    torch=2.10.0 tags=(manylinux_2_28_aarch64 manylinux_2_27_aarch64 manylinux_2_26_aarch64 manylinux2014_aarch64)
    ;;
*)
    echo "usage: $0 windows|arm ARGUMENTS..." >&2
    exit 2
    ;;
esac

shift

if ! command -v $program >/dev/null; then
    [ $EUID = 0 ] || { echo "$program is missing: install Debian's $debian, or their like" >&2; exit 1; }
    apt-get update && apt-get install --yes --no-install-recommends $debian
fi

# Later releases of Python ask Windows for its version in a way that Wine 8 lacks.
if [ ! -e "$root/installed" ]; then
    CONDA_OVERRIDE_GLIBC=2.28 CONDA_OVERRIDE_WIN=10 \
        micromamba create --yes --quiet --no-pyc --prefix "$root/python" --channel conda-forge $conda python=3.11
    pip=("${PYTHON:-python3}" -m pip install --quiet --no-compile --upgrade --target "$root/packages"
        --only-binary :all: --python-version 3.11 "${tags[@]/#/--platform=}")
    # pip chooses requirements for the host, so PyTorch's and pytest's own are named here.
    "${pip[@]}" --no-deps torch==$torch
    "${pip[@]}" filelock typing-extensions setuptools sympy networkx jinja2 fsspec colorama \
        llvmlite numpy opt_einsum platformdirs rich pytest pytest-xdist hypothesis
    [ "$platform" = arm ] || WINEPREFIX=$root/wine WINEDEBUG=-all wine winecfg -v win10
    touch "$root/installed"
fi

export PYTHONPYCACHEPREFIX=$root/bytecode
if [ "$platform" = windows ]; then
    # Wine's C library lacks functions that NumPy calls, its C++ one crashes on an exception in backward, and its
    # debugger would wait for ever. Intel's OpenMP cannot read Wine's processors.
    export WINEPREFIX=$root/wine WINEDEBUG=-all KMP_AFFINITY=disabled
    export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d"
    export PYTHONPATH="Z:$PWD/src;Z:$root/packages" WINEPATH="Z:$root/python/Library/bin"
    # Python under Wine cannot use every kind of stream, but it can use pipes.
    : | wine "$root/python/python.exe" "$@" 2>&1 | cat
else
    export PYTHONPATH=$PWD/src:$root/packages QEMU_CPU=neoverse-n1
    export QEMU_LD_PREFIX=$root/python/aarch64-conda-linux-gnu/sysroot
    qemu-aarch64 -E LD_LIBRARY_PATH="$root/python/lib" "$root/python/bin/python3.11" "$@"
fi
