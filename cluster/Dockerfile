# From the repository's root:
#   docker build -f cluster/Dockerfile --target cpu -t dsink:cpu .
#   docker build -f cluster/Dockerfile --target cuda -t dsink:cuda .
# Both stand on one base, because Dask needs the same Python and packages on the scheduler and every worker.

FROM python:3.12-slim AS base
COPY pyproject.toml README.md /src/
COPY dsink /src/dsink
RUN pip install --no-cache-dir "/src[exact,fcs,formats,s3]" && useradd --uid 1000 --create-home dsink
# The compiled solvers are cached where any user can write.
ENV NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
WORKDIR /data
CMD ["dsink", "--help"]

# CUDA's libraries come as wheels, and the container runtime supplies the driver.
FROM base AS cuda
ARG CUDA=12
RUN pip install --no-cache-dir "cupy-cuda${CUDA}x[ctk]>=14"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000
