"""Images for several CPUs, models and platforms, on a real engine and a real registry."""

import io
import json
import subprocess
import tarfile
from hashlib import sha256

import pytest

import toolkit
from tests import vision
from tests.waiting import wait_until
from toolkit.deploy import wheels
from toolkit.deploy.dockerfile import base_image_named
from toolkit.deploy.image import push_image
from toolkit.deploy.registry import push_index
from toolkit.errors import SystemFault
from toolkit.execution.container import ContainerSpec, create_container
from toolkit.execution.limits import Limits

pytestmark = pytest.mark.real

# It asks on each loopback address that the container has, over HTTP and gRPC.
CLIENT = """
import grpc, urllib.request
hosts = ["127.0.0.1"] + ["[::1]"] * ("lo" in open("/proc/net/if_inet6").read())
for host in hosts:
    grpc.channel_ready_future(grpc.insecure_channel(f"{host}:50051")).result(30)
    metrics = urllib.request.urlopen(f"http://{host}:8998/metrics").read().decode()
print(metrics)
"""


@pytest.fixture(scope="module")
def models(colour_bundle, text_bundle, embedder_bundle):
    int8 = toolkit.get(text_bundle.path, variant="int8", target="zen3").path
    return {"a": colour_bundle.path, "b": [text_bundle.path, int8], "c": embedder_bundle.path}


@pytest.fixture(scope="module")
def three(engine, models):
    return toolkit.build(models, target=["zen3", "zen4"], tags="toolkit-test:three")


def test_it_serves_its_models_as_openshift_runs_it(engine, three):
    assert [(own.name, own.checked) for own in three.models] == [(own, True) for own in "abbc"]
    container = engine.client.containers.run(
        three.id,
        detach=True,
        network_mode="none",
        sysctls={"net.ipv6.conf.lo.disable_ipv6": "0"},
        user="1000680000:0",
        read_only=True,
        tmpfs={"/tmp": ""},
        cap_drop=["ALL"],
        healthcheck={"interval": 10**9},
    )
    try:
        wait_until(lambda: container.reload() or container.health == "healthy", 90)
        asked = container.exec_run(["python", "-c", CLIENT])
        links = container.exec_run(
            ["sh", "-c", "stat -c %h /opt/toolkit/models/b/*/tokenizer.json"]
        )
        log = container.logs().decode()
    finally:
        container.remove(force=True)
    assert asked.exit_code == 0, asked.output
    lines = [own for own in asked.output.decode().splitlines() if own.startswith("toolkit_model_i")]
    assert ['variant="int8"' in own for own in lines] == [False, True, False]
    assert "b: chose int8 on onnxruntime" in log
    assert "The cores are divided" in log
    assert links.output.split() == [b"2", b"2"]


def test_when_one_model_of_three_changes_so_does_only_its_layer(engine, three, models, text_bundle):
    changed = toolkit.build(models | {"a": text_bundle.path}, target=["zen3", "zen4"], check=False)
    old, new = (engine.client.images.get(own.id).attrs["RootFS"] for own in (three, changed))
    differs = [a != b for a, b in zip(old["Layers"], new["Layers"], strict=True)]
    assert differs == [False] * (len(differs) - 3) + [True, False, False]


