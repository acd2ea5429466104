"""Offline checks of the files in cluster/."""

import json
import re
import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import yaml

from ray_dialog.config import load_settings
from ray_dialog.distributed.placement_group import NODE_LABEL

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()


def read_cluster_yaml(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_aws_file_matches_rays_schema_and_exposes_no_service():
    config = read_cluster_yaml("aws.yaml")
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(config, schema)
    assert (config["auth_mode"], config["setup_commands"]) == ("token", [])
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    node_types = config["available_node_types"].values()
    labels = [node_type["labels"][NODE_LABEL] for node_type in node_types if "labels" in node_type]
    assert labels == ["learner", "scorer", "sampler"]


def test_rays_docker_run_command_gives_the_image_its_token_and_gpus(monkeypatch):
    from ray.autoscaler._private import command_runner
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH

    image_variables = " ".join(re.findall(r"^ENV (.*)$", DOCKERFILE, re.MULTILINE)).split()
    outputs = {
        "command -v": "/usr/bin/docker",
        ".Config.Env": json.dumps(image_variables),
        ".Runtimes": "nvidia-container-runtime",
        "meminfo": "MemAvailable: 1000000 kB",
    }
    commands = []

    def run_command(command, **_options):
        commands.append(command)
        return next((output for key, output in outputs.items() if key in command), "").encode()

    host = SimpleNamespace(run=run_command, ssh_user="ubuntu", cluster_name="ray-dialog")
    monkeypatch.setattr(command_runner, "SSHCommandRunner", lambda: host)
    runner = command_runner.DockerCommandRunner(read_cluster_yaml("aws.yaml")["docker"])
    runner.run_init(as_head=True, file_mounts={AUTH_TOKEN_REMOTE_PATH: ""}, sync_run_yet=True)

    (command,) = (command for command in commands if command.startswith("docker run"))
    (user,) = re.findall(r"useradd --create-home --uid 1000 (\w+)", DOCKERFILE)
    assert f":/home/{user}/.ray/auth_token " in command
    assert {"--runtime=nvidia", "NVIDIA_VISIBLE_DEVICES=all"} <= set(shlex.split(command))
    (packages,) = re.findall(r"apt-get install (.*)", DOCKERFILE)
    assert {"gcc", "libc6-dev", "openssh-client", "rsync"} <= set(packages.split())


def test_the_rayjob_has_the_gpus_and_ray_version_that_its_command_needs():
    spec = read_cluster_yaml("rayjob.yaml")["spec"]
    arguments = shlex.split(shlex.split(spec["entrypoint"])[-1].partition(" train ")[2])
    overrides = [argument for argument in arguments if "=" in argument]
    cluster = load_settings(arguments[0], overrides).cluster
    for group in spec["rayClusterSpec"]["workerGroupSpecs"]:
        pool_name = group["labels"][NODE_LABEL]
        (container,) = group["template"]["spec"]["containers"]
        required = getattr(cluster, f"{pool_name}s") * getattr(cluster, f"gpus_per_{pool_name}")
        gpus_per_replica = int(container["resources"]["limits"]["nvidia.com/gpu"])
        assert required == group["replicas"] * gpus_per_replica
    assert "://" in arguments[arguments.index("--out") + 1]
    constraints = (ROOT / "constraints.txt").read_text().split()
    assert f"ray=={spec['rayClusterSpec']['rayVersion']}" in constraints


def test_the_dockerfile_copies_only_existing_paths():
    lines = re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE)
    sources = " ".join(lines).split()
    assert "ray_dialog" in sources
    assert all((ROOT / source).exists() for source in sources)


def test_the_slurm_script_passes_shellcheck():
    command = [Path(sys.executable).with_name("shellcheck"), ROOT / "cluster/slurm.sh"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "")
