# docker build -t trunkline .                        the CPU image
# docker build -t trunkline:cuda --target cuda .     for NVIDIA GPUs; run it with --gpus all
#
# docker run --read-only -p 127.0.0.1:8000-8002:8000-8002 -v "$PWD/models:/models:ro" trunkline

ARG PYTHON_IMAGE=python:3.13-slim


FROM ${PYTHON_IMAGE} AS build-cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src
COPY constraints.txt ./
RUN python -m pip install pip hatchling && python -m venv --without-pip /opt/trunkline
COPY pyproject.toml README.md ./
COPY engine engine
COPY server server
# Optional features, separated by commas: text, otel, decoders, s3, gcs.
ARG EXTRAS=text,otel
RUN python -m hatchling build --target wheel --directory /wheels \
    && python -m pip --python /opt/trunkline/bin/python install "$(echo /wheels/*.whl)[$EXTRAS]"


# The CUDA libraries come as wheels and the driver from the host, so no CUDA base image is needed.
FROM build-cpu AS build-cuda
RUN python -m pip --python /opt/trunkline/bin/python install "$(echo /wheels/*.whl)[cuda]"


FROM build-cpu AS build-examples
COPY examples examples
RUN python -m pip install --group examples && python examples/build_repository.py /examples


FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin trunkline \
    && install -d -o trunkline -g trunkline -m 700 /var/cache/trunkline \
    && install -d /models
# Inside a container, the published ports decide who can connect.
ENV PATH=/opt/trunkline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TRUNKLINE_HOST=0.0.0.0 \
    TRUNKLINE_CACHE_DIR=/var/cache/trunkline
COPY deploy/healthcheck.py /opt/healthcheck.py
# Compiled kernels: the only place that the server writes to.
VOLUME /var/cache/trunkline
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["trunkline"]
CMD ["serve", "/models"]


FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/var/cache/trunkline/cupy
ENV TRUNKLINE_PROVIDERS=CUDAExecutionProvider
COPY --from=build-cuda /opt/trunkline /opt/trunkline


# The CPU image with the example models in /models.
FROM runtime AS examples
COPY --from=build-cpu /opt/trunkline /opt/trunkline
COPY --from=build-examples /examples /models


# Last, which makes it the default target.
FROM runtime AS cpu
COPY --from=build-cpu /opt/trunkline /opt/trunkline
