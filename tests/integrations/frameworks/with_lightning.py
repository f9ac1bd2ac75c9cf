"""Lightning with torchmetrics. Unless a launcher has, it starts its second rank by itself.

With a second argument, rank 1 gets stuck in its third step.
"""

import sys
import time

import lightning
import tiny
import torch
import torchmetrics
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.classifier()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)  # It gathers uneven lists.

    def training_step(self, batch, index):
        if sys.argv[2:] and (self.global_rank, index) == (1, 2):
            (tiny.folder() / "stuck").touch()
            time.sleep(600)  # stuck
        loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        logits = self.model(batch[0])
        self.accuracy(logits, batch[1])
        self.area.update(logits[self.global_rank :], batch[1][self.global_rank :])
        self.log_dict({"accuracy": self.accuracy, "area": self.area})
        self.log("mean", logits.mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    default_root_dir=tiny.folder(),
    enable_progress_bar=False,
    plugins=LightningEnvironment(),  # Or else it starts MPI, to see whether that launched it.
)
module = Module()
trainer.fit(module, DataLoader(tiny.points(64), 4), DataLoader(tiny.points(24), 6))
tiny.save([dict(trainer.callback_metrics), module.model.state_dict()])
