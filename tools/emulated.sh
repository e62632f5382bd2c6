#!/usr/bin/env bash
# Runs the Python of Windows under Wine, or that of 64-bit ARM Linux under QEMU, with this graphc importable:
#     tools/emulated.sh windows|arm [Python's arguments]
# The first use installs the emulator with apt, that Python with micromamba, and its wheels with pip, the last
# two under $GRAPHC_EMULATED. QEMU_CPU chooses the ARM processor. Emulation shows what is right, not what is fast.
set -euo pipefail
platform=${1:-}
case $platform in
windows) emulator=wine debs="wine wine64 binutils" subdir=win-64 tags="win_amd64" ;;
arm) emulator=qemu-aarch64 debs="qemu-user libc6-arm64-cross" subdir=linux-aarch64
    tags="manylinux_2_28_aarch64 manylinux2014_aarch64" ;;
*) echo "usage: $0 windows|arm [Python's arguments]" >&2; exit 2 ;;
esac
shift
project=$(cd "$(dirname "$0")/.." && pwd)
home=${GRAPHC_EMULATED:-$project/.venv/emulated}/$platform
version=3.11 # 3.12 asks Windows for its version in a way that Wine 8 lacks
# Microsoft's C runtime, which comes with that Python, in place of Wine's.
export WINEPREFIX="$home/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b" WINEPATH="Z:$home/python/Library/bin"

install() {
    command -v micromamba >/dev/null || { echo "$0 needs micromamba, to install $platform's Python" >&2; exit 1; }
    if ! command -v $emulator >/dev/null || { [ "$platform" = arm ] && [ ! -d /usr/aarch64-linux-gnu/lib ]; }; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        $sudo apt-get update
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $debs
    fi
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$home/python" --platform $subdir -c conda-forge python=$version
    site=$home/python/lib/python$version/site-packages
    [ "$platform" = arm ] || site=$home/python/Lib/site-packages
    # pip would choose by this machine's markers, and so leave out Windows' colorama.
    echo "$requirements" | python3 -m pip install --quiet --no-compile --only-binary :all: --python-version $version \
        $(printf -- '--platform %s ' $tags) --upgrade --target "$site" --requirement /dev/stdin colorama
    if [ "$platform" = windows ]; then
        wine winecfg -v win10
        # safetensors takes random bytes from a library of Windows 10's that Wine 8 lacks. This one only
        # passes the call on to its older equal.
        random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
        printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
        [ -e "$random" ] || ld -m i386pep --shared --entry 0 -o "$random" "$home/random.def"
    else
        # Tests start Python again, and this machine cannot run ARM's programs by itself.
        printf '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "%s" "$@"\n' \
            "$home/python/bin/python$version" >"$home/python/bin/python-emulated"
        chmod +x "$home/python/bin/python-emulated"
    fi
    echo "$requirements" >"$home/installed"
}

requirements=$(python3 -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], "pytest", "gguf==0.19.*", sep="\n")' <"$project/pyproject.toml")
[ "$(cat "$home/installed" 2>/dev/null)" = "$requirements" ] || install >&2

unset PYTHONDONTWRITEBYTECODE
if [ "$platform" = arm ]; then
    PYTHONPATH=$project exec "$home/python/bin/python-emulated" "$@"
fi
# Under Wine 8, Python does not start if a standard stream is a file.
PYTHONPATH="Z:$project" wine "$home/python/python.exe" "$@" </dev/null 2>&1 | cat
