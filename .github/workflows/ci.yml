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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.13
            3.11
      - run: .ci/run
        env:
          REQUIRE_COMPILER: "1"

  docker:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build -f docker/Dockerfile --target cpu -t paxml-exps .
      - run: >-
          docker run --rm --init paxml-exps
          run C4SpmdGpt3Tiny --data demo --job-dir runs/demo --steps 5
