"""Documents, workbooks and archives, through `records` and `train`."""

import gzip
import io
import json
import tarfile

import openpyxl
import pytest
from documents import epub, pdf, pdf_of_lines, word, zipped
from support import TINY, read_json, sentences, write_lines

from lmkiln.data.reading.containers import kinds


def read(kiln, name, content, *options):
    """Returns the records of a file with this content, and the notices."""
    (kiln.folder / name).write_bytes(content)
    ran = kiln.here("records", name, *options)
    return [row.get("text") if len(row) == 1 else row for row in ran.rows], ran.stderr


def refusal(kiln, name, content, *options):
    (kiln.folder / name).write_bytes(content)
    return kiln.here("records", name, *options, status=2).stderr


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_pdf_is_read_in_order_without_its_headers(kiln):
    def page(number, *lines):
        return [(50, 770, "The Annual Report"), *lines, (250, 30, f"Page {number} of 3")]

    left = [(50, 600, "The left column has a hyph-"), (50, 588, "enated word, and it goes on")]
    right = [(320, 600, "in the column on the right."), (320, 588, "It ends here.")]
    title = (50, 660, "A title that is drawn last, and that stands above both columns")
    pages = [
        page(1, *left, *right, title),
        page(2, (50, 600, "Again."), (50, 60, "12 34")),
        page(3, (50, 600, "Again.")),
    ]
    (text,), _ = read(kiln, "report.pdf.gz", gzip.compress(pdf(pages)))
    assert text.split("\n\n") == [
        "The Annual Report",
        title[2],
        "The left column has a hyphenated word, and it goes on in the column on the right. It ends here.",
        "Again.",
        "12 34",
        "Again.\n",
    ]


def test_scans_and_damaged_files_are_named_and_counted(kiln):
    files = {"a.pdf": pdf([[(50, 600, "Text.")], []]), "scan.pdf": pdf([[], []]), "cut.pdf": pdf([[]])[:40]}
    files |= {"old.doc": b"\xd0\xcf\x11\xe0" + bytes(600), "weights.pt": zipped({"version": "3"})}
    (kiln.folder / "papers").mkdir()
    for name, content in files.items():
        (kiln.folder / "papers" / name).write_bytes(content)
    for _ in range(2):  # The second time, it comes from the cache.
        ran = kiln.here("records", "papers")
        assert ran.rows == [{"text": "Text.\n"}]
        for told in (
            "scan.pdf has no text",
            "1 scanned",
            "on 1 of its 2 pages",
            "cut.pdf is damaged",
            "old.doc is in a",
        ):
            assert told in ran.stderr
    assert "OCR" in kiln.here("records", "papers/scan.pdf", status=2).stderr


@pytest.mark.parametrize(("encoding", "declared"), [("utf-8", False), ("cp1252", True), ("utf-16", False)])
def test_a_page_gives_its_text_as_a_browser_breaks_it(kiln, encoding, declared):
    page = f"""<!doctype html><html><head>{f"<meta charset={encoding}>" * declared}<title>No</title>
    <style>p {{}}</style></head><body><header>A site</header><nav><a>Home</a></nav>
    <script>if (1 < 2) no()</script><!-- No -->
    <article><header><h1>Caf&eacute; crème</h1></header><p>One <b>bold</b>ly
       wrapped line.<br>Another &lt;one&gt;.<ul><li>a<li>b</ul><pre>def f():
    pass</pre><table><tr><th>x<th>y<tr><td>1<td>2</table></article><footer>© 2020</footer>""".encode(encoding)
    found, notices = read(kiln, "page.html", page, "--data.documents", "paragraph")
    assert found == [
        "Café crème",
        "One boldly wrapped line.\nAnother <one>.",
        "a\nb",
        "def f():\n    pass",
        "x\ty\n1\t2",
    ]
    assert "menus" in notices
    assert "<h1>" in read(kiln, "page.html", page, "--data.format", "text")[0][0]


