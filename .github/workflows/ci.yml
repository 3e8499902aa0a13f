# This runs the lint and the tests, with real weights, containers and a Kubernetes control plane.
#
# It SKIPS every test that needs the third-party files of TOOLKIT_TEST_DATA, which are not in the
# repository: accuracy on real data sets, comparisons with transformers on such data, published ONNX
# files, awkward images, captures of real CPUs, and the files that earlier releases stored. It also
# skips tests that need another kind of CPU than the runner's. pytest lists each skip in the log.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: Lint and tests, except those on third-party data
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # .ci/services installs actionlint, buildx, etcd and Kubernetes with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Say what is skipped
        run: >-
          echo "::notice title=Skipped tests::Tests that need the third-party files of
          TOOLKIT_TEST_DATA (data sets, published models, CPU captures and files from earlier
          releases) do not run here. See docs/contributing.md."
      - run: .ci/run
