# The result needs a glibc no older than the build's, and nothing else: the CUDA runtime is linked in.
ARG BUILD_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG RUNTIME_IMAGE=ubuntu:24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY cmake/debian-packages.txt .
RUN apt-get update && DEBIAN_FRONTEND=noninteractive \
    xargs apt-get install -y --no-install-recommends <debian-packages.txt
COPY . .
ENV PATH=/usr/local/cuda/bin:$PATH
# CMake would settle for the CPU back end. A container has nowhere to keep what the driver compiles
# from PTX, so Blackwell gets machine code too.
RUN nvcc --version && cmake --preset release -DWINNOW_BLACKWELL=ON && cmake --build build --parallel "$(nproc)" && \
    deploy/bundle /opt/winnow && rm -r /opt/winnow/include /opt/winnow/lib/*.a /opt/winnow/lib/cmake

FROM ${RUNTIME_IMAGE}
COPY --from=build /opt/winnow /opt/winnow
# GKE mounts the driver's libraries there, and does not tell the loader.
ENV PATH=/opt/winnow/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 50051 9464 9465
HEALTHCHECK --interval=10s --start-period=5m CMD ["bash", "-c", \
    "exec 3<>/dev/tcp/127.0.0.1/9465 && printf 'GET /livez HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q ' 200 ' <&3"]
# A later flag overrides these. The server asks for tokens, client certificates or a waiver.
ENTRYPOINT ["winnow-server", "--listen=0.0.0.0:50051", "--metrics_listen=0.0.0.0:9464", \
            "--health_listen=0.0.0.0:9465"]
