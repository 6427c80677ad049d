name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1" # PyPI's torch takes gigabytes, and the runner's disk is small
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # 3.12 builds the wheel and 3.13 runs it. The last is python3, which runs the whole suite.
          python-version: |
            3.13
            3.12
            3.11
      - name: Install nvcc
        run: |
          pip install --target "$RUNNER_TEMP/cuda" 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2'
          cd "$RUNNER_TEMP/cuda/nvidia/cu13"
          # Wheels hold no links, and nvcc and CMake look for these two.
          ln -s lib lib64
          ln -s libcudart.so.13 lib/libcudart.so
          echo "CUDA_HOME=$PWD" >> "$GITHUB_ENV"
      - run: .ci/run
