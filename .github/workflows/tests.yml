name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - if: runner.os != 'Windows'
        run: make test
      - if: runner.os == 'Windows' # which has no make
        shell: bash
        env:
          OMP_WAIT_POLICY: passive
        run: |
          python -m pip install --requirement requirements-dev.txt --editable .
          python -m playwright install chromium
          python -m pytest -q -n 2 --dist worksteal
