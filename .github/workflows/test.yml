name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: sudo .ci/run

  # What a new user does, and then the tests that need no Linux, on the engine that they got.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    defaults:
      run: { shell: bash }
    steps:
      - uses: actions/checkout@v6
      - if: runner.os == 'Windows'
        name: Install
        shell: powershell
        run: |
          .\install.ps1
          Add-Content $env:GITHUB_PATH "$env:LOCALAPPDATA\Programs\Potluck\venv\Scripts"
      - if: runner.os != 'Windows'
        name: Install
        run: |
          sh install.sh
          echo "$HOME/.local/share/potluck-app/venv/bin" >> "$GITHUB_PATH"
      - run: potluck doctor --report
      - run: potluck demo
      - name: Add the tests' packages, and llama-cpp-python's binding without its libraries
        env: { CMAKE_ARGS: -DLLAMA_BUILD=OFF }
        run: |
          libraries=$(potluck engine --json | jq -r .folder)
          echo "LLAMA_CPP_LIB_PATH=$libraries" >> "$GITHUB_ENV"
          python -m pip install '.[test]'
      - run: >-
          python -m pytest -n 2 -m "not sweep and not platforms"
          tests/process tests/mesh tests/models/store tests/engine/test_stage.py
          tests/product/test_chat_api.py tests/product/test_recovery.py
