# The flake's module under `services.potluck = given`, on a stand-in for nixpkgs and NixOS.
# A package here is the arguments that it would be built from.
{ given, store, system ? "x86_64-linux", versions ? { } }:
with builtins;
let
  lib = import ./lib.nix;
  named = names: lib.genAttrs names (name: {
    outPath = "${store}/${name}";
    version = versions.${name} or "9999";
    meta.mainProgram = name;
  });
  builder = stdenv: {
    __functor = _: arguments: arguments // { outPath = "${store}/${arguments.pname}"; };
    override = { stdenv }: builder stdenv;
  };

  # Add a name only if nixpkgs has it. If it hasn't, the package needs a pin.
  pkgs = named [
    "autoAddDriverRunpath" "autoPatchelfHook" "cmake" "ninja" "shaderc" "spirv-headers"
    "vulkan-headers" "vulkan-loader"
  ] // {
    inherit lib;
    callPackage = path: extra: import path (intersectAttrs (functionArgs (import path)) pkgs // extra);
    cudaPackages_12 = named [ "backendStdenv" "cccl" "cuda_cudart" "cuda_nvcc" "libcublas" ];
    fetchPypi = pin: pin;
    stdenv.cc.cc.lib = "libgcc";
    stdenv.hostPlatform = { inherit system; isx86_64 = system == "x86_64-linux"; };
    writeShellScriptBin = name: text: { inherit name text; };
    python3Packages = named [
      "annotated-doc" "bitsandbytes" "cryptography" "diskcache" "fastapi" "filelock" "gguf"
      "hatchling" "httpx" "huggingface-hub" "jinja2" "llguidance" "msgspec" "numpy" "peft"
      "chardet" "markdown-it-py" "nvidia-ml-py" "openpyxl" "pillow" "prompt-toolkit" "wakepy"
      "platformdirs" "prometheus-client" "psutil" "pyarrow" "pydantic" "rich" "safetensors"
      "scikit-build-core" "shellingham" "tokenizers" "torch" "transformers" "typing-extensions"
      "h11" "packaging" "pip" "protobuf" "sentencepiece" "socksio" "starlette" "uvicorn" "xxhash" "zeroconf"
    ] // {
      buildPythonApplication = builder null;
      buildPythonPackage = builder null;
      makePythonPath = packages: concatStringsSep ":" (map toString packages);
      python.sitePackages = "site-packages";
    };
  };

  utils.escapeSystemdExecArgs = words:
    toString (map (word: replaceStrings [ "%" "$" ] [ "%%" "$$" ] (toJSON word)) words);

  flake = (import ../../../flake.nix).outputs { nixpkgs = { inherit lib; }; };
  call = path: import path { inherit lib pkgs utils; config.services.potluck = chosen; };
  module = call flake.nixosModules.default;
  options = (call (head module.imports)).options.services.potluck;
  choose = name: value: if options.${name}.type value then value else throw "${name} has a wrong type";
  chosen = mapAttrs choose (mapAttrs (_: option: option.default) options // given);

  # JSON would show a package as its path alone.
  opened = value:
    if isAttrs value then mapAttrs (_: opened) (removeAttrs value [ "outPath" ]) // lib.optionalAttrs (value ? outPath) { path = value.outPath; }
    else if isList value then map opened value
    else if isPath value then toString value
    else value;
in
opened module.config
