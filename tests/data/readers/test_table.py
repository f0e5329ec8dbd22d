import csv
from pathlib import Path

import pytest

from trickbag.data.index import DataOptions
from trickbag.data.readers import read_index
from trickbag.errors import InputError

FILES = ["img/007.jpg", "img/a, b.jpg", "img/c.png", "img/e\u0301.jpg"]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "img").mkdir()
    for name in FILES:
        (tmp_path / name).touch()

    def write(text, encoding="utf-8"):
        path = tmp_path / "pets.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return write


def rows(path):
    return [(Path(s.path).name, s.label, s.split, s.group) for s in read_index(path).samples]


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nimg/007.jpg,007\n"img/a, b.jpg",NA\n',
        "\ufeffPath;LABEL\r\nimg/007.jpg;007\r\nimg/a, b.jpg;NA\r\n",
        "Class\tFile Name\r007\timg/007.jpg\rNA\timg/a, b.jpg",
        'sep=,\nMy "best" pets; 2024\n,,\nimage,category,\n\nimg/007.jpg,007,\n,,\n"img/a, b.jpg",NA,\n\n',
        ' file , label \n img/007.jpg , "007" \n "img/a, b.jpg" ,\u00a0NA\n',
        ',filename,labels\n0,img\\007.jpg,007\n1,".\\IMG\\a, b.JPG",NA\n',
        'id,path,class_id,class\n1,img/007.jpg,0,007\n2,"img/a, b.jpg",1,NA\n',
        'path,label,label_name\nimg/007.jpg,0,007\n"img/a, b.jpg",1,NA\n',
        'id,label\nimg/007,007\n"img/a, b",NA\n',
        'path,label\n"img/a, b.jpg",NA\n# more\npath,label\nimg/007.jpg,007\n./img/007.jpg,007\n',
        'path,label,split,notes\nimg/007.jpg,007,,"two\nlines"\n"img/a, b.jpg",NA\n',
    ],
)
def test_the_ways_a_table_is_saved(table, text):
    assert rows(table(text)) == [("007.jpg", "007", None, None), ("a, b.jpg", "NA", None, None)]


def test_splits_groups_and_root(table, tmp_path):
    path = table("path,label,Split,group\nimg/007.jpg,a,Train,01\nimg/c.png,b,validation,\n")
    assert rows(path) == [("007.jpg", "a", "train", "01"), ("c.png", "b", "val", None)]
    index = read_index(path)
    assert (index.root, index.name, index.classes) == (tmp_path / "img", "pets", ["a", "b"])


@pytest.mark.parametrize(("split", "group"), [("phase", "Patient ID"), ("Usage", "patient"), ("type", "video_id")])
def test_splits_and_groups_under_other_names(table, split, group):
    path = table(f"path,label,state,{split},{group}\nimg/007.jpg,a,valid,Training,1\nimg/c.png,b,valid,test,2\n")
    assert rows(path) == [("007.jpg", "a", "train", "1"), ("c.png", "b", "test", "2")]


def test_labels_named_like_splits_are_no_splits(table):
    assert [row[1:3] for row in rows(table("path,label\nimg/007.jpg,train\nimg/c.png,test\n"))] == [
        ("train", None),
        ("test", None),
    ]


def test_absolute_paths_and_unicode_forms(table, tmp_path):
    index = read_index(table(f"path,label\n{tmp_path}/img/\u00e9.jpg,cafe\u0301\nimg/c.png,caf\u00e9\n"))
    assert all(Path(sample.path).exists() for sample in index.samples)
    assert (len(index.samples), index.classes) == (2, ["caf\u00e9"])


@pytest.mark.parametrize("label", ["tench, Tinca tinca", "hot dog", "T-shirt/top", "dog (toy)", '12" ruler'])
def test_ordinary_names_are_not_lists(table, label):
    path = table("")
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), ("img/007.jpg", label), ("img/c.png", "dog")])
    assert set(read_index(path).classes) == {label, "dog"}


