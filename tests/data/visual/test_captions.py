import unicodedata

import pytest

from dtrain_nb import ConfigError
from dtrain_nb.data.files import list_files
from dtrain_nb.data.visual.folder import Folders, read_captions

A, B = "a café, at night", 'a "blue" door; open'
CAPTIONS = {"a.JPG": A, "sub/b.png": B}
CSV = 'file_name,text\na.JPG,"a café, at night"\nsub/b.png,"a ""blue"" door; open"\n'
JSONL = (
    '{"file_name": "a.JPG", "text": "a café, at night"}\n'
    '{"file_name": "sub/b.png", "text": "a \\"blue\\" door; open"}\n'
)


def read(folder, files, images=CAPTIONS, **options):
    for name, content in {**dict.fromkeys(images, b""), **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    problems = []
    return read_captions(folder, list_files(folder), sorted(images), problems, **options), problems


ENCODINGS = [  # how the file is saved, its byte-order mark, and the option
    ("utf-8", "", None),
    ("utf-8", "\ufeff", None),
    ("utf-16-le", "\ufeff", None),
    ("utf-16-be", "\ufeff", None),
    ("utf-16-le", "", "utf-16-le"),
    ("utf-16-be", "", "utf-16-be"),
    ("cp1252", "", "cp1252"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "mark", "option"), ENCODINGS)
def test_every_source_in_every_encoding(tmp_path, encoding, mark, option, newline):
    sources = [
        {"metadata.csv": CSV},
        {"metadata.jsonl": JSONL},
        {"a.txt": A + "\n", "sub/b.txt": B},
    ]
    for i, source in enumerate(sources):
        (tmp_path / str(i)).mkdir()
        files = {
            name: (mark + text).replace("\n", newline).encode(encoding)
            for name, text in source.items()
        }
        captions, problems = read(tmp_path / str(i), files, encoding=option)
        assert captions == CAPTIONS and not problems


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": f'file_name;text\na.JPG;{A}\nsub/b.png;"a ""blue"" door; open"'},
        {"metadata.csv": f"file_name\ttext\t\t\na.JPG\t{A}\t\t\nsub/b.png\t{B}"},
        {"Metadata.CSV": CSV.replace("file_name,text", '"File Name" , CAPTION ')},
        {"metadata.csv": "sep=,\nMy images,\n\n" + CSV.replace("\n", "\n\n,\n") + "  \n\x1a"},
        {"metadata.csv": CSV.replace(',"', ', "').replace('"\n', '"  \n')},
        {"metadata.csv": CSV.replace("a.JPG", "./A.jpg").replace("sub/b.png", "sub\\b")},
        {"metadata.csv": CSV.replace("café, ", "café,\r\n")},
        {"metadata.csv": CSV + "\ufeff" + CSV},
        {"metadata.jsonl": JSONL.replace("night", "night\\u0000") + '{"file_name": "a.JPG"}'},
        {"metadata.csv": CSV.replace("night", "night\0")},
        {"a.txt": f"\x1b[32m{A}\x1b[0m\0\n", "sub/b.txt": B + "\0" * 9},
        {"metadata.jsonl": JSONL.replace("{", "{\n  ").replace("}", "\n}")},
        {"metadata.csv": f",prompt|x\nid|prompt|image\n1|{A}|a.JPG\n2|{B}|sub/b.png"},
        {
            "metadata.jsonl": "[\n"
            + JSONL.replace("}\n{", "},\n\n{").replace('"text"', '\n"Text"')
            + "]"
        },
        {"metadata.csv": CSV, "metadata.jsonl": JSONL, "a.txt": A, "sub/b.txt": " \n"},
        {"a.caption": A, "sub/b.png.CAPTION": B},
        {"metadata.csv": "Image\n\n" + CSV},
        {"metadata.csv": CSV.replace("file_name", "video")},
        {"metadata.jsonl": JSONL.replace("file_name", "video_path")},
        {"a.JPG.txt": unicodedata.normalize("NFD", A), "sub/B.TXT": B, "README.txt": b"\xff\x01"},
        {
            "A.txt": A,
            "sub/metadata.csv": f"file_name|text\nb.png|{B}",
            "._a.JPG": "",
            ".x/c.png": "",
        },
    ],
)
def test_files_as_people_save_them(tmp_path, files):
    captions, problems = read(tmp_path, files)
    assert captions == CAPTIONS and not problems


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["рыжая кошка спит на подоконнике", "старый дом у реки зимой"]),
        ("gbk", ["一只橘色的猫在窗台上睡觉", "冬天河边的一座老房子"]),
        ("cp932", ["窓辺で眠っている茶色の猫", "冬の川のそばにある古い家"]),
        ("cp949", ["창가에서 자고 있는 주황색 고양이", "겨울 강가에 있는 오래된 집"]),
        ("cp1250", ["mały żółty kot śpi na łóżku", "stary dom nad rzeką, biały śnieg"]),
        ("mac_roman", ["un café très agréable à côté", "une fenêtre fermée en été"]),
        ("cp1252", ["Größe: 3 m² – “süß”", "¿Qué año? São João, 5 €"]),
        ("cp1252", ["© 2020", "Nike™ shoe"]),
        ("cp950", ["一隻橘色的貓", "在窗台上睡覺"]),
        ("utf-16-le", ["一只橘色的猫", "a cat"]),
        ("utf-16-be", ["рыжая кошка", "кошка"]),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, texts):
    files = {"a.txt": texts[0].encode(encoding), "sub/b.txt": texts[1].encode(encoding)}
    captions, problems = read(tmp_path, files, default_caption="a photo")
    assert not captions
    for name, problem in zip(files, problems[:2], strict=True):
        assert problem.startswith(f"{name}: ") and "encoding=" in problem
    assert list(read(tmp_path, files, encoding=encoding)[0].values()) == texts


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_no_default_stands_in_for_a_table_that_cant_be_decoded(tmp_path, encoding):
    with pytest.raises(ConfigError, match=r"metadata\.csv: .*encoding="):
        read(tmp_path, {"metadata.csv": CSV.encode(encoding)}, default_caption="a photo")


