name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # The CPU's part that needs neither PyTorch nor an OpenCL driver.
  cpu:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest, ubuntu-24.04-arm]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - run: git config --global core.autocrlf false # the fixtures have checksums
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --editable . pytest "gguf==0.19.*"
      - run: python -m graphc diff --device cpu
      - run: python -m pytest "@tests/portable.txt" tests/tensors/test_blocks.py tests/numerics/test_values.py
      - if: runner.os == 'Windows'
        run: python -m pytest tests/system/on_windows.py
