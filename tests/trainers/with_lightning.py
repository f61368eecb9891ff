import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from task import CHECKPOINTS, ROWS, Net, crash_once_at_step_25, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, batch):
        crash_once_at_step_25(self.global_step)
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch)["loss"], prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


module = Module()
# Where Rich is not installed, this bar is the default.
bars = [TQDMProgressBar()] if "--without-rich" in sys.argv else []
trainer = lightning.Trainer(max_epochs=4, callbacks=[ModelCheckpoint(CHECKPOINTS, save_last=True), *bars], logger=False)
trainer.fit(
    module,
    torch.utils.data.DataLoader(ROWS[: 40 * trainer.num_nodes], batch_size=4),
    torch.utils.data.DataLoader(ROWS[:28], batch_size=4),
    ckpt_path="last",
)
report(module.net, module.first_step)
