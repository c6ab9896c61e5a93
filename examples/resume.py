"""A DDP job that survives the death of a rank, by starting again from its last checkpoint.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/resume.py run.pt --kill-at 150

When a rank dies, the others raise PeerLostError and exit, and torchrun starts them all again.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import mixcomm.torch  # noqa: F401  (registers the backend "mixcomm")


def batch(step: int) -> tuple[Tensor, Tensor]:
    """It depends on the step and the rank alone, so a resumed run sees the same data."""
    random = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(64, 8, generator=random)
    return x, x.sin().sum(1, keepdim=True)


def save(state: dict[str, object], path: Path) -> None:
    """A death in the middle of this leaves the previous checkpoint whole."""
    draft = path.with_name(f"{path.name}.part")
    torch.save(state, draft)
    draft.replace(path)


def train(checkpoint: Path, steps: int, save_every: int, kill_at: int | None = None) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    leader, done = dist.get_rank() == 0, 0

    # Rank 0 reads for all, so the hosts need share no file system.
    found = [torch.load(checkpoint) if leader and checkpoint.exists() else None]
    dist.broadcast_object_list(found)
    if state := found[0]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        if leader:
            print(f"resuming after step {done}", flush=True)

    ddp = DistributedDataParallel(model)
    for step in range(done + 1, steps + 1):
        x, y = batch(step)
        loss = nn.functional.mse_loss(ddp(x), y)
        if step == kill_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if leader and (step % save_every == 0 or step == steps):
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state, checkpoint)
            print(f"step {step}  loss {loss.item():.4f}  saved", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path, help="the file to save to and resume from")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="kill the last rank, once")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be 1 or more")
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"

    dist.init_process_group("mixcomm")
    train(args.checkpoint, args.steps, args.save_every, None if restarted else args.kill_at)
    dist.destroy_process_group()
