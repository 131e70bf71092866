# This package uses private parts of Dask, which any release may change.
name: newest Dask

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        target: [test-quick, test-long]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Pinned, so that a release that cannot be installed, as when it needs a newer Python, fails
      # the run. An installer would silently take an older one.
      - name: Pin the newest dask and distributed
        shell: bash
        run: |
          for name in dask distributed; do
            python -m pip index versions --ignore-requires-python "$name" |
              sed -nE '1s/^(.*) \((.*)\)$/\1==\2/p' | grep '=='
          done | tee containers/software/newest.txt
          echo "PIP_CONSTRAINT=$PWD/containers/software/newest.txt" >>"$GITHUB_ENV"
      # Ubuntu keeps ordinary users from the namespaces that Apptainer runs in.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}
