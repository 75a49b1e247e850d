"""The plugin's own HTTP/2 and protobuf, against grpcio and the generated stubs."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cni import grpc as client
from ipamd.server.stubs.ipamd_pb2 import CniReply, CniRequest
from tests import seeds


@pytest.fixture(scope="module", params=[1024, 65535, 1 << 22], ids="window {}".format)
def socket_path(request, tmp_path_factory):
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
        "Fail": grpc.unary_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.INTERNAL, "no")
        ),
    }
    options = [("grpc.http2.lookahead_bytes", request.param)]
    server = grpc.server(ThreadPoolExecutor(2), options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", handlers)])
    path = str(tmp_path_factory.mktemp("grpc") / "s")
    server.add_insecure_port(f"unix:{path}")
    server.start()
    yield path
    server.stop(0).wait()


@settings(max_examples=seeds.scaled(25))
@given(size=st.sampled_from([0, 16379, 16380, 65530, 65531]) | st.integers(0, 1 << 20))
def test_a_message_of_any_size_comes_back_whole(socket_path, size):
    message = (bytes(range(251)) * (size // 251 + 1))[:size]
    assert client.call(socket_path, b"/t/Echo", message, 60) == message


@pytest.mark.parametrize("method", [b"/t/Fail", b"/t/Unknown"])
def test_a_call_that_ends_without_a_reply_is_an_os_error(socket_path, method):
    with pytest.raises(ConnectionError):
        client.call(socket_path, method, b"x", 60)


@given(st.lists(st.binary()), st.binary(max_size=300), st.integers(0, 2**32 - 1))
def test_its_protobuf_agrees_with_the_generated_stubs(environment, data, status):
    encoded = b"".join(client.encode(1, entry) for entry in environment) + client.encode(2, data)
    assert CniRequest.FromString(encoded) == CniRequest(environment=environment, stdin=data)
    integers, others = client.decode(CniReply(exit_status=status, stdout=data).SerializeToString())
    assert (integers.get(1, 0), others.get(2, b"")) == (status, data)


@pytest.mark.parametrize("message", [b"\x08", b"\x08\x80", b"\x12\x05ab", b"\xff" * 11])
def test_a_malformed_reply_is_an_os_error(message):
    with pytest.raises(ConnectionError):
        client.decode(message)


def test_a_frame_for_a_stream_that_does_not_exist_is_ignored():
    near, far = socket.socketpair()
    with near, far:
        window_update = b"\0\0\4\x08\0\0\0\0\x09\0\0\0\1"
        far.sendall(window_update + b"\0\0\6\0\0\0\0\0\1\0\0\0\0\1x")
        assert client.exchange(near, b"/t/Echo", b"", 5) == b"x"
