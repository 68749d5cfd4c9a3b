# docker build --tag onelook .                      for CPUs
# docker build --tag onelook:cuda --target cuda .   for NVIDIA GPUs: PyTorch's wheels bring the CUDA libraries
ARG BASE=docker.io/library/python:3.15-slim

FROM $BASE AS python
RUN python3 -m venv /opt/onelook \
    && useradd --uid 10001 --no-create-home --home-dir /cache onelook \
    && install --directory --owner onelook --group onelook /cache
# Everything that onelook writes goes under /cache, so the rest of the file system can be read-only.
ENV PATH=/opt/onelook/bin:$PATH PIP_NO_CACHE_DIR=1 HOME=/cache HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba \
    ONELOOK_HOST=0.0.0.0 ONELOOK_PORT=8000
EXPOSE 8000
# /health answers 503 until the model is loaded, and the first start may download 9.5 GB.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["python", "-c", "\
import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['ONELOOK_PORT']), timeout=5); \
server.request('GET', '/health'); \
exit(server.getresponse().status != 200)"]
ENTRYPOINT ["onelook"]
CMD ["serve"]

FROM python AS cuda
# Triton compiles a small launcher for each kernel when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/source python /source/.ci/install_torch.py pypi && pip install "/source[cuda]"
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME /cache

FROM python AS cpu
# TORCH=pypi is for a builder that cannot reach PyTorch's own index.
ARG TORCH=cpu
RUN --mount=type=bind,target=/source python /source/.ci/install_torch.py $TORCH && pip install /source
USER 10001
# Compiles the kernels for the builder's processor. Another kind compiles its own once, into the volume.
RUN for dtype in auto int8; do onelook demo --seed 1 --dtype $dtype --save /cache/demo.png || exit; done \
    && rm /cache/demo.png
VOLUME /cache
