name: edgeyard check
description: Fail when a model has become slower than a pinned baseline, allowing for noise.
branding:
  icon: clock
  color: blue

inputs:
  baseline:
    description: >-
      A commit's full SHA, or the path of a committed file from `edgeyard bench --json`. For a
      `config` with several bundles, a folder with such a file NAME.json for each. A branch or a tag
      is refused, since many small slowdowns would then pass one by one.
    required: true
  export:
    description: >-
      A bash command that writes a bundle to "$BUNDLE". It runs in the workspace, and in a checkout
      of the baseline's commit. Give either this or `config`.
    default: ""
  config:
    description: >-
      A project file, like edgeyard.yaml, by its path in the repository. Each of its bundles is
      checked against the baseline's bundle of the same name.
    default: ""
  bundles:
    description: The bundles of `config` that this job can run, with spaces between. Empty for all.
    default: ""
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
    description: pass, regression or inconclusive. With several bundles, the worst of theirs.
    value: ${{ steps.check.outputs.verdict }}
  results:
    description: The folder that holds check.json, check.md and check.xml, under NAME/ for a named bundle.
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
        CONFIG: ${{ inputs.config }}
        BUNDLES: ${{ inputs.bundles }}
        MARGIN: ${{ inputs.margin }}
        BOARD: ${{ inputs.host }}
        OPTIONS: ${{ inputs.options }}
        ATTEMPTS: ${{ inputs.attempts }}
        INCONCLUSIVE: ${{ inputs.inconclusive }}
      run: |
        refuse() { echo "::error::$1"; exit 2; }
        export_to() {
          if [[ -n $CONFIG ]]; then
            edgeyard export "--config=$CONFIG" "${bundles[@]/#/--bundle=}" -o "$1"
          else
            BUNDLE=$1 bash -eo pipefail -c "$EXPORT"
          fi
        }
        # Takes the baseline, the candidate and a folder for the results. Sets $status.
        check() {
          for ((attempt = 1; attempt <= ATTEMPTS; attempt++)); do
            rm -rf "$3"
            status=0
            edgeyard check "$1" "$2" "--margin=$MARGIN" ${BOARD:+"--host=$BOARD"} "${options[@]}" \
              --json "$3/check.json" --markdown "$3/check.md" --junit "$3/check.xml" || status=$?
            [[ -f $3/check.md ]] || { status=2; break; }
            cat "$3/check.md" >> "$GITHUB_STEP_SUMMARY"
            ((status == 3)) || break
          done
        }
        [[ $ATTEMPTS =~ ^[1-9]$ ]] || refuse "Give attempts from 1 to 9."
        [[ $INCONCLUSIVE =~ ^(fail|pass)$ ]] || refuse "Give inconclusive as fail or pass."
        [[ ${EXPORT:+x}${CONFIG:+x} == x ]] ||
          refuse "Give either export, the command that writes your bundle, or config, a project file."
        [[ $CONFIG != /* ]] || refuse "Give config as a path in the repository, like edgeyard.yaml."
        read -ra bundles <<< "${BUNDLES//$'\n'/ }"
        read -ra options <<< "${OPTIONS//$'\n'/ }"

        work=$(mktemp -d "$RUNNER_TEMP/edgeyard.XXXXXX")
        results=$work/results
        if [[ $BASELINE =~ ^([0-9a-f]{40}|[0-9a-f]{64})$ ]]; then
          git fetch --quiet --no-tags origin "$BASELINE"
          git worktree add --quiet --detach "$work/pinned" "$BASELINE"
          trap 'git worktree remove --force "$work/pinned"' EXIT
          baseline=$work/baseline-${BASELINE:0:7}
          (cd "$work/pinned" && export_to "$baseline")
        elif [[ -f $BASELINE || (-n $CONFIG && -d $BASELINE) ]]; then
          baseline=$(realpath -- "$BASELINE")
        else
          refuse "Pin the baseline: give a commit's full SHA, or a file from edgeyard bench --json."
        fi
        export_to "$work/candidate"

        statuses=
        if [[ -z $CONFIG || -f $work/candidate/manifest.json ]]; then
          check "$baseline" "$work/candidate" "$results"
          statuses=$status
        else
          for candidate in "$work"/candidate/*; do
            name=${candidate##*/}
            echo "## $name" >> "$GITHUB_STEP_SUMMARY"
            before=$baseline/$name
            [[ -d $before ]] || before+=.json
            if [[ -e $before ]]; then
              check "$before" "$candidate" "$results/$name"
            else
              echo "::error::The baseline has no bundle $name. Move it to one that has."
              status=2
            fi
            statuses+=$status
          done
        fi

        for status in 1 2 3 0; do [[ $statuses != *$status* ]] || break; done
        ((status != 2)) || exit 2
        verdicts=([0]=pass [1]=regression [3]=inconclusive)
        printf 'verdict=%s\nresults=%s\n' "${verdicts[status]}" "$results" >> "$GITHUB_OUTPUT"
        if ((status == 3)) && [[ $INCONCLUSIVE == pass ]]; then
          echo "::warning::The latency check stayed inconclusive, and is let through."
          exit 0
        fi
        exit "$status"
