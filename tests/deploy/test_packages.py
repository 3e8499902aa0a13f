"""The packages of an image, and its bill of materials."""

import json
import pickle
from hashlib import sha256

import numpy as np
import pytest
import sklearn
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from sklearn.linear_model import LogisticRegression

import toolkit
from tests import vision
from tests.builds.test_environments import write_wheel
from toolkit.builds.catalog import Build
from toolkit.bundle import Accuracy, Source, write_info
from toolkit.convert.sklearn.libraries import libraries_of
from toolkit.deploy import wheels
from toolkit.deploy.bases import Base
from toolkit.deploy.packages import given_packages
from toolkit.errors import InputError, SystemFault

ON_SKLEARN = {"backend": "sklearn", "trust_pickle": True}


def packages_in(dockerfile):
    return dockerfile.partition('toolkit.packages="')[2].partition('"')[0].split()


def saved_by(version, path):
    """Pickle an estimator as that release of scikit-learn would."""
    rows = np.random.default_rng(0).normal(size=(40, 3))
    estimator = LogisticRegression().fit(rows, rows[:, 0] > 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", version)
        path.write_bytes(pickle.dumps(estimator))
    return path


def test_an_estimator_gets_the_release_that_saved_it_unless_the_user_names_another(tmp_path):
    old, older = saved_by("1.8.0", tmp_path / "a.pkl"), saved_by("1.7.2", tmp_path / "b.pkl")
    found = packages_in(toolkit.dockerfile(old, **ON_SKLEARN))
    assert [own for own in found if "scikit" in own] == ["scikit-learn==1.8.0"]
    with pytest.raises(InputError, match=r"a needs scikit-learn==1.8.0, but b needs .*1.7.2"):
        toolkit.dockerfile([old, older], **ON_SKLEARN)
    text = toolkit.dockerfile([old, older], package="Scikit_Learn>=1.8.1,<1.9", **ON_SKLEARN)
    assert [own for own in packages_in(text) if "scikit" in own] == []


def test_libraries_are_found_in_every_part_of_an_estimator_and_every_kind_of_file(tmp_path):
    import joblib
    import pandas
    import skops.io

    estimator = LogisticRegression()
    estimator.table_ = {"deep": [pandas.Series([1])]}
    assert libraries_of(estimator) == {
        "scikit-learn": sklearn.__version__,
        "pandas": pandas.__version__,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.6.1")
        joblib.dump(LogisticRegression(), tmp_path / "a.joblib", compress=3)
        skops.io.dump(LogisticRegression(), tmp_path / "a.skops")
    for name in ("a.joblib", "a.skops"):
        assert libraries_of(estimator, tmp_path / name)["scikit-learn"] == "1.6.1"


def test_a_processor_brings_what_it_imports(tmp_path):
    import orjson

    (tmp_path / "mine.py").write_text(f"import orjson\n{vision.PROCESSORS}")
    model = vision.cell_segmenter(tmp_path / "net.onnx")
    text = toolkit.dockerfile(model, processor=f"{tmp_path / 'mine.py'}:Cells")
    assert packages_in(text)[1:] == [f"orjson=={orjson.__version__}"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requirements_file_as_tools_write_it(tmp_path, encoding):
    write_wheel(tmp_path / "sub")
    (tmp_path / "sub" / "more.txt").write_text("tiny_frame-1.0-py3-none-any.whl")
    lines = ["# pinned", "", "six==1.17.0 \\", f"    --hash=sha256:{'a' * 64}", "    # via x"]
    lines += ["idna>=3 ; python_version >= '3'  # why", "-r sub/more.txt"]
    (tmp_path / "in.txt").write_text("\r\n".join(lines), encoding)
    found = given_packages("attrs", tmp_path / "in.txt")
    assert list(map(str, found)) == ["attrs", "six==1.17.0", "idna>=3", "tiny-frame==1.0"]
    assert found[1].hashes == ("a" * 64,)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("six=1.0", "line 2: 'six=1.0' is not a package"),
        ("--index-url https://me:secret@example.com", "line 2: pip's option '--index-url'"),
        ("git+https://me:secret@example.com/a.git", "not a package or a wheel"),
        ("absent-1-py3-none-any.whl", "there is no file"),
        ("-r in.txt", "includes itself"),
    ],
)
def test_a_bad_requirement_is_refused_with_its_line(cli, tmp_path, line, phrase):
    (tmp_path / "in.txt").write_text(f"idna\n{line}\n")
    ran = cli("build", "--requirements", tmp_path / "in.txt")
    ran.refused(2, phrase)
    assert "secret" not in ran.err


@pytest.fixture
def gathered(tmp_path, home, monkeypatch):
    """Gather the wheels for Arm from a local folder, which has only tiny-frame."""
    wheel = write_wheel(tmp_path / "index")

    def download(build, folder, wanted, *rest):
        real(build, folder, [own for own in wanted if "tiny" in own], *rest)
        (folder / "pip-1-py3-none-any.whl").write_bytes(wheel.read_bytes())

    real = wheels.pip.download
    monkeypatch.setattr(wheels.pip, "download", download)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    build = Build("tiny", ("tiny-frame",), str)
    return lambda text: wheels.gather_wheels(
        build, Base("3.12", 36), "aarch64", packages=given_packages(text, None)
    )


def test_hashes_and_markers_are_applied_for_the_image(gathered):
    with pytest.raises(InputError, match="none of the hashes"):
        gathered(f"tiny-frame --hash=sha256:{'0' * 64}")
    with pytest.raises(SystemFault, match=r"no wheel of tiny-other for aarch64 .* glibc 2.36"):
        gathered("tiny-other; platform_machine == 'aarch64'")
    assert list(wheels.wheels_in(gathered("tiny-other; platform_machine == 'x86_64'"))) == [
        "tiny-frame"
    ]


def test_the_bill_of_materials_is_valid_and_complete(text_bundle, tmp_path, monkeypatch):
    wheel = write_wheel(tmp_path / "wheels")
    for module in ("toolkit.deploy.context", "toolkit.commands.build"):
        monkeypatch.setattr(f"{module}.wheels_for", lambda *_: wheel.parent)
    int8 = toolkit.get(text_bundle.path, variant="int8", target="zen3").bundle
    drops = {"drop": 0.5, "drop_low": 0.1, "drop_high": 0.9}
    accuracy = Accuracy(data="reviews", metric="accuracy", samples=10**6, value=91.5, **drops)
    source = Source(name="words", license="apache-2.0")
    int8.copy_files(folder := tmp_path / "int8")
    write_info(folder, int8.info.model_copy(update={"accuracy": accuracy, "source": source}))
    built = toolkit.build(
        [folder, text_bundle.path],
        target=["zen3", "graviton3"],
        base_image="debian:12",
        context=tmp_path / "context",
        sbom=tmp_path / "sbom.json",
    )
    assert built.platform == "linux/amd64,linux/arm64"
    assert "linux/arm64" in (tmp_path / "context/arm64/Dockerfile").read_text()
    text, validator = (tmp_path / "sbom.json").read_text(), JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(text) is None
    assert validator.validate_str(text.replace("SHA-256", "SHA-257")) is not None
    components = {(own["name"], own.get("version")): own for own in json.loads(text)["components"]}
    package, model = components["tiny-frame", "1.0"], components["words", "int8"]
    assert package["purl"] == "pkg:pypi/tiny-frame@1.0"
    for component, file in ((package, wheel), (model, folder / "model.onnx")):
        assert component["hashes"][0]["content"] == sha256(file.read_bytes()).hexdigest()
    assert model["licenses"] == [{"expression": "Apache-2.0"}]
    metrics = model["modelCard"]["quantitativeAnalysis"]["performanceMetrics"]
    assert [own["value"] for own in metrics] == ["91.5", "0.5"]
    assert ("words", "float") in components
