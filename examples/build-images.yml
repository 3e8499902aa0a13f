# Makes a project's locked Bundles, gates them, and publishes one image for all its targets.
#
# Run `toolkit apply` on your own machine, and commit toolkit.toml and toolkit.lock. The project
# needs `targets` and an [image] table, and each model's data must be in the repository.
#
# Copy this file to .github/workflows/ and set these repository variables:
#   TOOLKIT_GIT_URL  toolkit's git URL, best pinned: https://HOST/OWNER/toolkit.git@COMMIT
#   REGISTRY         the image registry's host name
#   IMAGE            the image's name in that registry, such as team/models
# and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
#
# Every baseline comes from the repository and none from a cache, so none can go missing.
name: Build images

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    # Only a shell that is named here stops at a failure inside a pipe.
    shell: bash

jobs:
  image:
    # The gate fails on a CPU that cannot run one of the Bundles, such as one without VNNI for
    # 8-bit weights. Name a runner that has the features of the machine that wrote the lock.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      REF: ${{ vars.REGISTRY }}/${{ vars.IMAGE }}:${{ github.sha }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # By URL: toolkit is on no package index, so a name would install someone else's package.
      - name: Install toolkit with the locked packages
        env:
          TOOLKIT_GIT_URL: ${{ vars.TOOLKIT_GIT_URL }}
        run: |
          jq -r '.packages | to_entries[] | "\(.key)==\(.value)"' toolkit.lock > "$RUNNER_TEMP/pins.txt"
          python -m pip install --constraint "$RUNNER_TEMP/pins.txt" \
            "git+${TOOLKIT_GIT_URL:?set this repository variable}"

      # This fails if the lock is missing or out of date, if a Bundle loses more than its budget,
      # or if the loss of a changed model cannot be measured.
      - name: Gate on accuracy
        run: |
          toolkit apply --locked --require-gate --no-image --json > "$RUNNER_TEMP/new.json"
          jq -r '.models[] | .name as $name | .bundles[]
            | "- \($name), \(.variant) on \(.backend): \(.gate), with a drop of \(.accuracy.drop // 0). \(.notes | join(" "))"' \
            "$RUNNER_TEMP/new.json" >> "$GITHUB_STEP_SUMMARY"

      # The Bundles of the commit before are made again from its lock. If your data needs options,
      # such as --text-column, add them to `toolkit compare`.
      - name: Gate on regressions
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.before || 'HEAD^' }}
        run: |
          skipped() { echo "::warning::$1"; echo "- $1" >> "$GITHUB_STEP_SUMMARY"; }
          git worktree add --detach "$RUNNER_TEMP/base" "$BASE"
          if [ ! -e "$RUNNER_TEMP/base/toolkit.lock" ]; then
            skipped "The commit before has no toolkit.lock, so nothing is compared with it."
            exit 0
          fi
          toolkit apply "$RUNNER_TEMP/base" --locked --no-image --json > "$RUNNER_TEMP/old.json"
          bundle_of() {
            jq -r --arg name "$1" \
              'first(.models[] | select(.name == $name) | .bundles[] | select(.runs_here).path)' \
              "$RUNNER_TEMP/$2.json"
          }
          names=$(jq -r '.models[].name' "$RUNNER_TEMP/new.json")
          for name in $names; do
            old=$(bundle_of "$name" old)
            new=$(bundle_of "$name" new)
            data=$(jq -r --arg name "$name" '.models[$name].settings.data // ""' toolkit.lock)
            if [ -z "$old" ]; then
              skipped "The commit before has no $name that runs here, so it is not compared."
            elif [ "$old" != "$new" ]; then
              toolkit compare "$old" "$new" ${data:+--data "$data"} \
                --max-slowdown 5 --max-drop 0.5 --trust-pickle --trust-code
            fi
          done

      - name: Build
        if: github.event_name == 'pull_request'
        run: toolkit apply --locked --tag "$REF"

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
        run: toolkit apply --locked --tag "$REF" --push
