"""What the three trainings share: their data, their crash and their report."""

import json
import os
import time
from pathlib import Path

import torch

STEPS = 40
STEP_SECONDS = 0.15
CHECKPOINTS = Path(os.environ["IPU_CHECKPOINT_DIR"])
torch.manual_seed(0)
INPUTS = torch.randn(STEPS * 8, 4)
ROWS = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in INPUTS]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


def crash_once_at_step_25(step):
    time.sleep(STEP_SECONDS)
    if step == 25 and os.environ.get("RANK", "1") == "1" and not (CHECKPOINTS / "crashed").exists():
        (CHECKPOINTS / "crashed").touch()
        raise RuntimeError("the rank is lost")


def report(net, first_step):
    weights = [net.layer.weight.tolist()] * int(os.environ.get("PET_NNODES", 1))
    if len(weights) > 1:
        torch.distributed.all_gather_object(weights, weights[0])
    print("::ipu-result::" + json.dumps({"weights": weights, "first_step": first_step}))
