"""Serve ResNet-50 in TensorFlow and in PyTorch with no ports, and get the answers as futures.

python serve_in_process.py IMAGE [MODEL]
"""

import sys

import toolkit


def main(image: str, model: str = "resnet50") -> None:
    with toolkit.Server(
        model, backend="tensorflow,torch", http_port=None, grpc_port=None
    ) as server:
        futures = {name: server.predict(name, [image], top_k=5) for name in server.models}
        for name, future in futures.items():
            print(name)
            for prediction in future.result()[0]:
                print(f"  {prediction['score']:6.1%}  {prediction['label']}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
