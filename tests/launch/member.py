"""A rank for the tests here: it joins, uses every link, and prints what it found as JSON."""

import json
import os
import socket
import sys

from mixcomm._bootstrap import join
from mixcomm.errors import CommError
from mixcomm.settings import load_settings


def check_links(member):
    """Every link leads to the rank that it should, with nothing of start-up left in it."""
    assert sorted(member.links) == [rank for rank in range(member.size) if rank != member.rank]
    for peer, link in member.links.items():
        link.settimeout(30)
        link.sendall(bytes([member.rank, peer]))
    for peer, link in member.links.items():
        assert link.recv(2) == bytes([peer, member.rank])
        on_one_host = member.hosts[peer] == member.hosts[member.rank]
        assert (link.family == socket.AF_UNIX) == on_one_host
        assert on_one_host or link.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def close_links(member):
    for link in member.links.values():
        link.close()


def say(**facts):
    os.write(1, f"{json.dumps(facts)}\n".encode())


def join_and_say(**settings):
    try:
        member = join(load_settings(**settings))
    except CommError as error:
        say(error=type(error).__name__, ranks=error.ranks, message=str(error))
        return
    check_links(member)
    close_links(member)
    say(
        **{
            name: value
            for name, value in vars(member).items()
            if name not in ("links", "listeners")
        }
    )


if __name__ == "__main__":
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1):
        join_and_say()
