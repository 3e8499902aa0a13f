"""A server that reads each request and answers at once, to show what a client itself costs.

python instant_server.py PORT LOGITS
"""

import json
import re
import socket
import sys
import threading

port, count = map(int, sys.argv[1:])
output = {"name": "logits", "datatype": "FP32", "shape": [1, count]}
document = json.dumps({"outputs": [output | {"parameters": {"binary_data_size": 4 * count}}]})
REPLY = (
    f"HTTP/1.1 200 OK\r\nContent-Length: {len(document) + 4 * count}\r\n"
    f"Inference-Header-Content-Length: {len(document)}\r\n\r\n{document}"
).encode() + bytes(4 * count)


def answer(link: socket.socket) -> None:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer = bytearray(1 << 20)
    with link:
        while start := link.recv(4096):
            head, _, body = start.partition(b"\r\n\r\n")
            length = re.search(rb"\ncontent-length: (\d+)", head.lower())
            left = int(length[1]) - len(body) if length else 0
            while left > 0 and (size := link.recv_into(buffer, min(left, len(buffer)))):
                left -= size
            link.sendall(REPLY)


with socket.create_server(("127.0.0.1", port)) as listener:
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],)).start()
