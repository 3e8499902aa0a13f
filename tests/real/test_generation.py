"""Language models and T5 on their engines, against transformers and with OpenAI's client."""

import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import sacrebleu

import toolkit
from tests.reference import checkpoint_of
from tests.serving.servers import ANY_PORTS, ask
from toolkit.errors import InputError
from toolkit.models.steps.shortlist import Shortlists
from toolkit.tasks import task_of

pytestmark = pytest.mark.real

PROMPTS = ["The capital of France is", "One, two, three, four, five, six, seven, eight,"]
CHAT = [{"role": "user", "content": "Name a colour."}]
LONGER_CHAT = [*CHAT, {"role": "assistant", "content": "Red."}, {"role": "user", "content": "Why?"}]
REPEATING = "Red, green, blue, pink. Red, green, blue, pink. Red, green, black, white. Red, green,"
STORY = "The ferry left at dawn. Nobody on board had slept, and the captain least of all. " * 2
ENGLISH = ["The house is wonderful.", "We missed the last train, so we had to walk home."]
CAUSAL = """
import json, sys, torch, transformers
folder, (prompts, chat, longer, repeating, story) = sys.argv[1], json.loads(sys.argv[2])
run = transformers.pipeline("text-generation", folder, dtype=torch.float32)
ids = run.tokenizer(story, return_tensors="pt").input_ids
print(json.dumps({
    "texts": run(prompts, max_new_tokens=10, do_sample=False),
    "chat": run(chat, max_new_tokens=10, do_sample=False),
    "longer": run(longer, max_new_tokens=10, do_sample=False),
    "repeating": run(repeating, max_new_tokens=10, do_sample=False),
    "beams": run(prompts[0], max_new_tokens=6, do_sample=False, num_beams=3),
    "perplexity": run.model(ids, labels=ids).loss.exp().item(),
}))
"""
TRANSLATE = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
ids = [tokenizer(text, return_tensors="pt") for text in json.loads(sys.argv[2])]
answers = [model.generate(**own, max_new_tokens=60)[0] for own in ids]
print(json.dumps(tokenizer.batch_decode(answers, skip_special_tokens=True)))
"""
CLIENT = """
import json, os, sys
os.environ["NO_PROXY"] = "127.0.0.1"
import openai
client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none")
asked = dict(model="smollm2-135m", messages=json.loads(sys.argv[2]), max_tokens=10)
whole = client.chat.completions.create(**asked)
*chunks, last = client.chat.completions.create(
    **asked, stream=True, stream_options={"include_usage": True})
plain = dict(model="smollm2-135m", prompt=json.loads(sys.argv[3]), max_tokens=10)
streamed = ["", ""]
for chunk in client.completions.create(**plain, stream=True):
    streamed[chunk.choices[0].index] += chunk.choices[0].text