def test_a_cut_off_unicode_file_is_not_read_as_a_code_page(tmp_path):
    captions, problems = read(tmp_path, {"a.txt": A.encode("utf-16")[:-1]}, ["a.jpg"])
    assert not captions and "isn't utf-16" in problems[0]


def test_a_byte_order_mark_overrides_the_named_encoding(tmp_path):
    files = {"a.txt": "kočka".encode("cp1250"), "sub/b.txt": "dveře".encode("utf-8-sig")}
    captions, problems = read(tmp_path, files, encoding="cp1250")
    assert list(captions.values()) == ["kočka", "dveře"] and not problems
    with pytest.raises(ConfigError, match="'ansii' is unknown"):
        read(tmp_path, files, encoding="ansii")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("csv", "a.JPG,a cat\n", "has no header"),
        ("csv", "file_name,text\n\na.JPG,a cat, asleep\n", "line 3 has more cells"),
        ("csv", 'file_name,text\na.JPG,"a cat\nsub/b.png,"a dog"\n', "line 2 is badly quoted"),
        ("csv", "file_name,text,caption\n", "caption_column="),
        ("csv", "name,kind,text\na.JPG,image,text\n", "must be 'file_name'"),
        ("csv", 'file\ttext\na.JPG\t"a cat\nsub/b.png\ta disk of 5"\n', "line 2 is badly quoted"),
        ("csv", "file_name,label\n", "caption_column="),
        ("jsonl", JSONL + "{'file_name': 'c.png'}", "line 3 isn't JSON"),
        ("jsonl", '{"file_name": "a.JPG", "text": ["one", "two"]}', "line 1 must have"),
        ("jsonl", '"a.JPG"', "line 1 must be an object"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=f"metadata.{name}: .*{message}"):
        read(tmp_path, {f"metadata.{name}": text})


