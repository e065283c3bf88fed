name: Tests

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
        include:
          - { os: ubuntu-latest, python: "3.11", pins: "torch==2.9.* transformers==5.17.*" }
          - { os: ubuntu-latest, python: "3.13", pins: "" }
          - { os: macos-latest, python: "3.12", pins: "" }
          - { os: windows-latest, python: "3.12", pins: "" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -e ".[test]" ${{ matrix.pins }}
      - run: python -m pytest -n auto -m ""

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[test,lint]"
      - run: ruff check . && ruff format --check . && mypy && lint-imports
