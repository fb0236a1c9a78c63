#!/bin/sh
# Sets up .venv beside this file, if need be, and then:
#
#   ./run.sh sample [sample.py's flags]   answers a prompt, with no training
#   ./run.sh demo [train.py's flags]      trains a DFlare drafter, and samples with it
#   ./run.sh test [pytest's flags]        runs the tests, in two processes
#   ./run.sh arm [pytest's flags]         runs the tests of the C on an emulated arm64
#   ./run.sh bench [heading]              measures docs/benchmarks.md anew, or one section of it
#   ./run.sh seal                         declares the source released, once the C matches it
#   ./run.sh tools                        only installs the test, lint and build tools
#
# PYTHON names the interpreter (3.11 or later). TORCH names the torch to install, by default the
# one that the figures in docs/ were measured with.
set -eu
cd "$(dirname "$0")"

python=${PYTHON:-python3}
find_venv() { venv=.venv/bin/python; [ ! -d .venv/Scripts ] || venv=.venv/Scripts/python; }
find_venv

install() {  # where venv cannot make a pip, as on Colab, the system's installs into it
    if "$venv" -m pip --version > /dev/null 2>&1; then
        "$venv" -m pip install --quiet --disable-pip-version-check "$@"
    elif "$python" -m pip --version > /dev/null 2>&1; then
        "$python" -m pip --python "$venv" install --quiet --disable-pip-version-check "$@"
    else
        echo "error: $python has no pip. Install it, or name another Python in PYTHON." >&2
        exit 1
    fi
}

set_up() {  # $1 is "run" or "dev"
    cmp -s pyproject.toml ".venv/installed-$1" && return
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: this needs Python 3.11 or later. Name one in PYTHON." >&2
        exit 1
    fi
    echo "installing packages into .venv" >&2
    [ -x "$venv" ] || "$python" -m venv .venv > /dev/null 2>&1 || "$python" -m venv --without-pip .venv
    find_venv
    install "${TORCH:-torch==2.13.0}"
    "$venv" - "$1" > .venv/requirements.txt <<'END'
import sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *project["optional-dependencies"].get(sys.argv[1], []), sep="\n")
END
    install -r .venv/requirements.txt
    # Test oracles: the authors' DFlash, and another EAGLE-3. Their requirements are not needed.
    [ "$1" = run ] || install --no-deps dflash==0.1.0 angelslim==0.5.0
    cp pyproject.toml ".venv/installed-$1"
}

prompt="Write a Python function that checks whether a number is prime."
what=${1:-}
[ $# -eq 0 ] || shift
case $what in
sample)
    set_up run
    [ $# -gt 0 ] || set -- --prompt "$prompt"
    "$venv" sample.py "$@"
    ;;
demo)
    set_up run
    [ ! -d out/dflare ] || set -- --resume "$@"
    "$venv" train.py --drafter dflare "$@"
    "$venv" sample.py --prompt "$prompt"
    ;;
test)
    set_up dev
    unset PYTHONDONTWRITEBYTECODE  # or else each of the many processes compiles the source again
    "$venv" -m pytest -n 2 --dist worksteal "$@"
    ;;
arm)
    set_up run
    sh tests/arm.sh "$venv" "$@"
    ;;
bench)  # the page is the script. It runs aside, where no drafter of the user's is in the way.
    set_up dev
    root=$PWD
    mkdir -p .venv/benchmarks
    cd .venv/benchmarks
    rm -rf out ./*.jsonl
    ln -sf "$root"/*.py .
    for init in "$root"/*/__init__.py; do ln -sf "${init%/*}" .; done
    # The sh blocks of the set-up and of the chosen sections. Each one's records are kept at once.
    awk -v heading="${1:-}" '
        /^## / { chosen = /Set-up/ || index($0, " " heading); found += chosen && !/Set-up/ }
        /^```$/ && inside { inside = 0; print "find . -maxdepth 1 -name \\*.jsonl -exec mv {} \"$1\" \\;" }
        inside
        /^```sh$/ { inside = chosen }
        END { exit !found }' "$root/docs/benchmarks.md" > page.sh || {
        echo "error: docs/benchmarks.md has no section $1. Give the start of a heading." >&2
        exit 2
    }
    PATH=$root/.venv/bin:$PATH sh -eux page.sh "$root/docs/runs" || failed=$?
    cd "$root"
    "$venv" -m lab.tables
    "$venv" -m lab.figures
    exit "${failed:-0}"
    ;;
seal)
    [ -x "$venv" ] || set_up run
    "$venv" -m support.release
    ;;
tools)
    set_up dev
    ;;
*)
    echo "error: say what to run: ./run.sh sample, demo, test, arm, bench or seal" >&2
    exit 2
    ;;
esac
