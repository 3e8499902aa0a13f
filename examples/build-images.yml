# Builds one int8 image for each CPU target, and publishes those that keep their accuracy.
#
# Copy this file to .github/workflows/ and set these repository variables:
#   TOOLKIT_GIT_URL  toolkit's git URL, best pinned: https://HOST/OWNER/toolkit.git@COMMIT
#   MODEL            a zoo name, a path in this repository or a Hugging Face id
#   DATA             the path of labelled data in this repository
#   REGISTRY         the image registry's host name
#   IMAGE            the image's name in that registry, such as team/classifier
# and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Build images

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  image:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The gate runs on the runner's CPU, and int8 results can differ between CPUs.
        # Name a self-hosted runner here to gate on the target itself.
        include:
          - {target: zen3, runner: ubuntu-24.04}
          - {target: zen4, runner: ubuntu-24.04}
          - {target: sapphirerapids, runner: ubuntu-24.04}
          - {target: neoverse_v1, runner: ubuntu-24.04-arm}
    env:
      MODEL: ${{ vars.MODEL }}
      TARGET: ${{ matrix.target }}
      REF: ${{ vars.REGISTRY }}/${{ vars.IMAGE }}:${{ github.sha }}-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # By URL: toolkit is on no package index, so a name would install someone else's package.
      - name: Install toolkit
        env:
          TOOLKIT_GIT_URL: ${{ vars.TOOLKIT_GIT_URL }}
        run: python -m pip install "git+${TOOLKIT_GIT_URL:?set this repository variable}"

      - name: Quantize for the target
        run: toolkit get model "$MODEL" --variant int8 --target "$TARGET" --output bundle

      - name: Gate on accuracy
        env:
          DATA: ${{ vars.DATA }}
        run: toolkit eval bundle --baseline "$MODEL" --data "$DATA" --max-drop 1 --container

      # The Bundle that was last published is the one to keep up with.
      - name: Fetch the last Bundle
        uses: actions/cache/restore@v4
        with:
          path: published
          key: bundle-${{ matrix.target }}-${{ github.sha }}
          restore-keys: bundle-${{ matrix.target }}-

      - name: Gate on regressions
        if: hashFiles('published/bundle.json') != ''
        env:
          DATA: ${{ vars.DATA }}
        run: toolkit compare published bundle --data "$DATA" --max-slowdown 5 --max-drop 0.5

      - name: Summarize
        run: |
          toolkit bench bundle --json > bench.json
          toolkit report bench.json >> "$GITHUB_STEP_SUMMARY"

      - name: Build
        if: github.event_name == 'pull_request'
        run: toolkit build bundle --target "$TARGET" --tag "$REF"

      - name: Log in
        if: github.event_name != 'pull_request'
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printf '%s' "$REGISTRY_PASSWORD" |
            docker login --username "$REGISTRY_USER" --password-stdin "${REGISTRY:?}"

      - name: Build and push
        if: github.event_name != 'pull_request'
        run: toolkit build bundle --target "$TARGET" --tag "$REF" --push && rm -rf published && mv bundle published

      - name: Keep the Bundle
        if: github.event_name != 'pull_request'
        uses: actions/cache/save@v4
        with:
          path: published
          key: bundle-${{ matrix.target }}-${{ github.sha }}