def test_word_and_epub_files(kiln):
    def paragraph(text):
        return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"

    cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in "ab")
    changes = "<w:p><w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins><w:r><w:t>New</w:t></w:r></w:ins></w:p>"
    body = paragraph("Größe &lt;1") + f"<w:tbl><w:tr>{cells}</w:tr></w:tbl>" + changes + "<w:p><m:oMath/></w:p>"
    found, notices = read(kiln, "letter.docx", word(body))
    assert found == ["Größe <1\n\na\tb\n\nNew\n"] and "equations" in notices
    assert read(kiln, "book.epub", epub(["<p>Één</p>", "<p>Two</p>"]))[0] == ["Één\n\nTwo\n"]
    locked = epub(["<p>One</p>"], encryption='<CipherReference URI="book/text/part%200.xhtml"/>')
    assert "DRM" in refusal(kiln, "locked.epub", locked)


def test_a_workbook_is_read_as_its_csv_would_be(kiln):
    rows = [["Survey of 2026"], [], ["text", "label"], ['A; "fine"\nfilm', 1], ["007", 0], ["Dull, dull", 0.0]]
    content = workbook(Train=rows, Test=[["text", "label"], ["Another", 1]])
    found, notices = read(kiln, "book.xlsx", content, "--task", "classify")
    assert [tuple(row.values()) for row in found] == [('A; "fine"\nfilm', "1"), ("007", "0"), ("Dull, dull", "0")]
    assert "'Train', 'Test'. Only the first" in notices
    assert read(kiln, "book.xlsx", content, "--data.split", "test")[0] == ["Another"]
    assert "no sheet 'dev'" in refusal(kiln, "book.xlsx", content, "--data.split", "dev")


def test_an_archive_is_read_as_its_folder_would_be(kiln):
    files = {
        "b/rows.jsonl.gz": gzip.compress(b'{"text": "Second"}\n'),
        "a.pdf": pdf_of_lines(["First"]),
        "../../outside.txt": b"Third\n",
        "__MACOSX/._a.pdf": b"\0\5",
        "inner.zip": zipped({"a.txt": "Never"}),
    }
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:xz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    for name, content in (("all.zip", zipped(files)), ("all.tar.xz", packed.getvalue())):
        found, notices = read(kiln, name, content)
        assert found == ["First\n", "Second", "Third\n"] and f"{name}/inner.zip is not read" in notices
    assert "all.zip/bad.jsonl, line 2" in refusal(kiln, "all.zip", zipped({"bad.jsonl": '{"text": "a"}\n{"te\n{}\n'}))
    assert "is damaged" in refusal(kiln, "all.zip", zipped(files)[:-30])


def test_what_would_exhaust_the_memory_or_the_disk_is_refused_at_once(kiln):
    assert "limit of 500 times" in refusal(kiln, "zeros.zip", zipped({"zeros": bytes(110_000_000)}))
    book = openpyxl.Workbook()
    book.active["A1"] = "text"
    book.active["XFD1048576"] = "stray"
    book.save(content := io.BytesIO())
    assert "XFD1048576" in refusal(kiln, "book.xlsx", content.getvalue())
    assert "too deeply" in refusal(kiln, "deep.html", b"<div>" * 5000 + b"Text")


def test_a_run_goes_on_with_the_files_that_it_began_with(kiln, monkeypatch):
    """That holds once the extra is installed, and for runs of format version 1, which record no kinds."""
    write_lines(kiln.folder / "data/page.html", [f"<p>{line}</p>" for line in sentences(200)])
    (kiln.folder / "data/paper.pdf").write_bytes(pdf_of_lines(sentences(200, seed=1)))
    with monkeypatch.context() as patch:
        patch.setattr(kinds, "find_spec", lambda name: None)
        notices = kiln.here("train", "causal", "data", *TINY, "--budget", "2steps", "--out", "run").stderr
        assert "paper.pdf is not read" in notices and "page.html is read with its tags" in notices
        assert "lmkiln[documents]" in kiln.here("records", "data/paper.pdf", status=2).stderr
    kiln.here("resume", "run", "--budget", "3steps")
    identity = read_json(kiln.folder / "run/data.json")
    del identity["containers"]
    write_lines(kiln.folder / "run/data.json", [json.dumps(identity)])
    (kiln.folder / "data/more.zip").write_bytes(zipped({"a.txt": "More"}))
    assert kiln.here("resume", "run", "--budget", "4steps", "--json").json["steps"] == 4
