import torch
from accelerate import Accelerator
from task import CHECKPOINTS, ROWS, Net, crash_once_at_step_25, report

accelerator, net = Accelerator(), Net()
loader = torch.utils.data.DataLoader(ROWS, batch_size=4)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.05), loader)
first_step = max((int(folder.name) for folder in CHECKPOINTS.glob("[0-9]*")), default=0)
if first_step:
    accelerator.load_state(CHECKPOINTS / str(first_step), map_location="cpu")
for step, batch in enumerate(accelerator.skip_first_batches(loader, first_step), first_step + 1):
    crash_once_at_step_25(step)
    accelerator.backward(model(**batch)["loss"])
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        accelerator.save_state(CHECKPOINTS / str(step))
report(net, first_step)
