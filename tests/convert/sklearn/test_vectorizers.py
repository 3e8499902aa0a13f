"""Converted vectorizers count the same terms as scikit-learn, in texts of any script."""

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

import toolkit
from tests.convert.sklearn.parity import assert_answers
from toolkit.errors import Unsupported

WORDS = (
    *("good", "Bad", "film", "the", "and", "a", "I", "café", "cafe", "CAFÉ", "Größe", "naïve"),
    *(
        "ПРИВЕТ",
        "İstanbul",
        "x-ray",
        "don't",
        "3.5",
        "42",
        "über_all",
        "東京",
        "서울",
        "हिन्दी",
        "x²",
    ),
    *("e\N{COMBINING ACUTE ACCENT}te", "\N{LATIN SMALL LIGATURE FI}lm", "🙂", "™", "٣٤"),
)
GREEK = ("ΟΔΟΣ", "οδος", "ΣΟΦΟΣ", "Σ", "ΛΣ'Σ", "ΛΣ.Λ", "ΛΣΣ")
GAPS = (" ", " ", " ", ", ", "", "  ", "\n", "\t ", "\N{NO-BREAK SPACE}", "! ")


def texts(seed, count, words=WORDS):
    random = np.random.default_rng(seed)
    return [
        "".join(f"{random.choice(words)}{random.choice(GAPS)}" for _ in range(random.integers(9)))
        for _ in range(count)
    ]


def assert_same_on(estimator, asked, tolerance=1e-9):
    inputs = {"texts": np.array(asked)[:, None]}
    assert_answers(estimator, asked, inputs, ["onnxruntime"], tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lowercase": False, "binary": True, "norm": "l1"},
        {"strip_accents": "unicode", "sublinear_tf": True},
        {"strip_accents": "ascii", "ngram_range": (1, 2), "use_idf": False},
        {"stop_words": "english", "ngram_range": (1, 3), "min_df": 2},
        {"ngram_range": (2, 2), "max_features": 50, "norm": None},
        {"token_pattern": r"(?u)\b\w+\b", "stop_words": ["café"]},
        {"token_pattern": r"\b[a-zA-Z]{3,}\b", "ngram_range": (1, 2)},
        {"token_pattern": r"(?u)\b[^\d\W]\w{1,3}\b"},
        {"token_pattern": r"\S+"},
        {"token_pattern": r"[^,]+"},
        {"token_pattern": r"[a-z][\w']+", "ngram_range": (1, 2)},
        {"analyzer": "char", "ngram_range": (1, 3)},
        {"analyzer": "char_wb", "ngram_range": (1, 3), "strip_accents": "unicode"},
        {"analyzer": "char_wb", "ngram_range": (4, 5)},
        {"vocabulary": ["good", "Bad", "a", "café", "good film", "the good film"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Upper case characters")
def test_tfidf_gives_the_same_weights(options):
    assert_same_on(TfidfVectorizer(**options).fit(texts(0, 150)), texts(1, 300))


def test_a_sigma_at_the_end_of_a_word_is_lowered_to_the_final_form():
    vectorizer = CountVectorizer(token_pattern=r"\S+").fit(texts(0, 200, GREEK))
    assert_same_on(vectorizer, texts(1, 300, GREEK))


def test_the_numpy_backend_is_refused_before_it_is_loaded():
    with pytest.raises(Unsupported, match=r"cannot split texts.*Use onnxruntime"):
        toolkit.load(TfidfVectorizer().fit(texts(0, 50)), backend="numpy")


def test_a_batch_without_any_token():
    vectorizer = TfidfVectorizer(ngram_range=(1, 2)).fit(texts(0, 50))
    assert_same_on(vectorizer, ["", "?"])
    assert_same_on(vectorizer, [""])


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(CountVectorizer(), TfidfTransformer(sublinear_tf=True), MultinomialNB()),
        make_pipeline(
            make_union(TfidfVectorizer(dtype=np.float32), CountVectorizer(analyzer="char")),
            LogisticRegression(),
        ),
        CalibratedClassifierCV(make_pipeline(TfidfVectorizer(), LinearSVC()), cv=2),
    ],
    ids=["counts", "union", "calibrated"],
)
def test_a_classifier_of_texts(estimator):
    known = texts(0, 150)
    estimator.fit(known, ["good" in text for text in known])
    assert_same_on(estimator, texts(1, 300), 1e-5)


@pytest.mark.parametrize("backend", ["onnxruntime", "sklearn"])
def test_an_empty_text_in_a_table_is_a_text_without_words(backend):
    frame = pd.DataFrame({"note": texts(0, 150), "size": np.arange(150.0)})
    columns = make_column_transformer((TfidfVectorizer(), "note"), remainder="passthrough")
    estimator = make_pipeline(columns, LogisticRegression()).fit(frame, frame.note.str.len() > 20)
    assert (frame.note == "").any()
    with toolkit.pipeline(model=estimator, backend=backend) as predict:
        found = [own["score"] for own in predict(frame)]
    assert found == pytest.approx(estimator.predict_proba(frame).max(1))
