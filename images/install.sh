#!/bin/sh
# Builds the trainer's environment with uv. Usage: install.sh cpu|cuda
set -eu

# A company's certificates, index and wheels. Mounted for the build, so never in the image.
if [ -f /run/coach-build/env ]; then . /run/coach-build/env; fi

# Only `capture` needs a compiler, and training goes on without it.
if ! command -v g++ >/dev/null; then
    { apt-get update -qq && apt-get install -y -qq --no-install-recommends g++; } ||
        echo "Could not install g++, so this image cannot capture steps."
    rm -rf /var/lib/apt/lists/*
fi

python3 -m venv /tmp/uv
/tmp/uv/bin/pip install --quiet --no-cache-dir uv==0.13.15
/tmp/uv/bin/uv venv --no-cache --python python3 /opt/coach/venv
install() {
    /tmp/uv/bin/uv pip install --python /opt/coach/venv --no-cache --no-deps --compile-bytecode "$@"
}

torch="torch==2.13.0+cpu"
if [ "$1" = cpu ]; then
    install --requirements /opt/coach/setup/cpu.txt
    # PyPI's Linux build brings gigabytes of CUDA libraries. Take a local wheel, or PyTorch's own.
    install --no-index "$torch" 2>/dev/null ||
        install --default-index https://download.pytorch.org/whl/cpu "$torch"
else
    # A local wheel of the CPU build would meet the pin too, and be preferred.
    install --requirements /opt/coach/setup/cuda.txt "torch!=${torch#*==}"
    /opt/coach/venv/bin/python -c 'import torch; assert torch.version.cuda, torch.__version__'
fi
rm -rf /tmp/uv
