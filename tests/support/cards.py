"""What a test host's /sys says of its network cards. Other hosts and the machine see none of it."""

import tempfile


def set_speed(host, interface, megabits):
    with tempfile.NamedTemporaryFile("w") as file:
        print(megabits, file=file, flush=True)
        host.configure(f"mount --bind {file.name} /sys/class/net/{interface}/speed")


def set_rdma_card(host, state="4: ACTIVE"):
    """List a card called mlx5_0, through which nothing can be sent. Add interfaces before this."""
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    with tempfile.TemporaryDirectory() as copy:
        host.configure(
            f"cp -a /sys/class/net {copy}",
            "mount -t tmpfs tmpfs /sys/class",
            f"cp -a {copy}/net /sys/class",
            f"mkdir -p {port} && echo '{state}' > {port}/state",
        )
