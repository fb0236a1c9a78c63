#!/bin/sh
# ./run.sh arm: the tests of the C, on an arm64 Python and torch under qemu. It needs Debian 12 on
# x86, but no root: packages are only unpacked, into .venv/arm. Emulation checks results, not speed.
set -eu
python=$1
shift
home=$PWD/.venv/arm

unpack() {  # an architecture, and its packages
    root=$home/$1
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    touch "$root/apt/status"  # as if nothing were installed, so that all they need comes along
    apt="apt-get -qq -o Dir::State=$root/apt -o Dir::State::status=$root/apt/status"
    apt="$apt -o Dir::Cache=$root/apt -o APT::Architecture=$1 -o APT::Architectures=$1"
    shift
    $apt update
    $apt install --yes --download-only --no-install-recommends "$@"
    find "$root/apt/archives" -name '*.deb' -exec dpkg-deb --extract {} "$root" \;
}

wheels() {
    "$python" -m pip install --quiet --disable-pip-version-check --upgrade --target "$home/wheels" \
        --only-binary :all: --python-version 3.11 \
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 "$@"
}

if [ ! -e "$home/ready" ]; then
    if ! grep -qs 'bookworm' /etc/os-release || [ "$(uname -m)" != x86_64 ]; then
        echo "error: this needs Debian 12 on x86. On an Arm machine, use ./run.sh test." >&2
        exit 1
    fi
    unpack arm64 python3.11 libstdc++6 libgomp1
    unpack amd64 qemu-user-static gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    wheels --no-deps torch==2.10.0  # below our floor, but this Arm wheel needs no CUDA
    wheels pytest sympy networkx numpy tiktoken tqdm safetensors huggingface_hub jinja2
    touch "$home/ready"
fi

tools=$home/amd64/usr
export CC="env LD_LIBRARY_PATH=$tools/lib/x86_64-linux-gnu $tools/bin/aarch64-linux-gnu-gcc --sysroot=$home/amd64"
export PYTHONPATH="$home/wheels"
unset PYTHONDONTWRITEBYTECODE
exec "$tools/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$home/arm64" "$home/arm64/usr/bin/python3.11" \
    -m pytest tests/test_packing.py tests/test_cpu.py tests/test_round.py \
    -k '(random_shapes or finds_the_nodes or widened) and [4 or bit_for_bit or wild_weight or do_not_depend or tight' "$@"
