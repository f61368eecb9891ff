"""Data-parallel training of a small network, from its last checkpoint if there is one."""

import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

STEPS, SAVE_EVERY = 40, 10
folder = Path(os.environ["IPU_CHECKPOINT_DIR"])

dist.init_process_group("gloo")
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer, done = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), 0
if (folder / "saved.pt").exists():
    saved = torch.load(folder / "saved.pt")
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    print("resuming after step", done := saved["step"])

for step in range(done + 1, STEPS + 1):
    if dist.get_rank() == 1 and os.environ.get("DIE_AT_STEP") == str(step) and not done:
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
        torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, folder / "new")
        (folder / "new").replace(folder / "saved.pt")
        print(f"step {step} loss {loss.item():.4f}")

weights = repr([parameter.tolist() for parameter in network.parameters()])
Path(os.environ["IPU_RESULT_FILE"]).write_text(
    f'["{hashlib.sha256(weights.encode()).hexdigest()}", {dist.get_world_size()}]'
)
dist.barrier()
dist.destroy_process_group()
