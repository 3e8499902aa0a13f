"""The parts of the speech and generation tasks that need no engine."""

import jiwer
import numpy as np
import pytest
import sacrebleu
from scipy.special import log_softmax, rel_entr, softmax
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.sounds import tone, write_sound
from toolkit.backends.engines.interface import Segment
from toolkit.bundle import Bundle
from toolkit.bundle.generation import AudioSettings, Generation
from toolkit.data import Columns
from toolkit.errors import InputError
from toolkit.evaluation.scoring import drop
from toolkit.inference.transcripts import lines, subtitles
from toolkit.processors.audio import AudioProcessor
from toolkit.processors.chat import render_chat
from toolkit.tasks import TASKS
from toolkit.tasks.generation import perplexity, text_metrics
from toolkit.tasks.generation.ctc import ctc_segments
from toolkit.tasks.generation.text_stream import TextStream

RIGHT = ["the cat sat on the mat", "a dog barked", "it rains in the north today"]
FOUND = ["the cat sat on mat", "a dog parked there", "it rains in the north today"]
PAIRS = list(zip(FOUND, RIGHT, strict=True))


def described(bundle, **changes):
    return Bundle(bundle.path, bundle.info.model_copy(update=changes))


def test_error_rates_are_jiwers():
    found = text_metrics.error_rates(PAIRS)
    assert found["wer"].points == pytest.approx(100 * jiwer.wer(RIGHT, FOUND))
    assert found["cer"].points == pytest.approx(100 * jiwer.cer(RIGHT, FOUND))
    assert text_metrics.word_agreement(PAIRS).points == pytest.approx(100 - found["wer"].points)


@pytest.mark.parametrize(
    "pair",
    [("Mr. Gray paid $25, didn't he?", "mister grey paid twenty five dollars did not he"),
     ("Schöne Grüße!", "schöne grüße")],
)  # fmt: skip
def test_spelling_and_punctuation_are_no_errors(pair):
    assert text_metrics.error_rates([pair])["wer"].points == 0


def test_more_errors_are_a_drop_above_zero():
    task = TASKS["automatic-speech-recognition"]
    sound, ruined = (task.score(own, RIGHT)["wer"] for own in (RIGHT, [""] * 3))
    assert (sound.points, ruined.points, drop(ruined, sound).value) == (0, 100, 100)


def test_chrf_is_sacrebleus_and_rouge_l_is_the_mean_f1():
    assert text_metrics.chrf(PAIRS).points == pytest.approx(
        sacrebleu.corpus_chrf(FOUND, [RIGHT]).score
    )
    assert text_metrics.rouge_l(PAIRS).points == pytest.approx(100 * (10 / 11 + 4 / 7 + 1) / 3)


@pytest.mark.parametrize("noise", [0.1, 0.7])
def test_perplexity_and_divergence_are_those_of_the_whole_distributions(noise):
    random = np.random.default_rng(0)
    exact = random.normal(0, 3, (4, 500, 300)).astype("f4")
    changed = exact + random.normal(0, noise, exact.shape).astype("f4")
    ids = (exact + random.gumbel(size=exact.shape)).argmax(-1)
    ids = np.roll(ids, 1, axis=1)
    theirs = [perplexity.score_window(*own, None) for own in zip(exact, ids, strict=True)]
    ours = [perplexity.score_window(changed[at], ids[at], theirs[at].drawn) for at in range(4)]

    def of(logits):
        chosen = np.take_along_axis(log_softmax(logits, -1)[:, :-1], ids[:, 1:, None], -1)
        return np.exp(-chosen.mean())

    scores = [perplexity.perplexity(own) for own in (ours, theirs)]
    assert [own.points for own in scores] == pytest.approx([of(changed), of(exact)], rel=1e-4)
    assert drop(*scores).value == pytest.approx(100 * (of(changed) / of(exact) - 1), abs=0.01)
    whole = rel_entr(softmax(exact, -1), softmax(changed, -1))[:, :-1].sum(-1).mean()
    assert perplexity.kl_divergence(ours, theirs).points == pytest.approx(whole, rel=0.05)
    same = (exact.argmax(-1) == changed.argmax(-1))[:, :-1].mean()
    assert perplexity.equal_top_tokens(ours, theirs).points == pytest.approx(100 * same)


