name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --upgrade "pip>=25.1"
      - run: python .ci/install_torch.py auto
      - name: Run the demo from a plain install, outside the checkout
        env:
          HF_HUB_OFFLINE: "1"
        run: |
          python -m pip install .
          cd "$RUNNER_TEMP"
          onelook demo
      - name: Install the test tools
        run: python -m pip install --editable ".[browser,eval,mcp,parity,plot,train]" --group dev
      - run: python -m pytest
