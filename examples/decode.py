"""Decodes greedily from a random Llama-style model whose every layer is split among the ranks.

As in Megatron, the first matrix of a pair is split by its outputs and the second by its inputs, so
a layer takes two all-reduces. The number of ranks changes the order of sums, but not the weights.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from trainer import OptionalGroup, log_on_rank_0, positive

import mixcomm.torch  # noqa: F401  (registers the backend "mixcomm")

ROTARY_BASE = 10_000
OUTPUTS, INPUTS = 0, 1


class Shard:
    """This rank's part of the model, and the calls that join the parts."""

    def __init__(self, seed: int, group: OptionalGroup = None) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.random = torch.Generator().manual_seed(seed)

    def weight(self, outputs: int, inputs: int, split: int, *, fused: int = 1) -> nn.Parameter:
        """Stands in for a checkpoint: ranks draw the same matrices, and keep a slice of each."""
        whole = torch.randn(fused, outputs, inputs, generator=self.random)
        mine = whole.chunk(self.size, 1 + split)[self.rank] / inputs**0.5
        return nn.Parameter(mine.flatten(0, 1), requires_grad=False)

    def sum(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.group)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x, group=self.group)
        return torch.cat(parts, -1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """The rotary position embedding, with each pair of features as a complex number."""
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


class Attention(nn.Module):
    """A rank has whole heads, and caches the keys and values of those alone."""

    def __init__(self, args: argparse.Namespace, shard: Shard) -> None:
        super().__init__()
        self.shard, self.heads = shard, args.heads // shard.size
        self.qkv = shard.weight(args.width, args.width, OUTPUTS, fused=3)
        self.projection = shard.weight(args.width, args.width, INPUTS)
        shape = args.batch, self.heads, args.prompt + args.tokens, args.width // args.heads
        self.keys, self.values = torch.zeros(2, *shape)

    def forward(self, x: Tensor, start: int, turns: Tensor) -> Tensor:
        end = start + x.shape[1]
        qkv = functional.linear(x, self.qkv).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        self.keys[:, :, start:end], self.values[:, :, start:end] = rotate(key, turns), value
        # After the prompt, tokens come one at a time, and each sees the whole cache.
        attended = functional.scaled_dot_product_attention(
            rotate(query, turns),
            self.keys[:, :, :end],
            self.values[:, :, :end],
            is_causal=not start,
        )
        partial_sum = functional.linear(attended.transpose(1, 2).flatten(2), self.projection)
        return self.shard.sum(partial_sum)


class FeedForward(nn.Module):
    def __init__(self, args: argparse.Namespace, shard: Shard) -> None:
        super().__init__()
        self.shard = shard
        self.gate_and_up = shard.weight(args.mlp_width, args.width, OUTPUTS, fused=2)
        self.down = shard.weight(args.width, args.mlp_width, INPUTS)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = functional.linear(x, self.gate_and_up).chunk(2, -1)
        return self.shard.sum(functional.linear(functional.silu(gate) * up, self.down))


class Block(nn.Module):
    def __init__(self, args: argparse.Namespace, shard: Shard) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(args.width), nn.RMSNorm(args.width)
        self.attention, self.mlp = Attention(args, shard), FeedForward(args, shard)

    def forward(self, x: Tensor, start: int, turns: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), start, turns)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """The embedding and the head are split by vocabulary."""

    def __init__(self, args: argparse.Namespace, group: OptionalGroup = None) -> None:
        super().__init__()
        self.shard = shard = Shard(args.seed, group)
        check_sizes(args, shard.size)
        self.embedding = shard.weight(args.vocabulary, args.width, OUTPUTS)
        self.blocks = nn.ModuleList(Block(args, shard) for _ in range(args.layers))
        self.norm = nn.RMSNorm(args.width)
        self.head = shard.weight(args.vocabulary, args.width, OUTPUTS)
        pairs = args.width // args.heads // 2
        rates = ROTARY_BASE ** -(torch.arange(pairs) / pairs)
        self.turns = torch.exp(1j * torch.outer(torch.arange(args.prompt + args.tokens), rates))

    def embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.shard.rank * len(self.embedding)
        elsewhere = (rows < 0) | (rows >= len(self.embedding))
        x = functional.embedding(rows.masked_fill(elsewhere, 0), self.embedding)
        return self.shard.sum(x.masked_fill_(elsewhere.unsqueeze(-1), 0))

    @torch.inference_mode()
    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """The logits of the token after a prompt, or after one token at position `start`."""
        x, turns = self.embed(tokens), self.turns[start : start + tokens.shape[1]]
        for block in self.blocks:
            x = block(x, start, turns)
        return self.shard.join_columns(functional.linear(self.norm(x[:, -1]), self.head))

    def prefill(self, prompt: Tensor) -> Tensor:
        """Fills the cache, and returns the first new token of each sequence."""
        return self(prompt).argmax(-1, keepdim=True)

    def decode(self, token: Tensor, start: int, count: int) -> Tensor:
        """The `count` tokens that follow the one at position `start`."""
        tokens = []
        for position in range(start, start + count):
            token = self(token, position).argmax(-1, keepdim=True)
            tokens.append(token)
        return torch.cat(tokens, 1)


def check_sizes(args: argparse.Namespace, ranks: int) -> None:
    if args.width % (2 * args.heads):
        raise SystemExit(f"--width {args.width} is not a multiple of twice --heads {args.heads}")
    split = {"--heads": args.heads, "--mlp-width": args.mlp_width, "--vocabulary": args.vocabulary}
    for flag, size in split.items():
        if size % ranks:
            raise SystemExit(f"{flag} {size} is not a multiple of the {ranks} ranks")


def random_prompt(args: argparse.Namespace) -> Tensor:
    random = torch.Generator().manual_seed(args.seed)
    return torch.randint(args.vocabulary, (args.batch, args.prompt), generator=random)


def main(args: argparse.Namespace) -> None:
    if "RANK" in os.environ:
        dist.init_process_group(args.backend)
    else:
        dist.init_process_group(args.backend, store=dist.HashStore(), rank=0, world_size=1)
    model = Llama(args)
    first = model.prefill(random_prompt(args))
    began = time.perf_counter()
    rest = model.decode(first, args.prompt, args.tokens)
    seconds = time.perf_counter() - began
    for sequence in torch.cat([first, rest], 1).tolist():
        log_on_rank_0(" ".join(map(str, sequence)))
    log_on_rank_0(f"{rest.numel() / seconds:.1f} tokens a second")
    dist.destroy_process_group()


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--backend", choices=["mixcomm", "gloo"], default="mixcomm", help="who communicates")
    add("--layers", type=positive, default=12, help="transformer blocks")
    add("--heads", type=positive, default=16, help="attention heads")
    add("--width", type=positive, default=1024, help="features of a token")
    add("--mlp-width", type=positive, default=2816, help="features inside a feed-forward part")
    add("--vocabulary", type=positive, default=32_000, help="different tokens")
    add("--batch", type=positive, default=1, help="sequences decoded together")
    add("--prompt", type=positive, default=16, help="random tokens that a sequence begins with")
    add("--tokens", type=positive, default=32, help="tokens to decode after the first new one")
    add("--seed", type=int, default=0, help="fixes the weights and the prompt")
    return parser


if __name__ == "__main__":
    main(new_parser().parse_args())
