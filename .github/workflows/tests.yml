name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # every Monday, for zarr's pre-releases
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  AWS_EC2_METADATA_DISABLED: "true"

jobs:
  ci:
    name: Lint, types, docs, and the oldest and newest zarr
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.13
      - run: .ci/run

  platforms:
    name: Python ${{ matrix.python }} on ${{ matrix.os }}
    if: github.event_name != 'schedule'
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.12", "3.13", "3.14", "3.14t"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # zfpy has no wheels for free-threaded Python, and building it needs the zfp library.
      - if: matrix.python == '3.14t' && runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes libzfp-dev
      - if: matrix.python == '3.14t' && runner.os == 'macOS'
        run: |
          brew install zfp
          echo "LIBRARY_PATH=$(brew --prefix)/lib" >> "$GITHUB_ENV"
      - if: matrix.python == '3.14t' && runner.os == 'Windows'
        shell: bash
        run: |
          vcpkg install zfp:x64-windows-static-md
          echo "LINK=/LIBPATH:$VCPKG_INSTALLATION_ROOT/installed/x64-windows-static-md/lib" >> "$GITHUB_ENV"
      - run: python -m pip install ".[test]"
      # Importing zfpy would switch the GIL back on.
      - if: matrix.python == '3.14t'
        shell: bash
        run: echo "PYTHON_GIL=0" >> "$GITHUB_ENV"
      - run: pytest --slow

  zarr-pre-release:
    name: zarr's latest pre-release
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install ".[test]"
      - run: python -m pip install --upgrade --pre zarr
      - run: pytest --slow
      - run: python -m pip install pytest-asyncio
      - run: .ci/zarr-suite "$(command -v python)"
