"""Trains a GPT on the bytes of a text, with DDP, FSDP2, a 1-bit optimizer or as an elastic job."""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import trainer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from trainer import Job, OptionalGroup, local_part, positive

from mixcomm.elastic import DataParallel, Sampler
from mixcomm.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from mixcomm.torch import communicator, register_compression

VOCABULARY = 256
VALIDATION_WINDOWS = 256


def read_text(path: Path | None) -> bytes:
    if path is not None:
        return path.read_bytes()
    # Topics quote each other, and a repeat would leak into the validation part.
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def read_windows(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Windows of `context` bytes and the one after. The last tenth is kept for validation."""
    text, length = read_text(args.text), args.context + 1
    if len(text) < 10 * length:
        raise SystemExit(f"the text has {len(text)} bytes, and needs at least {10 * length}")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    parts = tokens.tensor_split([len(text) - len(text) // 10])
    training, held_out = (part.unfold(0, length, 1) for part in parts)
    spread = torch.arange(VALIDATION_WINDOWS) * len(held_out) // VALIDATION_WINDOWS
    return training, held_out[spread].long()


class Text:
    """This rank's share of the windows."""

    def __init__(self, args: argparse.Namespace, group: OptionalGroup = None) -> None:
        self.training, validation = read_windows(args)
        self.validation = local_part(validation, group)
        self.random = torch.Generator().manual_seed(args.seed)
        self.total_batch = args.batch * dist.get_world_size(group)
        self.group = group

    def next_batch(self) -> Tensor:
        starts = torch.randint(len(self.training), (self.total_batch,), generator=self.random)
        return self.training[local_part(starts, self.group)].long()


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """`new_mlp(layer)` makes a layer's feed-forward part, if it is not to be the usual one."""

    def __init__(
        self, args: argparse.Namespace, new_mlp: Callable[[int], nn.Module] | None = None
    ) -> None:
        super().__init__()
        width = args.width
        if width % args.heads:
            raise SystemExit(f"--width {width} is not a multiple of --heads {args.heads}")
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, width))
        self.positions = nn.Parameter(0.02 * torch.randn(args.context, width))
        mlps = [new_mlp(layer) if new_mlp else feed_forward(width) for layer in range(args.layers)]
        self.blocks = nn.Sequential(*(Block(width, args.heads, mlp) for mlp in mlps))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of guessing each byte from those before it."""
        x = functional.embedding(windows[:, :-1], self.tokens) + self.positions
        logits = self.head(self.blocks(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def averaging_optimizer(
    args: argparse.Namespace, model: nn.Module, group: OptionalGroup
) -> torch.optim.Optimizer:
    """These take the place of DDP."""
    warm_up = max(1, args.steps * args.warm_up // 100)
    # After the warm-up, 0/1 Adam's ranks sync at every step, then every second, then every fourth.
    thinning = {
        "var_freeze_step": warm_up,
        "var_update_scaler": max(1, warm_up // 4),
        "local_step_scaler": max(1, args.steps * 35 // 100),
    }
    kind, schedule = {
        "1bit-adam": (OneBitAdam, {"freeze_step": warm_up}),
        "01-adam": (ZeroOneAdam, thinning),
        "lamb": (OneBitLamb, {"freeze_step": args.steps}),
        "1bit-lamb": (OneBitLamb, {"freeze_step": warm_up}),
    }[args.optimizer]
    comm = None if group is None else communicator(group)
    return kind(model.parameters(), args.lr, comm, weight_decay=0.01, **schedule)


def sharded(args: argparse.Namespace, model: GPT, group: OptionalGroup) -> nn.Module:
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    if args.compress:
        register_compression(model, args.compress, weights=args.compress_weights)
    return model


def replicated(args: argparse.Namespace, model: GPT, group: OptionalGroup) -> nn.Module:
    ddp = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
    if args.compress:
        register_compression(ddp, args.compress)
    return ddp


def prepare(args: argparse.Namespace, group: OptionalGroup = None) -> Job:
    if args.min_size > 1:
        raise SystemExit("--min-size needs --elastic")
    if args.shard and args.optimizer != "adam":
        raise SystemExit(f"--optimizer {args.optimizer} needs whole weights, so drop --shard")
    if args.compress and args.optimizer != "adam":
        raise SystemExit(f"--compress is for DDP, which --optimizer {args.optimizer} does without")
    if args.compress_weights and not (args.shard and args.compress):
        raise SystemExit("--compress-weights needs --shard and --compress")
    torch.manual_seed(args.seed)
    text, model = Text(args, group), GPT(args)
    if args.optimizer == "adam":
        forward = (sharded if args.shard else replicated)(args, model, group)
        optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    else:
        forward, optimizer = model, averaging_optimizer(args, model, group)

    def validation_loss() -> Tensor:
        if isinstance(optimizer, ZeroOneAdam):
            optimizer.synchronize()
        return model(text.validation)

    return Job(model, optimizer, lambda: forward(text.next_batch()), validation_loss, group)


def train_elastically(args: argparse.Namespace) -> None:
    """Goes on when a rank dies. A process that starts later joins, and gets the others' state."""
    if args.shard or args.compress_weights or (args.optimizer, args.backend) != ("adam", "mixcomm"):
        raise SystemExit("--elastic takes no --shard, --compress-weights, --optimizer or --backend")
    torch.manual_seed(args.seed)
    (training, validation), model = read_windows(args), GPT(args)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    sampler = Sampler(len(training), batch_size=args.batch, seed=args.seed)
    with DataParallel(
        model, optimizer, min_size=args.min_size, sampler=sampler, codec=args.compress
    ) as job:
        while job.steps < args.steps:
            loss = model(training[sampler.indices()].long())
            loss.backward()
            job.step()
            if job.rank == 0 and (job.steps % args.report_every == 0 or job.steps == args.steps):
                with torch.no_grad():
                    losses = f"validation {model(validation):.4f}  training {loss:.4f}"
                print(f"step {job.steps:5}  {losses}  size {job.size}", flush=True)


def text_parser(description: str | None) -> argparse.ArgumentParser:
    """The flags of the model and its data. The default shape is nanoGPT's for a CPU."""
    parser = trainer.new_parser(description, batch=12, lr=1e-3)
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="a text in place of Python's language reference")
    add("--layers", type=positive, default=4, help="transformer blocks")
    add("--heads", type=positive, default=4, help="attention heads")
    add("--width", type=positive, default=128, help="features of a token")
    add("--context", type=positive, default=64, help="bytes that the model sees")
    return parser


def new_parser() -> argparse.ArgumentParser:
    parser = text_parser(__doc__)
    optimizers = ["adam", "1bit-adam", "01-adam", "lamb", "1bit-lamb"]
    codecs = ["int4", "int8", "bf16", "fp16"]
    add = parser.add_argument
    add("--optimizer", choices=optimizers, default="adam", help="all but adam do without DDP")
    add("--warm-up", type=positive, default=15, help="per cent of the steps before the freeze")
    add("--shard", action="store_true", help="use FSDP2 in place of DDP")
    add("--compress", choices=["1bit", *codecs], help="a codec for the gradients")
    add("--compress-weights", choices=codecs, help="a codec for the weights that FSDP2 gathers")
    add("--elastic", action="store_true", help="go on when ranks die, and take new ones in")
    add("--min-size", type=positive, default=1, help="with fewer ranks, an elastic job waits")
    return parser


if __name__ == "__main__":
    args = new_parser().parse_args()
    if args.elastic:
        train_elastically(args)
    else:
        trainer.main(args, prepare)
