"""Gives Lightning a CompressionState and its hook in each way, and saves how far they counted."""

import json
import sys
import warnings

import lightning
import torch
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from mixcomm.torch import CompressionState, compression_hook


class Compression(lightning.Callback):
    """The recipe of docs/compressed-training.md."""

    def __init__(self, state):
        self.state = state

    def on_fit_start(self, trainer, module):
        trainer.strategy.model.register_comm_hook(self.state, compression_hook)

    def state_dict(self):
        return self.state.state_dict()

    def load_state_dict(self, saved):
        self.state.load_state_dict(saved)


class AsOnCuda(DDPStrategy):
    def _register_ddp_hooks(self):
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook)


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16))

    def training_step(self, x):
        return nn.functional.mse_loss(self.layers(x), x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(epochs, checkpoint=None, **options):
    """An epoch has four steps."""
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=epochs, **options)
    loader = DataLoader(torch.randn(32, 16), batch_size=4)
    trainer.fit(Autoencoder(), loader, ckpt_path=checkpoint)
    return trainer


def new_state():
    return CompressionState("int8", seed=0, warmup_steps=6)


def in_each_way():
    steps = {}
    fit(1, strategy="ddp", callbacks=[Compression(new_state())]).save_checkpoint("first.ckpt")
    fit(2, "first.ckpt", strategy="ddp", callbacks=[Compression(state := new_state())])
    steps["resumed"] = state.state_dict()["steps"]
    for strategy in AsOnCuda, DDPStrategy:
        state = CompressionState("int8")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pair = {"ddp_comm_state": state, "ddp_comm_hook": compression_hook}
            trainer = fit(1, strategy=strategy(**pair))
        has_warned = any("has not been registered" in str(each.message) for each in caught)
        steps[strategy.__name__] = [state.state_dict()["steps"], has_warned]
    with open(f"rank{trainer.global_rank}.json", "w") as file:
        json.dump(steps, file)


if __name__ == "__main__":
    lightning.seed_everything(0)
    if sys.argv[1:] == ["spawn"]:
        fit(2, strategy="ddp_spawn", callbacks=[Compression(new_state())])
    else:
        in_each_way()
