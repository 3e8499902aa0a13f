"""What an image holds for several CPUs and models, and which Bundle it picks on each CPU."""

import json
import os
import platform
import shutil
import sys
from dataclasses import replace

import pytest
import yaml

import toolkit
from tests.serving.servers import ANY_PORTS, ask
from toolkit import start
from toolkit.bundle import Target, Tuning, write_info
from toolkit.deploy import context
from toolkit.deploy.bases import Base
from toolkit.deploy.planning import ImageOptions, image_specs
from toolkit.errors import InputError, SystemFault
from toolkit.models.tuned import machine_kind

X86 = ["zen3", "zen4", "sapphirerapids"]
NARROW, WIDE = "int8-onnxruntime-zen3", "int8-onnxruntime-zen4"


def specs_of(model, **options):
    return image_specs(ImageOptions.from_arguments(model, options))


def chosen_on(spec, cpu):
    return spec.choices_of(spec.models[0]).choose(toolkit.detect(cpu))


def tuned_copy(bundle, folder, cpu, backend="onnxruntime", speedup=1.0, **changes):
    """A copy of a Bundle, with the evidence that `tune` would leave on that CPU."""
    machine = toolkit.detect(cpu)
    evidence = {"machine": machine.to_json(), "chosen": {"speedup": {"value": speedup}}}
    layout = {"threads": 1, "instances": 1, "batch": 1, "is_widest": False}
    named = {"machine": machine.summary(), "machine_kind": machine_kind(machine)}
    tuning = Tuning(goal="latency", backend=backend, evidence=evidence, **layout, **named)
    bundle.copy_files(folder)
    write_info(folder, bundle.info.model_copy(update={"tuning": tuning, **changes}))
    return folder


@pytest.fixture(scope="module")
def fleet(text_bundle):
    (spec,) = specs_of(text_bundle.path, variant="int8", target=X86)
    return spec


@pytest.fixture
def model_folder(fleet, tmp_path, monkeypatch):
    """The model's folder, as the image has it."""
    monkeypatch.setattr(context, "wheels_for", lambda *_: tmp_path / "no wheels")
    files = context.assemble(fleet, Base("3.12", 36))
    context.write_folder({k: v for k, v in files.items() if k.startswith("model/")}, tmp_path)
    return tmp_path / "model"


def test_targets_share_weights_that_suit_them_and_identical_files_are_there_once(model_folder):
    assert sorted(own.name for own in model_folder.iterdir()) == ["choices.json", NARROW, WIDE]
    narrow, wide = model_folder / NARROW, model_folder / WIDE
    bits = [json.loads((own / "bundle.json").read_text())["quantization"] for own in (narrow, wide)]
    assert [own["weight_bits"] for own in bits] == [7, 8]
    assert (narrow / "tokenizer.json").samefile(wide / "tokenizer.json")
    assert not (narrow / "model.onnx").samefile(wide / "model.onnx")


@pytest.mark.parametrize(
    ("capture", "folder"),
    [
        ("epyc-7r13-milan-2s.lscpu", NARROW),
        ("xeon-6130-skylake-2s-nosmt.cpuinfo", NARROW),
        ("xeon-e5-2680v3-haswell-offline-cpus.tar.gz", NARROW),
        ("xeon-6230-cascadelake-2s-snc.tar.gz", WIDE),
        ("core-i7-1270p-alderlake-hybrid.tar.gz", WIDE),
        ("epyc-9b45-turin-vm.lscpu", WIDE),
    ],
)
def test_8_bit_weights_are_chosen_only_where_they_cannot_overflow(fleet, shared, capture, folder):
    assert chosen_on(fleet, shared / "cpus" / capture).choice.folder == folder


def test_the_entry_point_says_what_it_chose_and_refuses_a_cpu_that_nothing_suits(
    model_folder, capsys
):
    env = {"TOOLKIT_CHOICES": str(model_folder)}
    variables = start.choose(toolkit.detect("haswell"), env)
    assert variables["TOOLKIT_MODEL_FILE"] == str(model_folder / NARROW / "model.onnx")
    assert f"words: chose int8 on onnxruntime ({NARROW})" in capsys.readouterr().err
    with pytest.raises(SystemFault, match=r"for zen3, zen4, sapphirerapids.*lacks sse4_2"):
        start.choose(toolkit.detect("k10"), env)


x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the Bundles are for x86")


@x86
def test_the_server_comes_to_the_same_choice_and_shows_it(model_folder, fleet):
    folder = chosen_on(fleet, None).choice.folder
    with toolkit.Server(model_folder, **ANY_PORTS) as server:
        metrics = ask(server.url, "/metrics")[1].decode()
    (line,) = (own for own in metrics.splitlines() if own.startswith("toolkit_model_info"))
    labels = {"variant": "int8", "backend": "onnxruntime", "target": folder.rpartition("-")[2]}
    assert all(f'{name}="{value}"' in line for name, value in labels.items())


@x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs QEMU's user mode")
def test_an_emulated_cpu_gets_what_is_right_there(model_folder, cli):
    # /proc/cpuinfo goes on describing the host.
    def started_on(cpu):
        program = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-m", "toolkit.start"]
        env = {"TOOLKIT_CHOICES": str(model_folder)}
        return cli("printenv", "TOOLKIT_MODEL", program=program, env=env)

    assert started_on("Haswell").out == f"{model_folder / NARROW}\n"
    started_on("core2duo").refused(3, "lacks sse4_2")


