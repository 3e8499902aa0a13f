"""Whisper and wav2vec2 on real speech, against transformers and with OpenAI's client."""

import json
import re

import numpy as np
import pytest

import toolkit
from tests.reference import checkpoint_of
from tests.serving.servers import ANY_PORTS
from tests.sounds import write_sound
from toolkit.data import Columns
from toolkit.data.audio.decoding import open_sound
from toolkit.data.audio.listing import read_recordings
from toolkit.errors import InputError
from toolkit.tasks.generation.text_metrics import error_rates

pytestmark = pytest.mark.real

ENGINES = ("ctranslate2", "openvino-genai")
TRANSCRIBE = """
import json, sys, numpy, torch, transformers
processor = transformers.AutoProcessor.from_pretrained(sys.argv[1])
is_whisper = "whisper" in sys.argv[1]
loader = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
model, texts = loader.from_pretrained(sys.argv[1]), []
for samples in numpy.load(sys.argv[2]).values():
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        ids = model.generate(**inputs) if is_whisper else model(**inputs).logits.argmax(-1)
    texts += processor.batch_decode(ids, skip_special_tokens=is_whisper)
print(json.dumps([text.strip() for text in texts]))
"""
CLIENT = """
import json, os, sys
os.environ["NO_PROXY"] = "127.0.0.1"
import openai
create = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none").audio.transcriptions.create
asked = dict(model="whisper-tiny", file=("a.flac", open(sys.argv[2], "rb").read()))
refusals = []
for more in ({"prompt": "names"}, {"file": ("a.wav", b"no sound")}, {"language": "xx"}):
    try:
        create(**asked | more)
    except openai.BadRequestError as error:
        refusals.append(error.body["message"])
print(json.dumps({
    "text": create(**asked).text,
    "srt": create(**asked, response_format="srt", language="en"),
    "language": create(**asked, response_format="verbose_json").language,
    "refusals": refusals,
}))
"""


@pytest.fixture(scope="module")
def clips(shared):
    return read_recordings(shared / "data/librispeech/test", Columns()).sample(8)


def samples_of(path):
    with open_sound(path, 16_000) as recording:
        return np.concatenate(list(recording.blocks))


@pytest.mark.parametrize(
    ("model", "backend"), [*(("whisper-tiny", own) for own in ENGINES), ("wav2vec2-base", None)]
)
def test_the_words_are_transformers(in_transformers, clips, tmp_path, model, backend):
    paths = clips.inputs[:2]
    np.savez(tmp_path / "samples.npz", *(arrays := list(map(samples_of, paths))))
    wanted = json.loads(in_transformers(TRANSCRIBE, checkpoint_of(model), tmp_path / "samples.npz"))
    with toolkit.pipeline("automatic-speech-recognition", model, backend=backend) as transcribe:
        assert transcribe(paths) == [{"text": own} for own in wanted]
        assert transcribe({"array": arrays[0], "sampling_rate": 16_000}) == {"text": wanted[0]}
        assert transcribe(np.zeros(48_000, "f4")) == transcribe(np.zeros(0, "f4")) == {"text": ""}
        with pytest.raises(InputError, match="cannot be read as sound"):
            transcribe(b"no sound")


@pytest.mark.parametrize("backend", ENGINES)
def test_a_long_recording_gets_subtitles_and_none_for_its_noise(cli, clips, tmp_path, backend):
    noise = np.random.default_rng(0).normal(0, 0.003, 35 * 16_000).astype("f4")
    speech = np.concatenate(list(map(samples_of, clips.inputs)))
    talk = write_sound(tmp_path / "talk.mp3", np.tile(np.concatenate([noise, speech]), (2, 1)))
    options = "--backend", backend, "--output", tmp_path / "talk.srt"
    assert cli("run", "whisper-tiny", talk, *options).code == 0
    pattern = r"\d+\n00:(\d\d):(\d\d),\d{3} --> \S+\n(.+)\n\n"
    cues = re.findall(pattern, (tmp_path / "talk.srt").read_text())
    starts = [60 * int(minutes) + int(seconds) for minutes, seconds, _ in cues]
    assert starts == sorted(starts) and 33 <= starts[0] <= 36
    assert starts[-1] > 25 + len(speech) / 16_000
    pair = " ".join(text for *_, text in cues), " ".join(clips.labels)
    assert error_rates([pair])["wer"].points < 40


def test_openais_client_gets_a_transcript(in_search_clients, clips):
    with toolkit.Server(["whisper-tiny"], instances=1, **ANY_PORTS) as server:
        found = json.loads(in_search_clients(CLIENT, server.url, clips.inputs[0]))
    assert error_rates([(found["text"], clips.labels[0])])["wer"].points < 40
    assert found["srt"].startswith("1\n00:00:0") and found["language"] == "en"
    for message, phrase in zip(found["refusals"], ["'prompt'", "as sound", "'xx'"], strict=True):
        assert phrase in message


def test_tune_confirms_on_recordings_that_it_did_not_choose_on(clips, tmp_path):
    rows = sorted(zip(clips.inputs, clips.labels, strict=True), key=lambda own: len(own[1]))[:6]
    lines = [json.dumps({"path": path, "text": text}) for path, text in rows]
    (data := tmp_path / "clips.jsonl").write_text("\n".join(lines))
    options = {"backend": "openvino-genai", "max_drop": 10, "output": tmp_path / "tuned"}
    result = toolkit.tune("whisper-tiny", data, **options)
    assert sorted((*result.split.search, *result.split.confirm)) == list(range(6))
    scored = {own.name: own.search for own in result.candidates}
    assert result.metric == "wer" and scored["float"].drop.value == 0
    int8 = scored["int8 per row"]
    assert int8.drop.value == pytest.approx(int8.value - scored["float"].value)
    assert any(own.search and own.positions for own in result.candidates)
    assert result.chosen.name == "float" or result.chosen.confirmed.drop.value <= 10
    (row,) = toolkit.bench(result.path, duration=0.1, data=data).rows
    assert row.bundle_checksum == result.chosen.bundle_checksum and row.real_time_factor.value > 0
