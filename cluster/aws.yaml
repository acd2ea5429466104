# ray up cluster/aws.yaml
# Replace IMAGE, and replace AMI with an Ubuntu image that has Docker and NVIDIA's container toolkit.
# The head's instance profile needs to read and write the bucket that --out names.
cluster_name: ray-dialog
auth_mode: token
max_workers: 4

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: IMAGE
  container_name: ray-dialog
  # Ray passes --runtime=nvidia, which exposes no GPU without this variable. The image doesn't set
  # it, because on Kubernetes a pod that requests no GPU would then see all of its node's.
  run_options: [--ulimit nofile=65536:65536, --env NVIDIA_VISIBLE_DEVICES=all]

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # runs only the driver
    node_config:
      InstanceType: m6i.2xlarge
      <<: &disk
        ImageId: AMI
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: { VolumeSize: 200 }
  # Not spot: a lost learner costs the steps since the last checkpoint.
  learners:
    min_workers: 1
    max_workers: 1
    resources: {}
    labels: { ray-dialog-role: learner }
    node_config:
      InstanceType: g5.12xlarge
      <<: *disk
  phi:
    min_workers: 1
    max_workers: 1
    resources: {}
    labels: { ray-dialog-role: scorer }
    node_config:
      InstanceType: g5.xlarge
      <<: *disk
  samplers:
    min_workers: 2
    max_workers: 2
    resources: {}
    labels: { ray-dialog-role: sampler }
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: { MarketType: spot }
      <<: *disk

# Ray's defaults may install a nightly build, and bind the dashboard to all interfaces.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