print(json.dumps({
    "chat": [whole.choices[0].message.content, "".join(c.choices[0].delta.content for c in chunks)],
    "reasons": [whole.choices[0].finish_reason, chunks[-1].choices[0].finish_reason],
    "usage": [whole.usage.model_dump(), last.usage.model_dump()],
    "plain": [[own.text for own in client.completions.create(**plain).choices], streamed],
}))
"""


@pytest.fixture(scope="module")
def wanted(in_transformers):
    given = json.dumps([PROMPTS, CHAT, LONGER_CHAT, REPEATING, STORY])
    return json.loads(in_transformers(CAUSAL, checkpoint_of("smollm2-135m"), given))


def continuations(wanted):
    texts = (own["generated_text"] for (own,) in wanted["texts"])
    return [text.removeprefix(prompt) for text, prompt in zip(texts, PROMPTS, strict=True)]


@pytest.mark.parametrize(
    "engine", ["onnxruntime-genai", "ctranslate2", "openvino-genai", "llama.cpp"]
)
def test_each_engine_gives_transformers_greedy_answers(wanted, engine):
    with toolkit.pipeline("text-generation", backend=engine, max_new_tokens=10) as generate:
        assert generate(PROMPTS) == wanted["texts"]
        assert generate(CHAT) == wanted["chat"]
        # This prompt starts as the last one did, so an engine may have kept that part.
        assert generate(LONGER_CHAT) == wanted["longer"]
        for _ in range(2):
            assert generate(REPEATING, prompt_lookup_num_tokens=4) == wanted["repeating"]
        assert generate([PROMPTS[0], REPEATING]) == [wanted["texts"][0], wanted["repeating"]]
        whole = continuations(wanted)[1]
        (stopped,) = generate(PROMPTS[1], stop=whole[8:12], return_full_text=False)
        assert stopped["generated_text"] == whole[: whole.index(whole[8:12])]
        first, other, again = (generate("Once", temperature=1.5, seed=own) for own in (1, 2, 1))
        assert first == again != other
        with pytest.raises(InputError, match="holds 8,192"):
            generate("word " * 9000)


def test_the_default_engine_searches_with_beams_as_transformers_does(wanted):
    with toolkit.pipeline("text-generation") as generate:
        assert generate(PROMPTS[0], max_new_tokens=6, num_beams=3) == wanted["beams"]


def test_run_prints_only_the_answer(cli, wanted):
    ran = cli("run", "smollm2-135m", CHAT[0]["content"], "--max-new-tokens", "10")
    assert ran.out == wanted["chat"][0]["generated_text"][-1]["content"] + "\n", ran.err


def test_int4_is_scored_on_its_engine_against_float(wanted, tmp_path):
    (data := tmp_path / "story.txt").write_text(STORY)
    result = toolkit.evaluate("smollm2-135m", data, variant="int4", max_drop=0)
    (row,), baseline = result.rows, result.baseline
    assert (row.backend, row.metric) == ("onnxruntime-genai", "perplexity")
    assert baseline.value == pytest.approx(wanted["perplexity"], rel=1e-3)
    assert row.drop.value == pytest.approx(100 * (row.value / baseline.value - 1))
    assert result.passed == (row.value <= baseline.value)
    assert baseline.metrics["kl_divergence"].value == 0 < row.metrics["kl_divergence"].value < 1
    assert 60 < row.agreement <= 100


def test_bench_times_both_parts_and_reports_take_them(cli, tmp_path):
    sizes = "--prompt-tokens", "8", "--new-tokens", "3", "--duration", "0.1s"
    engines = "--backend", "ctranslate2,onnxruntime-genai"
    ran = cli("bench", "smollm2-135m", "--variant", "int4", *engines, *sizes, "--json")
    lacking, row = ran.json["rows"]
    assert lacking["unsupported"] and "onnxruntime-genai" in lacking["error"]
    assert (row["seq_len"], row["new_tokens"], row["real_time_factor"]) == (8, 3, None)
    first_ms, rates = row["time_to_first_token_ms"]["value"], row["tokens_per_second"]
    assert rates["prompt"]["value"] == pytest.approx(8000 / first_ms)
    assert rates["output"]["low"] <= rates["output"]["value"] <= rates["output"]["high"]
    (saved := tmp_path / "bench.json").write_text(ran.out)
    assert "output tokens/s" in {
        own["metric"] for own in cli("compare", saved, saved, "--json").json["rows"]
    }
    assert cli("report", saved, "--output", tmp_path / "report.md").code == 0
    assert "first token ms" in (tmp_path / "report.md").read_text()


@pytest.fixture(scope="module")
def server():
    with toolkit.Server(["smollm2-135m"], instances=1, **ANY_PORTS) as own:
        yield own


def test_openais_client_gets_the_same_answers(in_search_clients, server, wanted):
    found = json.loads(in_search_clients(CLIENT, server.url, json.dumps(CHAT), json.dumps(PROMPTS)))
    assert found["chat"] == [wanted["chat"][0]["generated_text"][-1]["content"]] * 2
    assert found["plain"] == [continuations(wanted)] * 2
    whole, streamed = found["usage"]
    assert whole == streamed and whole["total_tokens"] > whole["completion_tokens"] > 0
    assert found["reasons"] == ["length" if whole["completion_tokens"] == 10 else "stop"] * 2


def test_requests_that_share_the_engine_keep_their_answers(server, wanted):
    def complete(prompt):
        status, answer = ask(server.url, "/v1/completions", {"prompt": prompt, "max_tokens": 10})
        return answer["choices"][0]["text"] if status == 200 else status

    with ThreadPoolExecutor(7) as pool:
        found = list(pool.map(complete, [*PROMPTS, "word " * 9000, *PROMPTS * 2]))
    assert found == [*continuations(wanted), 400, *continuations(wanted) * 2]


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"messages": [{"role": "user", "content": "word " * 9000}], "stream": True}, "context"),
        ({"n": 2}, "'n'"),
        ({"tools": []}, "'tools'"),
        ({"frequency_penalty": 0.5}, "'frequency_penalty'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "texts only"),
    ],
)
def test_what_is_not_supported_is_named(server, more, phrase):
    status, answer = ask(server.url, "/v1/chat/completions", {"messages": CHAT, **more})
    assert status == 400 and phrase in answer["error"]["message"]


def test_a_client_that_hangs_up_stops_its_generation(server):
    # Left alone, this would count for many minutes, and the only worker could answer nobody else.
    body = {"prompt": "1 2 3 4 5 6 7 8 9 10 11 12", "max_tokens": 8000, "stream": True}
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: {")
    assert ask(server.url, "/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200


def test_t5_translates_as_transformers_does(in_transformers, cli, tmp_path):
    asked = [f"translate English to {to}: {own}" for to in ("German", "French") for own in ENGLISH]
    wanted = json.loads(in_transformers(TRANSLATE, checkpoint_of("t5-small"), json.dumps(asked)))
    with toolkit.pipeline("translation_en_to_fr") as translate:
        found = translate([*ENGLISH, asked[0], " "])
    assert found == [{"translation_text": own} for own in (*wanted[2:], wanted[0], "")]
    with toolkit.pipeline("translation", backend="llama.cpp") as translate:
        assert [own["translation_text"] for own in translate(asked)] == wanted

    german = ["Das Haus ist herrlich.", "Wir verpassten den letzten Zug und mussten laufen."]
    rows = [json.dumps({"en": en, "de": de}) for en, de in zip(ENGLISH, german, strict=True)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    (row,) = toolkit.evaluate("t5-small", data).rows
    assert row.value == pytest.approx(sacrebleu.corpus_chrf(wanted[:2], [german]).score)

    # The engine's own folder is a model too.
    bundle = toolkit.get("t5-small").bundle
    shutil.copy(
        bundle.path / "tokenizer.json", shutil.copytree(bundle.model_path, tmp_path / "own")
    )
    assert cli("run", tmp_path / "own", asked[0]).out == wanted[0] + "\n"


def test_a_shortlist_serves_only_the_language_that_it_was_made_for(tmp_path):
    whole = toolkit.get("t5-small").bundle
    ids_of = task_of(whole).processor.ids_of
    prompts = [ids_of(f"translate English to German: {own}") for own in ENGLISH]
    short = Shortlists(whole, prompts).of_share(0.01)
    texts = [*ENGLISH, "The refrigerator hums beside the cupboard."]
    with toolkit.pipeline(model=whole.path) as full, toolkit.pipeline(model=short.path) as listed:
        *known, unknown = listed(texts)
        assert known == full(ENGLISH) and [unknown] != full(texts[-1])
        assert listed(texts, tgt_lang="fr") == full(texts, tgt_lang="fr")


def test_calibration_brings_t5s_int8_nearer_to_float(shared, tmp_path):
    rows = (shared / "data/ntrex/en-de.jsonl").read_text().splitlines()
    english = [f"translate English to German: {json.loads(own)['en']}" for own in rows[:96]]
    (sample := tmp_path / "sample.txt").write_text("\n".join(english[:32]))
    (data := tmp_path / "data.txt").write_text("\n".join(english[32:]))
    plain, smoothed = (
        toolkit.evaluate("t5-small", data, variant="int8", **own).rows[0].agreement
        for own in ({}, {"calibration": sample})
    )
    assert smoothed > plain
