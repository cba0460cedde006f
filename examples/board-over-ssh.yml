# For .github/workflows/. The runner exports both bundles, and a Jetson that it can reach times them.
name: Latency on the board
# Not on pull requests: a fork's code must not reach your runner or your board.
on:
  push:
  workflow_dispatch:
permissions:
  contents: read
# Two jobs on one board would slow each other.
concurrency: board
jobs:
  check:
    # Its user logs in to the board with a key, and has the board in its known_hosts.
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: latency
        # Name the repository that you get edgeyard from, at a commit.
        uses: OWNER/edgeyard@COMMIT
        with:
          # Your own commit's full SHA. Move it only in a pull request that accepts the new speed.
          baseline: PINNED_COMMIT
          export: edgeyard export ewasr_resnet18_imu --weights weights.pth --target tensorrt -o "$BUNDLE"
          host: ${{ vars.BOARD }}
          options: --max-p99-ms 33 --max-joules 0.5
      - if: ${{ !cancelled() && steps.latency.outputs.results }}
        uses: actions/upload-artifact@v4
        with:
          name: latency
          path: ${{ steps.latency.outputs.results }}
