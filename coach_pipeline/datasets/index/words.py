"""The words that people name folders, classes and columns with, in the languages of factories.

Each list is a regular expression for text that has been through `letters`.
"""

import re
import unicodedata

_OWN_LETTERS = str.maketrans("ıłđø", "ildo")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def plain(text: str) -> str:
    """Return the text in lower case, without accents, and with full-width letters made narrow."""
    if text.isascii():
        return text.lower()
    parts = unicodedata.normalize("NFKD", text.casefold())
    kept = (one for one in parts if not unicodedata.category(one).startswith("M"))
    return "".join(kept).lower().translate(_OWN_LETTERS)


def letters(text: str) -> str:
    return re.sub(r"[\W\d_]", "", plain(text))


def words_of(text: str) -> list[str]:
    """Return the words and numbers of a name such as `GoodParts_02`."""
    return _WORD.findall(plain(_CAMEL_CASE.sub(" ", text)))


def any_of(words: str) -> str:
    """Return an expression that matches any of the words, which spaces separate."""
    longest_first = sorted(set(map(letters, words.split())), key=lambda word: (-len(word), word))
    return f"(?:{'|'.join(longest_first)})"


GOOD = any_of(
    """ok okay good normal nominal conforming accept accepted acceptable passed flawless faultless
    defectless intact undamaged healthy golden perfect
    gut gute guter gutes in_Ordnung einwandfrei  bon bons bonne bonnes conforme conformes normale
    normaux  bueno buena buenos buenas correcto correctos correcta correctas aprobado aprobados
    normales  buono buona buoni buone conformi normali  bom boa boas aprovado aprovados normais
    goed goede goedgekeurd  dobry dobra dobre zgodne zgodny shodné  godkänd godkända felfri felfria
    jó hibátlan  bune conform  iyi sağlam hatasiz kusursuz uygun  baik bagus  đạt tốt  ดี ปกติ ผ่าน
    годный годные годен хорошие хороший норма нормальные  ठीक अच्छा
    良 良品 好 好品 正常 合格 正品  양품 정상 합격"""
)
# These mean good parts by themselves, but not in root_pass, free_edge or io_port.
GOOD_ALONE = any_of("pass free io go")
DEFECT = any_of(
    """defect defects defective defected fault faults faulty flaw flaws flawed anomaly anomalies
    anomalous damage damaged  Fehler fehlerhaft fehlerhafte defekt defekte Mangel Mängel  défaut
    défauts défectueux défectueuse défectueuses  defecto defectos defectuoso defectuosos defectuosa
    defectuosas  difetto difetti difettoso difettosi  defeito defeitos defeituoso defeituosos  fout
    wad wada wady wadliwe vad vada vady vadné  hatali kusurlu  hibás  cacat  lỗi
    дефект дефекты дефектов дефектные брак брака  欠陥 異常 异常 缺陷 瑕疵 不具合  결함 불량"""
)
BAD = any_of(
    """bad ng nok nio nogo abnormal anormal anormale anormales fail fails failed failure failures
    reject rejects rejected scrap  schlecht schlechte Ausschuss  mauvais mauvaise mauvaises rebut
    rebuts  malo mala malos malas rechazo rechazado rechazados  scarto scarti  ruim ruins refugo
    reprovado reprovados  slecht afkeur afgekeurd  złe zły špatné  kötü  плохие плохой  เสีย
    खराब  坏 壞 次品 废品"""
)
DEFECT_KIND = any_of(
    """scratch scratches scratched crack cracks cracked dent dents dented porosity pores pitting
    burr burrs chipped broken bent rust stain stains contamination inclusion spatter undercut
    blowhole  Kratzer Riss Risse Delle Poren Grat Lunker rayure fissure grieta
    傷 キズ 割れ 划痕 裂纹"""
)
NOT_BEFORE = any_of(
    """no non not un without zero nicht kein keine ohne pas sans sin senza sem não niet geen zonder
    nie ne bez inte nem tidak tanpa không ไม่ не без 不 非 无 無 未 没有 沒有 비 불 무 부"""
)
NOT_AFTER = any_of("free frei freie vrij değil なし 無し 없음")

IMAGES = any_of(
    """image images img imgs jpegimages photo photos picture pictures pics data Bild Bilder Foto
    Fotos Daten imagen imágenes imagem imagens immagini 画像 写真 データ 图像 图片 圖片 圖像 数据
    이미지 사진 데이터 изображения фото"""
)
# They add nothing to a name such as good_parts or mask_dir.
FILLER = any_of(
    """part parts piece pieces sample samples item items product products set dataset dir
    folder files Teil Teile Ordner piezas pezzi peças
    品 用 集 样本 樣本 样品 产品 製品 サンプル 제품 품"""
)
SIDE = any_of("front back rear top bottom left right side")
MASK = any_of(
    """mask masks msk label labels gt gts seg segs segmentation segmentations annotation annotations
    groundtruth groundtruths truth Maske Masken masque masques máscara máscaras maschera maschere
    masker maskers maska maski маска маски マスク ラベル 掩码 掩膜 遮罩 标注 标签 마스크 라벨"""
)
TRAIN = any_of(
    """train training trainings entraînement entrenamiento treino treinamento
    学習 訓練 训练 학습 훈련"""
)
VALID = any_of(
    "val valid validation Validierung validación validação validazione 検証 验证 驗證 검증"
)
TEST = any_of("test testing prueba teste テスト 测试 測試 테스트")
# With a number or a letter, these count things that are no classes.
BATCH = any_of(
    """batch lot day week wk cw kw month shift line cam camera station machine run session pass
    round take trial fold version v set folder part item piece sample unit board wafer coil roll
    reel order job wo sn serial scan series  Charge Los Tag Woche Schicht Linie Kamera Maschine Teil
    Serie Auftrag  jour semaine ligne  lote lotto día giorno semana turno línea  partia
    партия смена  ロット 批次 批 第 로트"""
)
TIME = any_of(
    """January February March April May June July August September October November December Jan Feb
    Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec Januar Februar März Mai Juni Juli Oktober Dezember
    Monday Tuesday Wednesday Thursday Friday Saturday Sunday Montag Dienstag Mittwoch Donnerstag
    Freitag Samstag Sonntag morning evening night dayshift nightshift Frühschicht Spätschicht
    Nachtschicht"""
)
AFTER_A_NUMBER = any_of("am pm t z h st nd rd th 年 月 日 批 년 월 일")
COPY = any_of("copy Kopie copie copia cópia コピー 副本 복사본 копия")
# Folders that people keep beside their classes.
UNSORTED = any_of(
    """new old misc unsorted unchecked unsure todo review backup archive temp tmp raw all batch
    result results output outputs predictions heatmaps overlays visualization visualizations
    thumbnails thumbs previews untitled  neu neuer alt unsortiert Archiv Ergebnisse  nouveau nuevo
    nueva  trash deleted Papierkorb corbeille papelera ゴミ箱 ごみ箱 回收站 휴지통 корзина
    新しいフォルダー 新建文件夹 未分類 未分类"""
)