@pytest.mark.parametrize(
    ("stops", "wanted"),
    [([], " naïve 🙂 END of it"), (["END"], " naïve 🙂 "), (["ENX", "f i"], " naïve 🙂 END o")],
)
def test_streamed_pieces_make_the_answer_and_never_show_a_stop(stops, wanted):
    letters = {own: at for at, own in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    stream = TextStream(tokenizer, tokenizer.encode("Say é").ids, stops)
    tokens = tokenizer.encode(" naïve 🙂 END of it").ids
    early = "".join(map(stream.add, tokens))
    assert early + stream.finish(tokens) == stream.text == wanted
    assert len(early) >= len(wanted) - 2
    assert stream.has_stopped == bool(stops)


def test_a_chat_template_runs_in_a_sandbox(text_bundle):
    def render(template):
        tokens = {"bos_token": "<s>"}
        generation = Generation(kind="decoder", chat_template=template, special_tokens=tokens)
        info = described(text_bundle, generation=generation).info
        return render_chat(info, [{"role": "user", "content": "{{ 1 + 1 }}"}])

    template = "{{ bos_token }}{% for m in messages %}\n{% generation %}{{ m.content }}"
    assert render(template + "{% endgeneration %}{% endfor %}") == "<s>{{ 1 + 1 }}"
    with pytest.raises(InputError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="no chat template"):
        render(None)


def test_a_long_recording_is_cut_at_its_pauses_and_loses_no_sample(tmp_path, text_bundle):
    pause = np.zeros(8000, "f4")
    whole = np.concatenate([tone(24), pause, tone(26), pause, tone(15)])
    path = write_sound(tmp_path / "a.wav", whole, codec="pcm_f32le")
    processor = AudioProcessor(described(text_bundle, audio=AudioSettings()))
    clips = list(processor.clips(processor.read(path, Columns())))
    assert [own.start for own in clips] == pytest.approx([0, 24.25, 50.75], abs=0.25)
    assert np.array_equal(np.concatenate([own.samples for own in clips]), whole)
    assert sum(own.share for own in clips) == pytest.approx(1)


def test_ctc_merges_repeats_but_not_across_a_blank():
    letters, frames = "_|<AL", "AA_L_LL||<" + "_" * 9 + "A"
    logits = np.eye(5)[[letters.index(own) for own in frames]]
    found = ctc_segments(logits, letters, AudioSettings(unwritten=(2,)), 20.0)
    assert found == [Segment(0, 7, " ALL"), Segment(19, 20, " A")]


def test_a_text_cannot_break_out_of_its_subtitle_or_its_line():
    segments = [{"start": 3661.5, "end": 3662.0, "text": " a <b>\n\n--> c"}]
    assert (
        "".join(subtitles(segments, ".srt")) == "1\n01:01:01,500 --> 01:01:02,000\na <b> -> c\n\n"
    )
    assert "".join(subtitles(segments, ".vtt")) == (
        "WEBVTT\n\n01:01:01.500 --> 01:01:02.000\na &lt;b&gt; --&gt; c\n\n"
    )
    assert "".join(lines(["a\nb", None, "c\nd"])) == "a b\n\nc d\n"
    assert "".join(lines(["a\nb"])) == "a\nb\n"


def test_translation_reads_the_columns_of_its_languages(tmp_path):
    (path := tmp_path / "a.csv").write_text("de,en,fr\nja,yes,oui\n")
    task = TASKS["translation"]
    assert task.read(path, Columns()).inputs == ("yes",)
    assert task.read(path, Columns()).labels == ("ja",)
    assert task.read(path, Columns(), {"tgt_lang": "fr"}).labels == ("oui",)
    with pytest.raises(InputError, match="tgt_lang=fr"):
        task.read(path, Columns(label="fr"))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run", "gpt2", ""], "The prompt is empty"),
        (["run", "gpt2", "Hi", "--temperature", "-1"], "temperature cannot be"),
        (["run", "gpt2", "Hi", "--output", "a.srt"], "cannot be written to a .srt file"),
        (["run", "gpt2", "Hi", "--backend", "openvino"], "Use ctranslate2 or onnxruntime-genai"),
        (["run", "whisper-tiny", "a.mp3"], "There is no file or folder a.mp3"),
        (["get", "model", "t5-small", "--variant", "int4", "--format", "ctranslate2"], "llama.cpp"),
        (["run", "lost.gguf", "Hi"], "There is no file or folder lost.gguf"),
        (["get", "model", "t5-small", "--format", "onnx"], "t5-small has no onnx format"),
        (["get", "model", "gpt2", "--task", "ner"], "trained for text-generation"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_fetched(cli, home, tmp_path, arguments, phrase):
    cli(*arguments, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).refused(2, phrase)


def test_what_is_no_single_gguf_file_is_refused_before_anything_is_installed(cli, home, tmp_path):
    (tmp_path / "a.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    cli("run", tmp_path / "a.gguf", "Hi").refused(2, "git lfs pull")
    (tmp_path / "b.gguf").write_text("GGUF")
    cli("run", tmp_path, "Hi").refused(2, "several GGUF files: a.gguf, b.gguf")


def test_int4_and_the_engines_refuse_other_models(cli, text_bundle):
    cli("get", "model", text_bundle.path, "--variant", "int4").refused(2, "for language models")
    cli("run", text_bundle.path, "a", "--backend", "ctranslate2").refused(2, "generate text")
