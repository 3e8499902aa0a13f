"""The server's queue and workers with no HTTP: ResNet-50 in TensorFlow and PyTorch, by futures.

python serve_in_process.py PHOTO [MODEL]
"""

import sys

import toolkit


def main(photo: str, model: str = "resnet50") -> None:
    with toolkit.Server(
        model, backend="tensorflow,torch", http_port=None, grpc_port=None
    ) as server:
        futures = {name: server.predict(name, [photo], top_k=5) for name in server.models}
        for name, future in futures.items():
            print(name)
            for own in future.result()[0]:
                print(f"  {own['score']:6.1%}  {own['label']}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
