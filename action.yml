name: devsan
description: Install a released devsan, and check a command's use of GPU memory with it.
inputs:
  run:
    description: Shell commands to run under `devsan run`. With none, devsan is only put on the PATH.
    default: ""
  flags:
    description: Flags of `devsan run`, as a shell would read them.
    default: ""
  version:
    description: The release to install. The default is that of this action.
    default: ""
  repository:
    description: The repository that has the release, as OWNER/NAME. The default is that of this action.
    default: ""
runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/.ci/install" "$GITHUB_SERVER_URL/$REPOSITORY" "$VERSION" "$RUNNER_TEMP/devsan" >>"$GITHUB_PATH"'
      env:
        REPOSITORY: ${{ inputs.repository || github.action_repository }}
        VERSION: ${{ inputs.version }}
    - if: inputs.run != ''
      shell: bash
      run: eval "devsan run ${DEVSAN_ACTION_FLAGS//$'\n'/ }" '-- bash -eo pipefail -c "$DEVSAN_ACTION_RUN"'
      env:
        DEVSAN_ACTION_RUN: ${{ inputs.run }}
        DEVSAN_ACTION_FLAGS: ${{ inputs.flags }}
