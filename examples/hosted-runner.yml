# For .github/workflows/. Both bundles are timed in turns on the same hosted runner, so it does not
# matter that the next job gets another machine.
name: Latency
on: pull_request
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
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
          export: edgeyard export model.py:build --weights weights.pth --input image:1x3x224x224 -o "$BUNDLE"
          options: --threads 2
      - if: ${{ !cancelled() && steps.latency.outputs.results }}
        uses: actions/upload-artifact@v4
        with:
          name: latency
          path: ${{ steps.latency.outputs.results }}
