# From the repository's root:
#   docker build -f cluster/Dockerfile --target cpu -t dsink:cpu .
#   docker build -f cluster/Dockerfile --target cuda -t dsink:cuda .
# Both stand on one base, because Dask needs the same Python and packages on the scheduler and every worker.
# The packages are pinned, so that an image built later still works with them. With `--build-arg PYTHON=3.11`,
# choose the Python of the machine that submits jobs.

ARG PYTHON=3.12
FROM python:${PYTHON}-slim-bookworm AS base
ENV PIP_CONSTRAINT=/src/constraints.txt
COPY pyproject.toml README.md cluster/constraints.txt /src/
COPY dsink /src/dsink
RUN pip install --no-cache-dir "/src[fcs,formats,s3]" && useradd --uid 1000 --create-home dsink
# The compiled solvers are cached where any user can write.
ENV NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
# They are built for this machine's CPU. A container on another kind compiles its own.
RUN dsink doctor --compile && chmod -R a+rwX /tmp/numba
WORKDIR /data
CMD ["dsink", "--help"]

# CUDA's libraries come as wheels, and the container runtime supplies the driver.
FROM base AS cuda
ARG CUDA=12
RUN pip install --no-cache-dir "/src[cuda${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
USER 1000
