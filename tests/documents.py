"""Writes small documents, as their formats' specifications lay them out."""

import io
import zipfile


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def pdf(pages):
    """Each page is a list of (x, y, text), drawn in that order. An empty page holds a picture."""
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "", "<< /Type /Font /Subtype /Type1 /BaseFont /Courier >>"]
    for lines in pages:
        drawing = "".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET\n" for x, y, text in lines)
        drawing = drawing or "500 0 0 700 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 ID a EI"
        objects.append(f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream")
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< {page} /Contents {len(objects)} 0 R >>")
    children = " ".join(f"{5 + 2 * number} 0 R" for number in range(len(pages)))
    objects[1] = f"<< /Type /Pages /Kids [{children}] /Count {len(pages)} >>"
    text = "%PDF-1.4\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{text}{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n".encode()


def pdf_of_lines(lines, per_page=20):
    pages = [lines[start : start + per_page] for start in range(0, len(lines), per_page)]
    return pdf([[(50, 650 - 25 * number, line) for number, line in enumerate(page)] for page in pages])


def word(body):
    namespaces = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    namespaces += ' xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
    return zipped({"word/document.xml": f"<w:document {namespaces}><w:body>{body}</w:body></w:document>"})


def epub(chapters, **others):
    """The chapters are stored in the reverse of their order."""
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{number}" href="text/part%20{number}.xhtml"/>' for number in reversed(numbers))
    spine = "".join(f'<itemref idref="c{number}"/>' for number in numbers)
    files = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="a"><rootfile full-path="book/package.opf"/></container>',
        "book/package.opf": f'<package xmlns="b"><manifest>{items}</manifest><spine>{spine}</spine></package>',
    }
    for number in reversed(numbers):
        page = (
            f'<?xml version="1.0" encoding="utf-8"?><html><head><title/></head><body>{chapters[number]}</body></html>'
        )
        files[f"book/text/part {number}.xhtml"] = page
    return zipped(files | {f"META-INF/{name}.xml": text for name, text in others.items()})
