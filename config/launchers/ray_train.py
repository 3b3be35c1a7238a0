"""train.py under Ray Train, on a cluster whose nodes were started with ray_node.sh.

python ray_train.py job.toml --workers 16 --gpu --storage /shared/runs
"""

import argparse
import os

import ray
import train
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a linear classifier with Ray Train.")
    parser.add_argument("job_file", type=os.path.abspath)
    parser.add_argument("--workers", type=int, required=True, help="ranks, over all nodes")
    parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
    parser.add_argument("--storage", type=os.path.abspath, help="a folder that all nodes share")
    args = parser.parse_args()

    # This joins a cluster and never starts one. RAY_ADDRESS says which, if there are several.
    ray.init(address="auto")
    # So that the nodes need no copy of train.py.
    ray.cloudpickle.register_pickle_by_value(train)
    TorchTrainer(
        # Ray has set up torch.distributed by the time that it calls this.
        lambda: train.train(args.job_file, get_device()),
        scaling_config=ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=RunConfig(storage_path=args.storage),
    ).fit()


if __name__ == "__main__":
    main()
