"""Trains a small network with Lightning, which starts the second rank itself."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16))
        self.losses = []

    def training_step(self, x):
        loss = nn.functional.mse_loss(self.layers(x), x)
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.all_gather(loss))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


output = sys.argv[1]
lightning.seed_everything(0)
model = Autoencoder()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=output
)
trainer.fit(model, DataLoader(torch.randn(32, 16), batch_size=4, shuffle=True))

result = {"losses": torch.stack(model.losses), "weights": model.state_dict()}
torch.save(result, f"{output}/rank{trainer.global_rank}.pt")