def test_tuning_decides_before_any_rule(text_bundle, tmp_path):
    int8 = toolkit.get(text_bundle.path, variant="int8", target="zen3").bundle
    bf16 = {"variant": "bf16", "target": Target(name="spr", any_features=("avx512_bf16",))}
    bundles = [
        tuned_copy(int8, tmp_path / "a", "zen3"),
        tuned_copy(text_bundle, tmp_path / "b", "icelake"),
        tuned_copy(text_bundle, tmp_path / "c", "sapphirerapids", "openvino", **bf16),
        tuned_copy(text_bundle, tmp_path / "d", "neoverse_v1"),
    ]
    spec, arm = specs_of(bundles)
    assert spec.target_names == ["zen3", "icelake", "sapphirerapids"]
    assert spec.backend_names == ["onnxruntime", "openvino"]
    assert [own.bundle.path.name for own in arm.alternatives] == ["d"]
    expected = {
        "zen3": "int8-onnxruntime-zen3",
        "haswell": "int8-onnxruntime-zen3",
        "icelake": "float-onnxruntime-icelake",
        # It has bf16, but not the AMX on which bf16 was found to be the fastest.
        "zen4": "float-onnxruntime-icelake",
        "sapphirerapids": "bf16-openvino-sapphirerapids",
    }
    assert {cpu: chosen_on(spec, cpu).choice.folder for cpu in expected} == expected


def test_of_two_that_were_tuned_on_one_cpu_the_faster_wins(text_bundle, tmp_path):
    slow = tuned_copy(text_bundle, tmp_path / "a", "zen4", speedup=1.1)
    fast = tuned_copy(text_bundle, tmp_path / "b", "zen4", "openvino", speedup=1.4)
    assert chosen_on(specs_of([slow, fast])[0], "zen4").choice.backend == "openvino"


def test_without_tuning_int8_is_chosen_where_it_has_fast_kernels(text_bundle):
    int8 = toolkit.get(text_bundle.path, variant="int8", target="zen3").path
    (spec,) = specs_of({"net": [text_bundle.path, int8]}, target=["westmere", "zen3"])
    assert [chosen_on(spec, cpu).choice.variant for cpu in ("westmere", "zen3")] == [
        "float",
        "int8",
    ]
    assert spec.command == ["toolkit", "serve", "/opt/toolkit/model", "--name=net"]


def test_a_target_that_no_bundle_suits_is_refused(text_bundle):
    wide = [toolkit.get(text_bundle.path, variant="int8", target=cpu).path for cpu in X86[1:]]
    with pytest.raises(InputError, match="could overflow on zen3"):
        specs_of(wide, target=X86)


def test_different_models_are_not_taken_for_alternatives(text_bundle, colour_bundle, words):
    with pytest.raises(InputError, match="not the same task and classes"):
        specs_of({"net": [text_bundle.path, colour_bundle.path]})
    with pytest.raises(InputError, match="share the name words"):
        specs_of([words.model, text_bundle.path])


def test_each_model_has_a_layer_and_a_name(cli, text_bundle, colour_bundle):
    text = cli("dockerfile", text_bundle.path, colour_bundle.path, "--name", "a,b").out
    assert "COPY models/a /\nCOPY models/b /\n" in text
    assert '"/opt/toolkit/models/a", "/opt/toolkit/models/b", "--name=a,b"]' in text


def test_a_compiled_build_is_for_the_flags_that_all_targets_have():
    text = toolkit.dockerfile(backend="llama.cpp", target=["zen4", "alderlake"])
    needed = text.partition('TOOLKIT_NEEDED_FEATURES="')[2].partition('"')[0].split()
    assert "avx2" in needed
    assert not [flag for flag in needed if "avx512" in flag or "vnni" in flag]


def test_a_pod_may_run_on_any_node_that_has_a_choice(text_bundle):
    options = {"image": "net:1", "variant": "int8", "target": ["zen4", "zen3", "graviton3"]}
    pod = next(yaml.safe_load_all(toolkit.kube(text_bundle.path, **options)))
    pod = pod["spec"]["template"]["spec"]
    affinity = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = [term["matchExpressions"] for term in affinity["nodeSelectorTerms"]]
    assert [[own["values"] for own in term] for term in terms] == [[["amd64"]], [["arm64"]]]
    assert not [word for word in pod["containers"][0]["args"] if "--variant" in word]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["get", "model", "resnet50"], "one CPU"),
        (["tune", "resnet50", "--data", os.devnull], "one CPU"),
        (["dockerfile"], "one architecture"),
    ],
)
def test_no_command_drops_a_repeated_target(cli, arguments, phrase):
    cli(*arguments, "--target", "zen3", "--target", "graviton3").refused(2, phrase)


def test_a_single_bundle_for_a_single_target_is_the_models_folder_itself(fleet, text_bundle):
    (spec,) = specs_of(text_bundle.path)
    assert spec.command == ["toolkit", "serve", "/opt/toolkit/model", "--variant=float"]
    assert not spec.has_choices
    assert replace(spec, targets=fleet.targets).has_choices
