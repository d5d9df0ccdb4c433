# From the repository's root:
#   docker build -f deploy/container/Dockerfile --build-arg VARIANT=cpu -t potluck:cpu .
# VARIANT is cpu, cuda or vulkan. docs/deployment.md lists the other arguments.

ARG VARIANT=cpu
ARG DEBIAN=debian:trixie-slim
# CUDA 13 can't compile for cards before compute capability 7.5, and 12.8 is the first for 12.0.
ARG CUDA_DEVEL=nvidia/cuda:12.8.1-devel-ubuntu24.04
ARG CUDA_RUNTIME=nvidia/cuda:12.8.1-runtime-ubuntu24.04


FROM ${DEBIAN} AS tools-cpu

FROM ${DEBIAN} AS tools-vulkan
ENV TOOLS="glslc libvulkan-dev spirv-headers" BACKEND="-DGGML_VULKAN=ON"

FROM ${CUDA_DEVEL} AS tools-cuda
# Machine code for consumer cards, since the driver would take minutes to compile the other kind.
ARG CUDA_ARCHITECTURES="61-real;70-real;75-real;80;86-real;89-real;90-virtual;120a-real"
ENV BACKEND="-DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}"


# A stage of its own, so that other changes to pyproject.toml don't compile libllama again.
FROM ${DEBIAN} AS pin
COPY pyproject.toml /pyproject.toml
RUN grep -o 'llama-cpp-python==[0-9.]*' /pyproject.toml > /engine.txt


FROM tools-${VARIANT} AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates cmake g++ ninja-build python3-venv $TOOLS \
 && python3 -m venv /opt/potluck
ENV PATH=/opt/potluck/bin:${PATH} PIP_NO_CACHE_DIR=1

# llama.cpp's source, from the pinned llama-cpp-python.
COPY --from=pin /engine.txt /engine.txt
WORKDIR /engine
RUN pip download --no-deps --no-binary llama-cpp-python --requirement /engine.txt \
 && tar --extract --strip-components=1 --no-same-owner --file llama_cpp_python-*.tar.gz

# A library for each generation of CPU, of which libllama picks the best when it starts. Those
# left out run the kernels of the generation before.
ARG WITHOUT_CPUS="sse42|ivybridge|piledriver|cannonlake|cascadelake|icelake|cooperlake|sapphirerapids"
ARG JOBS
RUN sed -i -E "/ggml_add_cpu_backend_variant\(($WITHOUT_CPUS) /d" \
      vendor/llama.cpp/ggml/src/CMakeLists.txt \
 && cmake -S vendor/llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release \
      -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF \
      -DLLAMA_BUILD_MTMD=ON -DMTMD_VIDEO=OFF \
      -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON $BACKEND
RUN cmake --build build --target mtmd --parallel "${JOBS:-$(nproc)}" \
 && mkdir /opt/potluck/libllama \
 && cp --no-dereference build/bin/lib*.so* /opt/potluck/libllama

# For EXTRAS=train, an index with the build of PyTorch that suits the machines.
ARG TORCH_INDEX
RUN [ -z "$TORCH_INDEX" ] || pip install --index-url "$TORCH_INDEX" torch

WORKDIR /source
COPY LICENSE README.md pyproject.toml ./
COPY src src
ARG EXTRAS
RUN pip install ".${EXTRAS:+[$EXTRAS]}"


FROM ${DEBIAN} AS base-cpu

FROM ${DEBIAN} AS base-vulkan
# Mesa drives AMD's and Intel's cards. NVIDIA's driver comes from the host, and needs the last two.
ENV DRIVERS="libvulkan1 mesa-vulkan-drivers libegl1 libxext6" \
    NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility

FROM ${CUDA_RUNTIME} AS base-cuda
# The last two are where a host's driver may be mounted. The second of them is NixOS's.
ENV LD_LIBRARY_PATH=/usr/local/cuda/lib64:/usr/local/nvidia/lib64:/run/opengl-driver/lib


FROM base-${VARIANT}
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates libgomp1 python3 $DRIVERS \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 8373 --user-group --home-dir /data --shell /usr/sbin/nologin potluck \
 && install --directory --owner potluck --group potluck --mode 700 /data
COPY --from=build /opt/potluck /opt/potluck
# With HOME on the volume, what GPU drivers compile and cache is kept too.
ENV PATH=/opt/potluck/bin:${PATH} \
    LLAMA_CPP_LIB_PATH=/opt/potluck/libllama \
    HOME=/data \
    POTLUCK_HOME=/data \
    POTLUCK_HOST=0.0.0.0 \
    POTLUCK_PACKAGING=container
USER 8373:8373
WORKDIR /data
VOLUME /data
EXPOSE 8373 8374
HEALTHCHECK --interval=30s --timeout=20s --start-period=5m CMD ["potluck", "status", "--json"]
ENTRYPOINT ["potluck"]
CMD ["up"]
