# A tag such as v0.2.0 publishes the install scripts, Potluck's wheel and every portable engine.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch: # Builds everything, and publishes nothing.

permissions:
  contents: read

jobs:
  # In a container with an old glibc, so that the engines run on every current distribution.
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64, backend: cpu }
          - { runner: ubuntu-24.04, arch: x86_64, backend: vulkan }
          - { runner: ubuntu-24.04, arch: x86_64, backend: cuda }
          - { runner: ubuntu-24.04-arm, arch: aarch64, backend: cpu }
          - { runner: ubuntu-24.04-arm, arch: aarch64, backend: vulkan }
    runs-on: ${{ matrix.runner }}
    container: quay.io/pypa/manylinux_2_28_${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
      - name: Install CMake and Ninja
        run: |
          /opt/python/cp312-cp312/bin/python -m venv /opt/tools
          /opt/tools/bin/pip install cmake ninja
          echo /opt/tools/bin >> "$GITHUB_PATH"
      - if: matrix.backend == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vulkan
          create-args: shaderc=2025.5 glslang=16.1 libvulkan-headers libvulkan-loader spirv-headers
      - if: matrix.backend == 'vulkan'
        run: echo "VULKAN_SDK=$MAMBA_ROOT_PREFIX/envs/vulkan" >> "$GITHUB_ENV"
      - if: matrix.backend == 'cuda'
        name: Install the CUDA toolkit
        run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-{nvcc,cudart-devel,driver-devel,nvml-devel}-12-8 libcublas-devel-12-8
          echo /usr/local/cuda-12.8/bin >> "$GITHUB_PATH"
      - run: python deploy/engine/build.py ${{ matrix.backend }} --out dist
      - uses: actions/upload-artifact@v7
        with:
          name: linux-${{ matrix.arch }}-${{ matrix.backend }}
          path: dist/*.whl

  rocm:
    runs-on: ubuntu-24.04
    container: rocm/dev-ubuntu-24.04:7.2
    steps:
      - uses: actions/checkout@v6
      - name: Install the build's tools
        run: |
          apt-get update
          apt-get install -y cmake g++ ninja-build python3-pip python3-venv hipblas-dev rocblas-dev
      - run: HIPCXX="$(hipconfig -l)/clang" python3 deploy/engine/build.py rocm --out dist
      - uses: actions/upload-artifact@v7
        with:
          name: linux-x86_64-rocm
          path: dist/*.whl

  windows:
    strategy:
      fail-fast: false
      matrix:
        backend: [cpu, vulkan, cuda]
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - uses: ilammy/msvc-dev-cmd@v1
      - if: matrix.backend == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vulkan
          create-args: shaderc=2025.5 glslang=16.1 libvulkan-headers libvulkan-loader spirv-headers
      - if: matrix.backend == 'vulkan'
        run: Add-Content $env:GITHUB_ENV "VULKAN_SDK=$env:MAMBA_ROOT_PREFIX\envs\vulkan\Library"
      - if: matrix.backend == 'cuda'
        uses: Jimver/cuda-toolkit@v0.2.23
        with:
          cuda: 12.8.1
          method: network
          sub-packages: '["nvcc", "cudart", "cublas", "cublas_dev", "nvml_dev", "thrust"]'
      - run: python deploy/engine/build.py ${{ matrix.backend }} --out dist --work D:\w
        env: { CC: cl, CXX: cl }
      - uses: actions/upload-artifact@v7
        with:
          name: windows-${{ matrix.backend }}
          path: dist/*.whl

  macos:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, backends: cpu metal }
          - { runner: macos-15-intel, backends: cpu }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - run: pip install cmake ninja
      - run: python deploy/engine/build.py ${{ matrix.backends }} --out dist
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl

  publish:
    needs: [linux, rocm, windows, macos]
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: { python-version: "3.12" }
      - uses: actions/download-artifact@v8
        with: { path: dist, merge-multiple: true }
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          url=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME
          python deploy/engine/build.py --out dist --release "$url"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
