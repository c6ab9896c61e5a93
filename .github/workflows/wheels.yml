# Builds and checks the wheels. For a published release, it also uploads them to PyPI, where this
# file and the environment `pypi` must be registered as the project's trusted publisher.
name: Wheels

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.10", "3.11", "3.12"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/build-wheels ${{ matrix.python }}
      - run: scripts/check-install python dist/*.whl
      - name: Keep one of the sdists, which are all alike
        if: strategy.job-index != 0
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.runner }}-${{ matrix.python }}
          path: dist
          if-no-files-found: error

  publish:
    if: github.event_name == 'release'
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