def test_caption_column_and_default_caption(tmp_path):
    files = {"metadata.csv": "file_name,text,Long Caption\na.JPG,cat,a grey cat\n"}
    captions, _ = read(tmp_path, files, caption_column="long_caption", default_caption="a photo")
    assert captions == {"a.JPG": "a grey cat", "sub/b.png": "a photo"}


def test_every_problem_is_listed_by_name(tmp_path):
    files = {
        "metadata.csv": "file,text\nboth.png,new\ngone.png,x\ntwin,x\nblank.png, \ngood.png,ok",
        "both.txt": "old",
        "huge.txt": "x" * (2**20 + 1),
        "rich.txt": "{\\rtf1 a cat}",
        "binary.txt": b"\x01\x02\x03",
    }
    stems = ["both", "twin", "blank", "good", "huge", "rich", "binary"]
    captions, problems = read(tmp_path, files, [*(f"{stem}.png" for stem in stems), "twin.jpg"])
    assert captions == {"good.png": "ok"}
    for problem in [
        "both.png: has different captions in both.txt and in metadata.csv, line 2",
        "metadata.csv, line 3: 'gone.png' is not an image",
        "metadata.csv, line 4: 'twin' may be any of",
        "blank.png: has no caption",
        "huge.txt: is over the limit",
        "rich.txt: is rich text",
        "binary.txt: isn't text",
    ]:
        assert any(line.startswith(problem) for line in problems), problem


def test_a_default_caption_does_not_stand_in_for_an_unreadable_one(tmp_path):
    captions, _ = read(tmp_path, {"a.txt": "{\\rtf1 a cat}"}, default_caption="a photo")
    assert captions == {"sub/b.png": "a photo"}


def test_no_caption_is_passed_over(tmp_path):
    files = {"c.psd": "", "c.txt": "a cat", "gone.caption": "a dog", "captions.json": "{}"}
    captions, problems = read(tmp_path, files | {"LICENSE.txt": "MIT"}, default_caption="a photo")
    assert list(captions) == list(CAPTIONS)
    unknown, orphan, table = problems
    assert unknown.startswith("c.txt: is the caption of c.psd")
    assert orphan.startswith("gone.caption: is the caption of no file")
    assert table.startswith("captions.json: isn't read")


@pytest.mark.parametrize(
    "table",
    ["image,video,text\nfirst.png,a.mp4,a cat", "video,file_name,text\nfilm 7,a.mp4,a cat"],
)
def test_a_table_of_clips_may_name_other_files_too(tmp_path, table):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "metadata.csv").write_text(table)
    problems = []
    _, (example,) = Folders(tmp_path, videos=True).read(problems)
    assert (example.name, example.caption) == ("a.mp4", "a cat") and not problems


def test_a_file_that_is_named_as_a_mask_or_a_source_is_no_target(tmp_path):
    for name in "a.jpg", "a-masklabel.png", "a-condlabel.png":
        (tmp_path / name).touch()
    problems = []
    assert Folders(tmp_path).read(problems, default_caption="")[0] == ["a.jpg"]
    assert "a-masklabel.png: is a mask" in problems[1]

    problems = []
    _, (example,) = Folders(tmp_path, [tmp_path], tmp_path).read(problems, default_caption="")
    assert example.mask == f"{tmp_path}/a-masklabel.png" and not problems
    assert example.sources == [f"{tmp_path}/a-condlabel.png"]


def test_a_folder_with_several_splits_is_refused(tmp_path):
    for name in "train.png", "test.png", "train/a.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert len(Folders(tmp_path).read([])[0]) == 3
    (tmp_path / "val").mkdir()
    (tmp_path / "val/a.png").touch()
    with pytest.raises(ConfigError, match=r"several splits, .*val/a\.png"):
        Folders(tmp_path).read([])
    (tmp_path / "train/a.png").unlink()
    with pytest.raises(ConfigError, match=r"several splits, .*val/a\.png"):
        Folders(tmp_path).read([])