@pytest.mark.parametrize(
    "row",
    [
        "img/007.jpg,dog",
        'img/c.png,"cat, dog"',
        "img/c.png,cat|dog",
        "img/c.png,cat;dog",
        "img/c.png,cat dog\nimg/\u00e9.jpg,dog",
        "img/c.png,\"['a', 'b']\"",
        "img/c.png,[0 1]",
        "img/c.png,cat,dog",
    ],
)
def test_multi_label_is_refused_with_its_line(table, row):
    with pytest.raises(InputError, match=r"line 4: .*[Mm]ulti-label"):
        read_index(table(f"path,label\nimg/007.jpg,cat\n\n{row}\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label1,label2\nimg/007.jpg,a,\nimg/c.png,b,c\n", "line 3: .*Multi-label"),
        ("path,label,category\nimg/007.jpg,a,x\nimg/c.png,b,x\n", "line 3: .*Multi-label"),
        ('path,label,notes\nimg/c.png,a,"x\ny"\nimg/gone.jpg,b\n', "line 4: there is no file 'img/gone.jpg'"),
        ("path,label\nimg,a\n", "line 2: there is no file"),
        ("path,label\nimg/c.png,\n", "line 2: the label is empty"),
        ("path,label\n,a\n", "line 2: the path is empty"),
        ("path,label,split\nimg/c.png,a,trian\n", "line 2: the split is 'trian'"),
        ("path,label,split\nimg/c.png,a,val\nimg/007.jpg,a,\n", "line 3: the split is empty"),
        ("path,label\nimg/c.png,Cat\nimg/007.jpg,cat\n", "'Cat' and 'cat'"),
        ("path,label\nimg/c.png,hot\u00a0dog.\nimg/007.jpg,hot_\uff44og\n", "in several ways"),
        ("path,label\nimg/c.png,1\nimg/007.jpg,1.0\n", "'1' and '1.0'"),
        (
            "path,label,valid\nimg/c.png,a,1\nimg/007.jpg,a,1\nimg/\u00e9.jpg,a,0\n",
            "may or may not say which rows are held out",
        ),
        ("path,label,phase\nimg/c.png,a,train\nimg/007.jpg,a,val\nimg/\u00e9.jpg,a,tset\n", "line 4: the split is"),
        ('path,label,notes\nimg/c.png,a,"open\nimg/007.jpg,b,\n', "line 2: a quoted field"),
        ("path,path,label\nimg/c.png,img/007.jpg,a\n", "line 1: .*twice"),
        ("image,label\nimg/c.png,masks/c.png\n", "line 2: .* is a file, not a class"),
        ("image,label\nimg/007.jpg,007.XML\n", "line 2: .* is a file, not a class"),
        ("path,label,test\nimg/c.png,a,0\nimg/007.jpg,b,1\n", "may or may not say which rows are held out"),
        ("path,label,startX,startY,endX,endY\nimg/c.png,a,1,2,3,4\n", "table of boxes"),
        ("path,label,x_top_left,y_top_left,w,h\nimg/c.png,a,1,2,3,4\n", "table of boxes"),
        ("path,target\nimg/c.png,$1.37\nimg/007.jpg,$10.96\n", "regression"),
        ("img/c.png,a\n", "no header"),
        ("path,cat,dog\nimg/c.png,1,0\n", "no header"),
        ("", "no header"),
        ("path,label\n", "lists no images"),
    ],
)
def test_faults_are_named(table, text, message):
    with pytest.raises(InputError, match=message):
        read_index(table(text))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_other_encodings_are_refused(table, encoding, line):
    with pytest.raises(InputError, match=f"line {line}: the text is not UTF-8"):
        read_index(table("path,label\nimg/c.png,caf\u00e9\n", encoding))


@pytest.mark.parametrize(
    ("text", "noted"),
    [
        ("path,label,gruop\nimg/c.png,a,1\n", "not using gruop"),
        ("path,label\nimg/c.png,A\nimg/007.jpg,a\n", "'A' and 'a'"),
        ("path,label,split\nimg/c.png,a,train\nimg/007.jpg,,test\n", "no label: 1"),
    ],
)
def test_likely_slips_are_noted(table, capsys, text, noted):
    read_index(table(text))
    assert noted in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "first", "second", "splits"),
    [
        ("is_valid", "False", "True", ["train", "val"]),
        ("Is Training Image", "1", "0", ["train", "val"]),
        ("holdout", "", "x", ["train", "val"]),
        ("is_test", "no", "yes", ["train", "test"]),
        ("Usage", "Training", "PublicTest", ["train", "test"]),
        ("role", "train set", "held-out", ["train", "val"]),
    ],
)
def test_any_column_that_says_which_rows_are_held_out_is_the_split(table, column, first, second, splits):
    path = table(f"path,label,{column}\nimg/007.jpg,a,{first}\nimg/c.png,b,{second}\n")
    assert [row[2] for row in rows(path)] == splits


@pytest.mark.parametrize(
    "error", ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#\u00a1VALOR!", "#\u041d/\u0414", "Err:502", "<NA>"]
)
def test_a_spreadsheets_error_values_are_missing_labels(table, error):
    path = table(f"path,label\nimg/007.jpg,{error}\nimg/c.png,#1\nimg/\u00e9.jpg,{error}\n")
    with pytest.raises(InputError, match=r"line 2: .*error value.*line 4\.$"):
        read_index(path)


@pytest.mark.parametrize(
    "labels", ["0.11 0.22 1", "1,5 2,5 3", "-1.5 NA 2", "12.5% 50% 75%", "1e-3 2e-3 0", "1.5mm 2mm 3mm"]
)
def test_measurements_are_no_classes(table, labels):
    path = table(
        "path;target\n" + "".join(f"{file};{label}\n" for file, label in zip(FILES, labels.split(), strict=False))
    )
    with pytest.raises(InputError, match="regression"):
        read_index(path)
    assert len(read_index(path, DataOptions("classify")).classes) == 3


def test_whole_numbers_are_classes(table):
    assert read_index(table("path,target\nimg/007.jpg,1.0\nimg/c.png,-2.0\n")).classes == ["-2.0", "1.0"]


@pytest.mark.parametrize(
    "columns",
    [
        "class,xmin,ymin,xmax,ymax",
        "label,x1,y1,x2,y2",
        "x,y,width,height,label",
        "label,bbox",
        "ClassId,EncodedPixels",
        "X_Min,Y_Min,X_Max,Y_Max",
        "class,left,top,width,height",
    ],
)
def test_a_table_of_boxes_or_outlines_is_refused_by_name(table, columns):
    path = table(f"filename,{columns}\nimg/c.png{',1' * len(columns.split(','))}\n")
    for data in (path, path.parent):
        with pytest.raises(InputError, match="table of boxes or outlines"):
            read_index(data)


def test_an_images_own_size_is_no_box(table):
    assert read_index(table("filename,width,height,class\nimg/c.png,64,64,a\n")).classes == ["a"]
