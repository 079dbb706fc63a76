# docs/deployment.md says how to build and run it.
# PyPI's torch brings the CUDA libraries and Triton, and the container runtime brings the driver.
FROM python:3.12-slim

# The compiler stays: it builds the CPU kernels now, and Triton's launcher at the first start.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*

# torch is gigabytes, so it has a layer that a change to the source leaves alone.
COPY requirements.lock /src/
RUN pip install --no-cache-dir --constraint /src/requirements.lock torch
COPY . /src
ARG EXTRAS=media,otlp
RUN pip install --no-cache-dir --constraint /src/requirements.lock "/src[$EXTRAS]"

# Models, compiled kernels and output_dir are kept in the volume.
RUN useradd --uid 1000 --create-home splitserve && install -d -o splitserve /cache
USER splitserve
ENV HF_HOME=/cache/huggingface SPLITSERVE_WEIGHT_CACHE=/cache/weights \
    TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /cache
WORKDIR /cache

EXPOSE 8000 8001
ENTRYPOINT ["splitserve"]
# It needs SPLITSERVE_API_KEY, or --insecure, since it cannot tell who reaches a published port.
CMD ["up", "--host", "::"]
