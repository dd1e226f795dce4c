import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coach_pipeline.datasets.index import names

GOOD = [
    *("ok", "0_ok", "1-Good", "GoodParts", "good images", "normal_dir", "pass", "ok_front"),
    *("no_defect", "Non-Defective", "defect free", "good_batch2", "OK 2024-03-01", "good - Copy"),
    *("Gut", "Gutteile", "i.O.", "fehlerfrei", "ohne Fehler", "Pièces conformes", "sans défaut"),
    *("Buenas", "sin defectos", "senza difetti", "sem defeito", "bez wad", "Sağlam", "HATASIZ"),
    *("годные", "без дефектов", "良品", "OK品", "ＯＫ", "正常画像", "欠陥なし", "合格品", "无缺陷"),  # noqa: RUF001
    *("양품", "정상", "đạt", "ดี", "Bilder_iO"),
]
FAULTY = [
    *("nok", "NG", "NG品", "not_ok", "NotOK", "no good", "NoGo", "n.i.O.", "nicht gut", "Schlecht"),
    *("abnormal_dir", "non conforme", "no conforme", "não conforme", "niezgodne", "uygun değil"),
    *(
        "不良品",
        "不合格",
        "非正常",
        "異常",
        "불량",
        "비정상",
        "불합격",
        "không đạt",
        "ไม่ดี",
        "не годен",
    ),
]
NEITHER = ["pass1", "Pass 2", "root_pass", "free_edge", "bond", "!ok", "ok?", "goods_in", "okra"]


@pytest.mark.parametrize("name", [*GOOD, *FAULTY, *NEITHER])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_name_is_good_faulty_or_neither(name, form):
    spelt = unicodedata.normalize(form, name)
    found = names.is_good_name(spelt), names.is_faulty_name(spelt)
    assert found == (name in GOOD, name in FAULTY)


@given(
    st.sampled_from(["not ", "no_", "non-", "un", "nicht ", "pas ", "不", "非", "비", "не "]),
    st.sampled_from(GOOD),
)
def test_a_negated_word_is_never_good(negation, name):
    assert not names.is_good_name(negation + name)


@given(st.text(max_size=60))
def test_no_name_is_both(name):
    assert not (names.is_good_name(name) and names.is_faulty_name(name))


@pytest.mark.parametrize(
    "name",
    [
        *(
            "2024-03-01",
            "20240301_0600",
            "2024年3月1日",
            "March 2024",
            "KW12",
            "lot 7",
            "Charge_0815",
        ),
        *("batch2", "Line A", "cam1", "pass2", "SN00123", "第2批", "day1_images"),
    ],
)
def test_dates_and_batches(name):
    assert names.is_batch_name(name)


@pytest.mark.parametrize("name", ["0", "12", "class1", "T1", "E01", "shift", "line", "defect 2"])
def test_what_may_be_a_class_is_no_batch(name):
    assert not names.is_batch_name(name)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *[("test_public", "test"), ("TrainingData", "train"), ("val_masks", "valid")],
        *[
            ("训练集", "train"),
            ("テスト用", "test"),
            ("Validierung", "valid"),
            ("val2017", "valid"),
        ],
        *[("valve", None), ("leak_test", None), ("test1", None), ("invalid", None)],
    ],
)
def test_splits(name, split):
    assert names.split_of_folder(name) == split
