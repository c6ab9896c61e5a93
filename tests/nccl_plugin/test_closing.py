"""What the plugin logs at the end, and that it leaves nothing behind."""

import pytest

from tests.nccl_plugin.proxy import VERSIONS, connect, eventually, transfer

NO_TRAFFIC = "INFO NET/mixcomm: no traffic crossed a network"


def end_job(proxy, ending):
    if ending == "unload":
        proxy.call("finalize", 0)
        proxy.call("unload")
    else:
        proxy.exit()


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("ending", ["unload", "exit"])
def test_an_unused_plugin_says_so_once(start, version, ending):
    proxy = start(version=version)
    end_job(proxy, ending)
    loaded, closing = proxy.log
    assert loaded.startswith("INFO NET/mixcomm: loaded, with 8 TCP streams a connection")
    assert closing.startswith(NO_TRAFFIC)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("ending", ["unload", "exit"])
def test_the_last_connection_ends_the_threads_and_logs_the_bytes_once(start, version, ending):
    proxy = start(version=version, MIXCOMM_TCP_STREAMS=2)
    ends = connect(proxy, proxy)
    transfer(ends, [1000])
    eventually(lambda: proxy.workers() == 1)
    for end in ends:
        end.close()
    eventually(lambda: proxy.workers() == proxy.sockets() == 0)
    report = [
        "INFO NET/mixcomm: in all, sent 1000 bytes and received 1000",
        "INFO NET/mixcomm: stream 0 sent 1000 bytes and received 1000",
        "INFO NET/mixcomm: stream 1 sent 0 bytes and received 0",
    ]
    assert proxy.log[1:] == report
    end_job(proxy, ending)
    assert proxy.log[1:] == report


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("ending", ["unload", "exit"])
def test_a_connection_is_left_open(start, version, ending):
    proxy = start(version=version)
    transfer(connect(proxy, proxy), [300_000])
    end_job(proxy, ending)
    assert [sum(each) for each in zip(*proxy.traffic(), strict=True)] == [300_000] * 2
    if ending == "unload":
        eventually(lambda: proxy.workers() == proxy.sockets() == 0)


def test_finalize_closes_what_its_own_communicator_has_left(start):
    proxy = start()
    kept = connect(proxy, proxy)
    (aborted,) = proxy.call("init")
    _, handle = proxy.call("listen")
    assert proxy.call("connect", handle) == []
    proxy.call("finalize", aborted)
    assert proxy.sockets() == 2 * 8
    assert len(proxy.log) == 1
    transfer(kept, [300_000])


def test_loading_again(start):
    proxy = start()
    end_job(proxy, "unload")
    proxy.call("init")
    transfer(connect(proxy, proxy), [300_000])
    assert sum("loaded" in line for line in proxy.log) == 2
