"""The training that a job and its replay have in common."""

import hashlib

import torch
from torch import nn

from mixcomm.elastic import Sampler, _buckets

SAMPLES, BATCH = 101, 8
_BUCKET_BYTES = 256  # It makes three buckets of this model.
_PARTS = ("model", "optimizer", "scheduler", "sampler")


class Training:
    def __init__(self, seed):
        _buckets._FIRST_BUCKET_BYTES = _buckets._BUCKET_BYTES = _BUCKET_BYTES
        self._data = torch.randn(SAMPLES, 12, generator=torch.Generator().manual_seed(0))
        torch.default_generator.manual_seed(seed)
        layers = [nn.Linear(*shape, bias=False) for shape in ((8, 16), (16, 16), (16, 4))]
        self.model = nn.Sequential(layers[0], nn.BatchNorm1d(16), layers[1], nn.Tanh(), layers[2])
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, fused=True)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, gamma=0.9)
        self.sampler = Sampler(SAMPLES, BATCH)

    def backward(self, indices, accumulation):
        for rows in self._data[indices].chunk(accumulation):
            nn.functional.mse_loss(self.model(rows[:, :8]), rows[:, 8:]).backward()

    def describe(self):
        """What must be the same wherever a step has committed."""
        params, digest = list(self.model.parameters()), hashlib.sha256()
        moments = [x for param in params for _, x in sorted(self.optimizer.state[param].items())]
        for tensor in (*params, *self.model.buffers(), *moments):
            digest.update(tensor.detach().numpy().tobytes())
        sampler = self.sampler.state_dict()
        return {
            "hash": digest.hexdigest()[:16],
            "lr": self.optimizer.param_groups[0]["lr"],
            "forward passes": int(self.model[1].num_batches_tracked),
            "dealt": sampler["dealt"],
            "owed": sampler["returned"],
        }

    def state_dict(self):
        return {name: getattr(self, name).state_dict() for name in _PARTS}

    def load_state_dict(self, state):
        for name in _PARTS:
            getattr(self, name).load_state_dict(state[name])
