name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { env: lint, python: "3.11" }
          - { env: types, python: "3.11" }
          - { env: py311, python: "3.11" }
          - { env: py312, python: "3.12" }
          - { env: py313, python: "3.13" }
          - { env: browser, python: "3.11" }
          - { env: cupy, python: "3.11" }
          - { env: mpi, python: "3.11" }
          - { env: paddle, python: "3.11" }
          - { env: torch, python: "3.11" }
          - { env: lightning, python: "3.11" }
          - { env: transformers, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq strace g++
      - run: pip install tox
      - run: tox -e ${{ matrix.env }} --skip-missing-interpreters false
