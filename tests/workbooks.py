"""Writing small .xlsx files by hand, so that the reader is checked against the format itself."""

import zipfile
from xml.sax.saxutils import escape

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = 'xmlns="http://schemas.openxmlformats.org/package/2006/relationships"'


def _cell(place, value):
    if value is None:
        return ""
    if value == "#N/A":
        return f'<c r="{place}" t="e"><v>#N/A</v></c>'
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    return f'<c r="{place}"><v>{value}</v></c>'


def write_xlsx(path, **sheets):
    """Write each list of rows as the sheet of that name."""
    listed = links = ""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        for number, (name, rows) in enumerate(sheets.items(), 1):
            listed += f'<sheet name="{name}" sheetId="{number}" r:id="r{number}"/>'
            links += (
                f'<Relationship Id="r{number}" Type="{_LINKS}/worksheet" '
                f'Target="worksheets/sheet{number}.xml"/>'
            )
            data = "".join(
                f'<row r="{line}">'
                + "".join(_cell(f"{chr(65 + at)}{line}", own) for at, own in enumerate(row))
                + "</row>"
                for line, row in enumerate(rows, 1)
            )
            sheet = f"<worksheet {_MAIN}><sheetData>{data}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/sheet{number}.xml", sheet)
        workbook = f'<workbook {_MAIN} xmlns:r="{_LINKS}"><sheets>{listed}</sheets></workbook>'
        book.writestr("xl/workbook.xml", workbook)
        main = f'<Relationship Id="r" Type="{_LINKS}/officeDocument" Target="xl/workbook.xml"/>'
        for name, content in (("_rels/.rels", main), ("xl/_rels/workbook.xml.rels", links)):
            book.writestr(name, f"<Relationships {_PACKAGE}>{content}</Relationships>")
    return path
