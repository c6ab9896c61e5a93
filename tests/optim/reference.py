"""The update rules of docs/compression.md, written plainly: a tensor at a time, in float64.

A last bit can flip a sign, so a reference does not compress by itself. It is given `compress`,
which checks that the optimizer sent the same values, and answers with what the optimizer got.
"""

from types import SimpleNamespace

import torch


class Adam:
    def __init__(self, comm, optimizer, compress):
        self.comm, self.compress, self.k = comm, compress, 0
        self.tensors = [
            SimpleNamespace(W=p.detach().double(), group=group, m=0, v=0, samples=0)
            for group in optimizer.param_groups
            for p in group["params"]
        ]

    def step(self, gradients):
        self.k += 1
        norm = torch.cat([g.flatten() for g in gradients]).double().norm()
        limit = self.tensors[0].group["max_grad_norm"]
        for t, g in zip(self.tensors, gradients, strict=True):
            t.g = g.double() * (min(1, limit / norm) if limit else 1)
            t.o = SimpleNamespace(**t.group)
            t.b1, t.b2 = t.o.betas
            t.c1 = 1 - t.b1**self.k if t.o.bias_correction else 1
        self.advance()

    def advance(self):
        if self.k <= self.tensors[0].o.freeze_step:
            for t in self.tensors:
                self.exact_moments(t)
                self.warm_step(t, t.m / t.c1 / self.divisor(t))
            return
        n = self.comm.size
        local = [(t.b1 * t.m + (1 - t.b1) * t.g) / t.c1 / self.divisor(t) for t in self.tensors]
        for t, u in zip(self.tensors, self.compress([x.clamp(-n, n) for x in local]), strict=True):
            u = u.clamp(-1, 1)
            t.m_old, t.m = t.m, u * self.divisor(t) * t.c1
            self.frozen_step(t, u)

    def exact_moments(self, t):
        mean = t.g.clone()
        self.comm.all_reduce(mean, op="avg")
        t.m = t.b1 * t.m + (1 - t.b1) * mean
        t.v = t.b2 * t.v + (1 - t.b2) * mean**2
        t.samples += 1

    def variance(self, t):
        return t.v / (1 - t.b2**t.samples) if t.o.bias_correction else t.v

    def divisor(self, t, variance=None):
        v = self.variance(t) if variance is None else variance
        return (v + t.o.eps).sqrt() if t.o.eps_inside_sqrt else v.sqrt() + t.o.eps

    def warm_step(self, t, u):
        t.W = t.W - t.o.lr * (u + t.o.weight_decay * t.W)

    frozen_step = warm_step


class Lamb(Adam):
    def warm_step(self, t, u):
        if self.k == 1:
            t.c, t.c_samples, t.f = 0, 0, 1
        update, c = u + t.o.weight_decay * t.W, 1
        if t.W.norm() and update.norm():
            c = (t.W.norm() / update.norm()).clamp(t.o.min_coeff, t.o.max_coeff)
            t.c = t.o.coeff_beta * t.c + (1 - t.o.coeff_beta) * c
            t.c_samples += 1
        t.W = t.W - t.o.lr * c * update
        t.v2 = self.variance(t)

    def frozen_step(self, t, u):
        h = (t.m - t.b1 * t.m_old) / (1 - t.b1)
        t.v2 = t.b2 * t.v2 + (1 - t.b2) * h**2
        update = u + t.o.weight_decay * t.W
        f = (self.divisor(t) / self.divisor(t, t.v2)).max()
        p = min(1, u.norm() / update.norm())
        f = (p * f + 1 - p).clamp(t.o.factor_min, t.o.factor_max)
        t.f = f.clamp(t.f * (1 - t.o.factor_threshold), t.f * (1 + t.o.factor_threshold))
        t.W = t.W - t.o.lr * t.c / (1 - t.o.coeff_beta**t.c_samples) * t.f * update


class ZeroOne(Adam):
    interval = stretch = 1
    updates = 0

    def advance(self):
        o = self.tensors[0].o
        if self.k <= o.var_freeze_step:
            self.together(o)
            return
        self.alone()
        if self.k % self.stretch == 0:
            self.meet()
        if (self.k - o.var_freeze_step) % o.local_step_scaler == 0:
            self.stretch = min(2 * self.stretch, o.local_step_clipper)

    def together(self, o):
        if self.k % self.interval == 0:
            for t in self.tensors:
                self.exact_moments(t)
            self.updates += 1
            if self.updates % o.var_update_scaler == 0:
                self.interval *= 2
        else:
            limits = [self.comm.size * t.c1 / (1 - t.b1) for t in self.tensors]
            pairs = zip(self.tensors, limits, strict=True)
            sent = [(t.g / self.divisor(t)).clamp(-limit, limit) for t, limit in pairs]
            for t, z in zip(self.tensors, self.compress(sent), strict=True):
                t.m = t.b1 * t.m + (1 - t.b1) * z * self.divisor(t)
        for t in self.tensors:
            self.warm_step(t, (t.m / t.c1 / self.divisor(t)).clamp(-1, 1))
            t.anchor, t.u, t.L = t.W, 0, 0

    def alone(self):
        for t in self.tensors:
            t.m = t.b1 * t.m + (1 - t.b1) * t.g
            u = (t.m / t.c1 / self.divisor(t)).clamp(-1, 1)
            self.warm_step(t, u)
            t.anchor = t.anchor * (1 - t.o.lr * t.o.weight_decay)
            t.u, t.L = t.u + t.o.lr * u, t.L + t.o.lr

    def meet(self):
        averages = self.compress([t.u / t.L for t in self.tensors])
        for t, z in zip(self.tensors, averages, strict=True):
            z = z.clamp(-1, 1)
            t.W = t.anchor = t.anchor - t.L * z
            t.m, t.u, t.L = z * self.divisor(t) * t.c1, 0, 0


REFERENCES = {"OneBitAdam": Adam, "OneBitLamb": Lamb, "ZeroOneAdam": ZeroOne}
