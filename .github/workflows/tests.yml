name: Tests

on:
  push:
    branches: [main]
  pull_request:
  # ComfyUI changes when Kiln does not. On Linux, this run has the slow tests too.
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  newest-comfyui:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-latest, python: "3.13" }
          - { os: windows-latest, python: "3.13" }
    env:
      COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
    steps:
      - uses: actions/checkout@v5
        with:
          path: kiln
          persist-credentials: false

      - uses: actions/checkout@v5
        with:
          repository: comfyanonymous/ComfyUI
          path: ComfyUI
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}

      - name: Check style and types, and test
        if: runner.os == 'Linux'
        working-directory: kiln
        run: python scripts/test.py ${{ github.event_name == 'schedule' && '--slow' || '' }}

      - name: Check style and types, and test, with MSVC on the path
        if: runner.os == 'Windows'
        working-directory: kiln
        shell: cmd
        run: |
          set "VSWHERE=%ProgramFiles(x86)%\Microsoft Visual Studio\Installer\vswhere.exe"
          for /f "usebackq delims=" %%i in (`"%VSWHERE%" -latest -products * -property installationPath`) do set "STUDIO=%%i"
          call "%STUDIO%\VC\Auxiliary\Build\vcvars64.bat" || exit /b 1
          python scripts\test.py

  # The jobs above use the pinned torch. Its private parts change with every release.
  other-torch:
    name: torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.8", newest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Test what touches torch's private parts
        run: python scripts/test.py --torch ${{ matrix.torch }} -m torch_internals
