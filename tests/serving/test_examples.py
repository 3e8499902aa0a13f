import json
import subprocess
import sys
from pathlib import Path

import pytest

import toolkit

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.real
@pytest.mark.parametrize("script", ["serve_client.py", "serve_in_process.py"])
def test_both_frameworks_print_the_pipelines_top_five(shared, script):
    photo = shared / "data/awkward_images/flower.webp"
    with toolkit.pipeline(model="resnet50") as classify:
        wanted = [own["label"] for own in classify(photo)]
    lines = output_of(sys.executable, EXAMPLES / script, photo).splitlines()
    assert lines[::6] == ["resnet50-tensorflow", "resnet50-torch"]
    assert [line.partition("%  ")[2] for line in lines if "%" in line] == wanted * 2


def test_the_cpp_client(server, colours, tmp_path):
    output_of("cmake", "-S", EXAMPLES / "cpp_client", "-B", tmp_path)
    output_of("cmake", "--build", tmp_path)
    place = server.url.removeprefix("http://").split(":")
    found = output_of(tmp_path / "client", *place, "colours", next(colours.data.glob("blue/*")))
    assert json.loads(found)["predictions"][0][0]["label"] == "blue"
