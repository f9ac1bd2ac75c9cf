"""Ray Train. Its workers are no children of this program, so it opens a scope itself if asked."""

import contextlib
import sys
import tempfile

import ray
import ray.train.torch
import tiny
import torch


def train(config):
    with contextlib.ExitStack() as stack:
        if config["in_scope"]:
            import pgsdk

            stack.enter_context(stack.enter_context(pgsdk.ProcessGroup.from_env()).scope())
        model = ray.train.torch.prepare_model(tiny.classifier())
        loader = ray.train.torch.prepare_data_loader(
            torch.utils.data.DataLoader(tiny.points(64), 4)
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        ray.train.report({"loss": loss.item()})
        tiny.save([loss.detach(), model.module.state_dict()], config["folder"])


# Ray's socket paths must be short.
with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=scratch)
    try:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"in_scope": sys.argv[2:] == ["scope"], "folder": tiny.folder()},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=str(tiny.folder())),
        ).fit()
    finally:
        ray.shutdown()
