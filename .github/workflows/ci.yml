name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# GitHub sets CI, so the tests pass --require-all to the suite, and fail where a program or framework is missing.
jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        env:
          - lint
          - types
          - tests
          - py311
          - py312
          - py313
          - py314
          - cupy
          - mpi
          - paddle
          - torch
          - fsdp
          - deepspeed
          - lightning
          - ignite
          - transformers
          - accelerate
          - ppe
          - mmengine
          - datasets
          - litdata
          - keras
          - orbax
          - s3
          - seaweedfs
          - audit
          - generated
          - install
          - history
          - soak
        include:
          - { env: py312, python: "3.12" }
          - { env: py313, python: "3.13" }
          - { env: py314, python: "3.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python || '3.11' }}
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq strace g++
      - name: Allow the user namespace that gives ranks a private network
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install SeaweedFS from conda-forge
        if: matrix.env == 'seaweedfs'
        run: |
          "$CONDA/bin/conda" create -qy -p "$RUNNER_TEMP/weed" --override-channels -c conda-forge seaweedfs=4.18
          echo "$RUNNER_TEMP/weed/bin" >> "$GITHUB_PATH"
      - run: pip install tox
      - run: tox -e ${{ matrix.env }} --skip-missing-interpreters false
      - uses: actions/upload-artifact@v4
        # These grade the reference too, and the page takes its report from mpi.
        if: matrix.env != 'tests' && !startsWith(matrix.env, 'py3')
        with:
          name: reports-${{ matrix.env }}
          path: build/reports/*.json
          if-no-files-found: ignore

  page:
    needs: tox
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: reports-*
          path: build/reports
          merge-multiple: true
      - run: pip install tox
      - run: tox -e page
      - uses: actions/upload-artifact@v4
        with:
          name: matrix
          path: build/matrix.html
