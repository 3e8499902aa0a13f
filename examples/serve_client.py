"""Start a server, load ResNet-50 in TensorFlow and in PyTorch, and send an image to each.

python serve_client.py IMAGE [MODEL]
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


def main(image: str, model: str = "resnet50") -> None:
    with tempfile.TemporaryDirectory() as repository:
        formats = {f"{model}-{framework}": framework for framework in ("tensorflow", "torch")}
        for name, framework in formats.items():
            toolkit.get(model, format=framework, output=Path(repository, name))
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
                answer = post(f"{server.url}/v1/models/{name}:predict", Path(image).read_bytes())
                print(name)
                for prediction in answer["predictions"][0]:
                    print(f"  {prediction['score']:6.1%}  {prediction['label']}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
