"""Start a server, load ResNet-50 in TensorFlow and in PyTorch, and send a photo to each.

python serve_client.py PHOTO [MODEL]
"""

import json
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import toolkit


def post(url: str, body: bytes = b"") -> Any:
    # No proxy, as the server is on this machine.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, body, timeout=600) as response:
        return json.load(response)


def main(photo: str, model: str = "resnet50") -> None:
    with tempfile.TemporaryDirectory() as repository:
        formats = {f"{model}-{own}": own for own in ("tensorflow", "torch")}
        for name, own in formats.items():
            toolkit.get(model, format=own, output=Path(repository, name))
        # A torch program is a pickle. This one was made just above.
        with toolkit.Server(
            repository=repository,
            preload=False,
            allow_load=True,
            trust_pickle=True,
            http_port=0,
            grpc_port=None,
        ) as server:
            for name in formats:
                post(f"{server.url}/v2/repository/models/{name}/load")
                answer = post(f"{server.url}/v1/models/{name}:predict", Path(photo).read_bytes())
                print(name)
                for own in answer["predictions"][0]:
                    print(f"  {own['score']:6.1%}  {own['label']}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
