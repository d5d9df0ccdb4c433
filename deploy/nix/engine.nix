# llama-cpp-python, for the libllama in it. Members of a cluster must all have this version.
{
  lib,
  stdenv,
  autoAddDriverRunpath,
  cmake,
  cudaPackages_12, # CUDA 13 has no code for cards before compute capability 7.5.
  fetchPypi,
  ninja,
  python3Packages,
  shaderc,
  spirv-headers,
  vulkan-headers,
  vulkan-loader,

  pin,
  acceleration,
  avx2,
  cudaArchitectures,
}:
let
  cuda = acceleration == "cuda";
  vulkan = acceleration == "vulkan";
  toolkit = cudaPackages_12;

  switches = {
    GGML_NATIVE = false;
    GGML_CUDA = cuda;
    GGML_VULKAN = vulkan;
  }
  # In a reproducible build ggml turns all of these off, which makes a CPU many times slower.
  // lib.genAttrs [ "GGML_SSE42" "GGML_AVX" "GGML_AVX2" "GGML_BMI2" "GGML_FMA" "GGML_F16C" ] (
    _: avx2
  );

  cudaFlags = [
    "-DCUDAToolkit_ROOT=${lib.getDev toolkit.cuda_nvcc}"
    "-DCMAKE_CUDA_COMPILER=${lib.getExe toolkit.cuda_nvcc}"
  ]
  ++ lib.optional (cudaArchitectures != [ ]) (
    "-DCMAKE_CUDA_ARCHITECTURES=" + lib.concatStringsSep ";" cudaArchitectures
  );

  build = python3Packages.buildPythonPackage.override {
    stdenv = if cuda then toolkit.backendStdenv else stdenv; # nvcc refuses the newest GCC.
  };
in
build {
  pname = "llama-cpp-python";
  inherit (pin) version;
  src = fetchPypi pin;
  pyproject = true;

  build-system = [ python3Packages.scikit-build-core ];
  dependencies = with python3Packages; [
    diskcache
    jinja2
    numpy
    typing-extensions
  ];

  nativeBuildInputs = [
    cmake
    ninja
  ]
  # The hook adds /run/opengl-driver/lib, where NixOS keeps libcuda, to each library's run path.
  ++ lib.optionals cuda [
    autoAddDriverRunpath
    toolkit.cuda_nvcc
  ]
  ++ lib.optionals vulkan [ shaderc ];

  buildInputs =
    lib.optionals cuda [
      (toolkit.cccl or toolkit.cuda_cccl)
      toolkit.cuda_cudart
      toolkit.libcublas
    ]
    # nixpkgs' loader looks for drivers in /run/opengl-driver by itself.
    ++ lib.optionals vulkan [
      spirv-headers
      vulkan-headers
      vulkan-loader
    ];

  dontUseCmakeConfigure = true; # scikit-build-core runs CMake.
  env.CMAKE_ARGS = toString (
    lib.mapAttrsToList lib.cmakeBool switches ++ lib.optionals cuda cudaFlags
  );

  meta.license = lib.licenses.mit;
}
