# From the repository's root:  docker build -f cluster/Dockerfile -t ray-dialog .
# PyPI's torch includes its CUDA libraries, so the host needs only NVIDIA's driver.
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget. With `ray up`, the head sets up workers with ssh and rsync.
# Triton, which torch uses for some CUDA kernels, compiles C at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /opt/ray-dialog/
COPY ray_dialog /opt/ray-dialog/ray_dialog
# Job submission needs ray[default], and the AWS autoscaler needs boto3.
RUN pip install --no-cache-dir -c /opt/ray-dialog/constraints.txt \
    "/opt/ray-dialog[s3]" "ray[default]" boto3

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# `ray up` mounts the token in $HOME/.ray, and takes /root if the image sets no HOME.
RUN mkdir .ray
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
