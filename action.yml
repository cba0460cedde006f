name: edgeyard check
description: Fail when a model has become slower than a pinned baseline, allowing for noise.
branding:
  icon: clock
  color: blue

inputs:
  baseline:
    description: >-
      A commit's full SHA, or the path of a committed file from `edgeyard bench --json`. A branch or
      a tag is refused, since many small slowdowns would then pass one by one.
    required: true
  export:
    description: >-
      A bash command that writes a bundle to "$BUNDLE". It runs in the workspace, and in a checkout
      of the baseline's commit.
    required: true
  margin:
    description: How much slower the candidate may be.
    default: 5%
  host:
    description: USER@BOARD, to time both sides on a board over SSH.
    default: ""
  options:
    description: More options for `edgeyard check`, split at spaces and never read by a shell.
    default: ""
  attempts:
    description: How many times to run, from 1 to 9, while the verdict is inconclusive.
    default: "2"
  inconclusive:
    description: What a verdict that stays inconclusive does to the job, `fail` or `pass`.
    default: fail
  extras:
    description: The extras to install this version of edgeyard with. Empty to install nothing.
    default: export

outputs:
  verdict:
    description: pass, regression or inconclusive.
    value: ${{ steps.check.outputs.verdict }}
  results:
    description: The folder that holds check.json, check.md and check.xml.
    value: ${{ steps.check.outputs.results }}

runs:
  using: composite
  steps:
    - if: inputs.extras != ''
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install --quiet "${GITHUB_ACTION_PATH}[${EXTRAS}]"

    - id: check
      shell: bash
      env:
        BASELINE: ${{ inputs.baseline }}
        EXPORT: ${{ inputs.export }}
        MARGIN: ${{ inputs.margin }}
        BOARD: ${{ inputs.host }}
        OPTIONS: ${{ inputs.options }}
        ATTEMPTS: ${{ inputs.attempts }}
        INCONCLUSIVE: ${{ inputs.inconclusive }}
      run: |
        refuse() { echo "::error::$1"; exit 2; }
        export_to() { BUNDLE=$1 bash -eo pipefail -c "$EXPORT"; }
        [[ $ATTEMPTS =~ ^[1-9]$ ]] || refuse "Give attempts from 1 to 9."
        [[ $INCONCLUSIVE =~ ^(fail|pass)$ ]] || refuse "Give inconclusive as fail or pass."
        [[ -n $EXPORT ]] || refuse "Give export the command that writes your bundle."

        work=$(mktemp -d "$RUNNER_TEMP/edgeyard.XXXXXX")
        results=$work/results
        if [[ $BASELINE =~ ^([0-9a-f]{40}|[0-9a-f]{64})$ ]]; then
          git fetch --quiet --no-tags origin "$BASELINE"
          git worktree add --quiet --detach "$work/pinned" "$BASELINE"
          trap 'git worktree remove --force "$work/pinned"' EXIT
          baseline=$work/baseline-${BASELINE:0:7}
          (cd "$work/pinned" && export_to "$baseline")
        elif [[ -f $BASELINE ]]; then
          baseline=$(realpath -- "$BASELINE")
        else
          refuse "Pin the baseline: give a commit's full SHA, or a file from edgeyard bench --json."
        fi
        export_to "$work/candidate"

        read -ra options <<< "${OPTIONS//$'\n'/ }"
        for ((attempt = 1; attempt <= ATTEMPTS; attempt++)); do
          rm -rf "$results"
          status=0
          edgeyard check "$baseline" "$work/candidate" "--margin=$MARGIN" \
            ${BOARD:+"--host=$BOARD"} "${options[@]}" --json "$results/check.json" \
            --markdown "$results/check.md" --junit "$results/check.xml" || status=$?
          [[ -f $results/check.md ]] || exit $((status ? status : 2))
          cat "$results/check.md" >> "$GITHUB_STEP_SUMMARY"
          ((status == 3)) || break
        done

        verdicts=([0]=pass [1]=regression [3]=inconclusive)
        printf 'verdict=%s\nresults=%s\n' "${verdicts[status]}" "$results" >> "$GITHUB_OUTPUT"
        if ((status == 3)) && [[ $INCONCLUSIVE == pass ]]; then
          echo "::warning::The latency check stayed inconclusive, and is let through."
          exit 0
        fi
        exit "$status"