def test_a_model_that_does_not_start_in_the_image_gets_no_tag(engine, tmp_path, monkeypatch):
    # The module is on this machine's path, but belongs to no package.
    (tmp_path / "my_helpers.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "mine.py").write_text(f"import my_helpers\n{vision.PROCESSORS}")
    model, tag = vision.cell_segmenter(tmp_path / "net.onnx"), "toolkit-test:broken"
    with pytest.raises(SystemFault, match=r"(?s)not tagged.*my_helpers.*--package"):
        toolkit.build(model, processor=f"{tmp_path / 'mine.py'}:Cells", tags=tag)
    assert engine.local_image(tag) is None


def arm_base(engine, name):
    """Load an arm64 image that has the files by which a base is recognized, and no programs."""

    def archive(files):
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                if isinstance(content, str):
                    entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        return stream.getvalue()

    release = {"etc/os-release": b'ID=debian\nVERSION_ID="12"\n'}
    layer = archive(release | {"usr/bin/python3.11": b"", "usr/bin/python3": "python3.11"})
    layers = {"type": "layers", "diff_ids": [f"sha256:{sha256(layer).hexdigest()}"]}
    config = {"architecture": "arm64", "os": "linux", "rootfs": layers, "config": {}}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    files = {path: json.dumps(own).encode() for path, own in documents.items()}
    engine.client.images.load(archive(files | {"layer.tar": layer}))


def test_x86_and_arm_targets_are_pushed_as_one_index(engine, service, text_bundle, monkeypatch):
    registry = service("TOOLKIT_TEST_REGISTRY")
    if engine.arch != "amd64":
        pytest.skip("needs an x86 engine")
    base, tag = f"{registry}/base:both", f"{registry}/words:fleet"
    arm_base(engine, f"{base}-arm64")
    engine.client.images.get(base_image_named(None)).tag(f"{base}-amd64")
    push_index(base, {own: push_image(engine, f"{base}-{own}") for own in ("amd64", "arm64")}, {})

    # Nothing runs on Arm here, so one compiled package shows as much as all of them would.
    def fewer_for_arm(build, folder, wanted, platform, advance):
        is_arm = "aarch64" in platform[-1]
        real(build, folder, ["psutil", "pip"] if is_arm else wanted, platform, advance)

    real = wheels.pip.download
    monkeypatch.setattr(wheels.pip, "download", fewer_for_arm)
    # A further package keeps those few wheels apart from a real image's.
    only_arm = "psutil; platform_machine == 'aarch64'"
    options = {"target": ["graviton3", "zen3"], "base_image": base, "package": only_arm}
    built = toolkit.build(text_bundle.path, tags=tag, push=True, **options)
    checked = {own.platform: own.checked for own in built.models}
    assert checked == {"linux/amd64": True, "linux/arm64": False}
    inspect = ["docker", "manifest", "inspect", "--insecure", tag]
    listed = json.loads(subprocess.check_output(inspect))["manifests"]
    assert [own["platform"]["architecture"] for own in listed] == ["amd64", "arm64"]
    by_digest = f"{registry}/words@{built.digest}"
    assert engine.client.images.pull(by_digest).id == built.id
    engine.client.images.remove(by_digest)
    arm = engine.client.images.pull(by_digest, platform="linux/arm64")
    assert arm.attrs["Architecture"] == "arm64"
    with create_container(engine, ContainerSpec(arm.id, ["true"])) as container:
        content = b"".join(container.get_archive("/opt/toolkit/venv")[0])
    engine.client.images.remove(by_digest)
    with tarfile.open(fileobj=io.BytesIO(content)) as venv:
        assert venv.getmember("venv/bin/python").linkname == "/usr/bin/python3.11"
        library = venv.extractfile(next(own for own in venv if own.name.endswith(".so")))
        # This is the number of AArch64 in an ELF header.
        assert library.read(20)[18] == 183


def test_a_limit_that_the_engine_discards_is_an_error(engine, monkeypatch):
    # As Docker does on a kernel without the memory controller.
    def discarding(*arguments, host_config, **options):
        host_config |= {"Memory": 0, "MemorySwap": -1}
        created = real(*arguments, host_config=host_config, **options)
        return created | {"Warnings": ["Limitation discarded."]}

    spec = ContainerSpec(base_image_named(None), ["true"], Limits(cpus=1, memory_bytes=1 << 30))
    with create_container(engine, spec) as container:
        assert container.attrs["HostConfig"]["Memory"] == 1 << 30
    real = engine.client.api.create_container
    monkeypatch.setattr(engine.client.api, "create_container", discarding)
    refused = pytest.raises(SystemFault, match=r"cannot apply --memory. Limitation discarded")
    with refused, create_container(engine, spec):
        pass
