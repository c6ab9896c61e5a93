"""Lightning with a scaler, clipping and its checkpoint, and with two optimizers stepped by hand."""

import lightning
import pytest
import torch
from common import counts, gradients_are_local, is_equal_on_all_ranks, overflow_once
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from mixcomm.optim import OneBitAdam


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 8), nn.Linear(8, 16)

    def training_step(self, x):
        return nn.functional.mse_loss(self.decoder(self.encoder(x)).float(), x)

    def on_before_optimizer_step(self, optimizer):
        if isinstance(optimizer, OneBitAdam):
            assert gradients_are_local(self.encoder)

    def configure_optimizers(self):
        return OneBitAdam(self.parameters(), lr=0.01, freeze_step=3)


class TakingTurns(Autoencoder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(x))
                optimizer.step()

    def configure_optimizers(self):
        ours = OneBitAdam(self.encoder.parameters(), lr=0.01, freeze_step=3)
        return ours, torch.optim.AdamW(self.decoder.parameters(), lr=0.01)


def fit(model, epochs, resume=None, strategy="ddp", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, **quiet, **options
    )
    trainer.fit(model, DataLoader(torch.randn(64, 16), batch_size=4), ckpt_path=resume)
    assert is_equal_on_all_ranks(model.parameters())
    return trainer


def with_scaler(model, epochs, resume=None):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024))
    options = {"plugins": precision, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    trainer = fit(model, epochs, resume, **options)
    assert precision.scaler.get_scale() == 512
    return trainer


lightning.seed_everything(0)
model = Autoencoder()
overflow_once(model.encoder.bias, at=10)
trainer = with_scaler(model, 2)
assert counts(trainer.optimizers[0]) == (7, 3)
trainer.save_checkpoint("saved.ckpt")
assert torch.load("saved.ckpt", weights_only=True)["optimizer_states"]
with pytest.warns(UserWarning, match="errors were reset"):
    trainer = with_scaler(Autoencoder(), 3, "saved.ckpt")
assert counts(trainer.optimizers[0]) == (11, 3)

trainer = fit(TakingTurns(), 1, strategy="ddp_find_unused_parameters_true")
assert counts(trainer.optimizers[0]) == (8, 3)
