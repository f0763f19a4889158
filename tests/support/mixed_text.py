"""Seeded text of the kinds that tokenize well and badly."""

# ruff: noqa: RUF001

import base64
import json
import string
import uuid
from pathlib import Path

import delta_agents

PROSE = {
    "en": "The warehouse ships every order within two working days. If a parcel arrives damaged, "
    "the customer may return it for a full refund, provided that they tell us before the end of "
    "the month. Always confirm the delivery address, and never promise a date that the carrier "
    "hasn't agreed to. Ask a manager when you are not sure which rule applies.",
    "de": "Das Lager verschickt jede Bestellung innerhalb von zwei Werktagen. Kommt ein Paket "
    "beschädigt an, so darf der Kunde es gegen volle Erstattung zurückgeben.",
    "fr": "L'entrepôt expédie chaque commande sous deux jours ouvrés. Si un colis arrive abîmé, "
    "le client peut le renvoyer et obtenir un remboursement, s'il nous prévient à temps.",
    "es": "El almacén envía cada pedido en dos días hábiles. Si un paquete llega dañado, el "
    "cliente puede devolverlo y recibir un reembolso completo antes de fin de mes.",
    "pl": "Magazyn wysyła każde zamówienie w ciągu dwóch dni roboczych. Jeśli paczka dotrze "
    "uszkodzona, klient może ją zwrócić i otrzymać pełny zwrot pieniędzy.",
    "fi": "Varasto lähettää jokaisen tilauksen kahden arkipäivän kuluessa. Jos paketti saapuu "
    "vahingoittuneena, asiakas voi palauttaa sen ja saada rahansa takaisin.",
    "tr": "Depo her siparişi iki iş günü içinde gönderir. Paket hasarlı gelirse müşteri onu iade "
    "edip parasının tamamını geri alabilir.",
    "id": "Gudang mengirim setiap pesanan dalam dua hari kerja. Jika paket tiba dalam keadaan "
    "rusak, pelanggan dapat mengembalikannya dan menerima uang kembali.",
    "sw": "Ghala hutuma kila agizo ndani ya siku mbili za kazi. Kifurushi kikifika kimeharibika, "
    "mteja anaweza kukirudisha na kupata pesa zake zote.",
    "vi": "Kho gửi mọi đơn hàng trong vòng hai ngày làm việc. Nếu kiện hàng bị hỏng, khách hàng "
    "có thể trả lại và được hoàn tiền đầy đủ.",
    "ru": "Склад отправляет каждый заказ в течение двух рабочих дней. Если посылка повреждена, "
    "покупатель может вернуть её и получить деньги обратно.",
    "el": "Η αποθήκη στέλνει κάθε παραγγελία μέσα σε δύο εργάσιμες ημέρες.",
    "ar": "يشحن المستودع كل طلب خلال يومي عمل، ويمكن للعميل إعادة الطرد التالف.",
    "hi": "गोदाम हर ऑर्डर दो कार्य दिवसों के भीतर भेजता है।",
    "zh": "仓库会在两个工作日内发出每一份订单。如果包裹到达时已经损坏，客户可以退货退款。",
    "ja": "倉庫はすべての注文を二営業日以内に発送します。荷物が破損していた場合は返品できます。",
    "ko": "창고는 모든 주문을 영업일 기준 이틀 안에 발송합니다.",
}
ENGLISH_WORDS = PROSE["en"].replace(".", "").replace(",", "").split()
SOURCE_CODE = (Path(delta_agents.__file__).parent / "models/base.py").read_text()


def pick_characters(rng, alphabet, count):
    return "".join(rng.choices(alphabet, k=count))


def pick_range(rng, first, last):
    return "".join(chr(rng.randint(first, last)) for _ in range(60))


def pick_slice(rng, text):
    start = rng.randrange(len(text) // 2)
    return text[start : start + 600]


def make_pseudo_words(rng, alphabet, separator=" "):
    return separator.join(pick_characters(rng, alphabet, rng.randint(1, 4)) for _ in range(60))


def make_syllables(rng):
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    return " ".join(pick_characters(rng, syllables, rng.randint(1, 3)) for _ in range(50))


def make_json(rng):
    rows = [
        {
            "order_id": f"#{rng.randrange(10**7)}",
            "status": rng.choice(["pending", "shipped", "cancelled"]),
            rng.choice(ENGLISH_WORDS): [round(rng.random() * 500, 2), None, True],
            "note": " ".join(rng.choices(ENGLISH_WORDS, k=4)),
        }
        for _ in range(4)
    ]
    layout = rng.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
    return json.dumps(rows, **layout)


def join_words(rng, separators, transform=str):
    return "".join(
        transform(word) + rng.choice(separators) for word in rng.choices(ENGLISH_WORDS, k=40)
    )


GENERATORS = {
    **{f"prose_{code}": lambda rng, t=text: pick_slice(rng, t) for code, text in PROSE.items()},
    "code": lambda rng: pick_slice(rng, SOURCE_CODE),
    "json": make_json,
    "digits": lambda rng: make_pseudo_words(rng, string.digits, rng.choice(["", " ", ",", "."])),
    "ids": lambda rng: " ".join(str(uuid.UUID(bytes=rng.randbytes(16))) for _ in range(6)),
    "base64": lambda rng: base64.b64encode(rng.randbytes(200)).decode(),
    "random_letters": lambda rng: pick_characters(rng, string.ascii_letters, 200),
    "pseudo_words": lambda rng: make_pseudo_words(rng, string.ascii_lowercase),
    "mixed_case_pseudo_words": lambda rng: make_pseudo_words(rng, string.ascii_letters),
    "syllables": make_syllables,
    "upper_case": lambda rng: join_words(rng, " ", str.upper),
    "camel_case": lambda rng: join_words(rng, ["", "", " "], str.title),
    "punctuated_words": lambda rng: join_words(rng, string.punctuation + "\n\t"),
    "apostrophes": lambda rng: join_words(rng, "'"),
    "punctuation": lambda rng: make_pseudo_words(rng, string.punctuation),
    "whitespace": lambda rng: join_words(rng, [" " * 9, "\n\n", "\t \t", "\r\n", "\xa0", "  "]),
    "printable": lambda rng: pick_characters(rng, string.printable, 200),
    "emoji": lambda rng: pick_range(rng, 0x1F300, 0x1FAFF),
    "rare_scripts": lambda rng: pick_range(rng, 0x0700, 0x1CFF),
    "compatibility_forms": lambda rng: pick_range(rng, 0xFD50, 0xFDFD),
}


def make_mixed_text(rng):
    """Fragments of several kinds, cut at any character."""
    generators = rng.choices(list(GENERATORS.values()), k=rng.randint(2, 8))
    fragments = [generate(rng)[: rng.randint(1, 200)] for generate in generators]
    return rng.choice(["", " ", "\n"]).join(fragments)
