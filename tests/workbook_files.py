"""Writers of minimal .xls, .xlsb and .ods workbooks. A cell is a number, a string, `#DIV/0!`, or in .ods a formula."""

import struct
import zipfile

import xlwt

DIVISION_ERROR = "#DIV/0!"
ODS_NAMESPACES = {
    **{name: f"urn:oasis:names:tc:opendocument:xmlns:{name}:1.0" for name in ("office", "table", "text")},
    "calcext": "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0",
}


def write_xls(rows, path="t.xls"):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Data")
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            if cell == DIVISION_ERROR:
                sheet.row(row_index).set_cell_error(column_index, cell)
            else:
                sheet.write(row_index, column_index, cell)
    workbook.save(path)
    return path


def write_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def encode_record(record_type, payload=b""):
    header = [record_type] if record_type < 128 else [record_type % 128 + 128, record_type // 128]
    return bytes([*header, len(payload)]) + payload


def encode_wide_string(text):
    return struct.pack("<I", len(text)) + text.encode("utf-16-le")


def encode_xlsb_cell(column_index, cell):
    prefix = struct.pack("<II", column_index, 0)
    if cell == DIVISION_ERROR:
        return encode_record(3, prefix + b"\7")
    if isinstance(cell, str):
        return encode_record(6, prefix + encode_wide_string(cell))
    return encode_record(5, prefix + struct.pack("<d", cell))


def write_xlsb(rows, path="t.xlsb"):
    sheet = encode_record(148, struct.pack("<4I", 0, len(rows) - 1, 0, len(rows[0]) - 1)) + encode_record(145)
    for row_index, row in enumerate(rows):
        sheet += encode_record(0, struct.pack("<I", row_index) + bytes(13))
        sheet += b"".join(encode_xlsb_cell(*item) for item in enumerate(row))
    sheet_entry = encode_record(156, bytes(8) + encode_wide_string("rId1") + encode_wide_string("Data"))
    relationship = '<Relationship Id="rId1" Target="worksheets/sheet1.bin"/>'
    members = {
        "xl/workbook.bin": sheet_entry + encode_record(144) + encode_record(132),
        "xl/_rels/workbook.bin.rels": f"<Relationships>{relationship}</Relationships>",
        "xl/worksheets/sheet1.bin": sheet + encode_record(146) + encode_record(130),
    }
    return write_archive(path, members)


def format_ods_cell(cell):
    if cell is None:
        return "<table:covered-table-cell/>"
    if isinstance(cell, tuple):  # A value, and the number of rows that it spans.
        return format_ods_cell(cell[0]).replace(" ", f' table:number-rows-spanned="{cell[1]}" ', 1)
    text = f"<text:p>{cell}</text:p>"
    if cell == DIVISION_ERROR:
        attributes = 'office:value-type="string" office:string-value="" calcext:value-type="error"'
    elif not isinstance(cell, str):
        attributes = f'office:value-type="float" office:value="{cell}"'
    elif cell.startswith("="):
        return f'<table:table-cell table:formula="of:{cell}"/>'
    else:
        attributes = 'office:value-type="string"'
    return f"<table:table-cell {attributes}>{text}</table:table-cell>"


def write_ods(rows, path="t.ods"):
    namespaces = " ".join(f'xmlns:{name}="{uri}"' for name, uri in ODS_NAMESPACES.items())
    table = "".join(f"<table:table-row>{''.join(map(format_ods_cell, row))}</table:table-row>" for row in rows)
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest/>",
        "content.xml": f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
        f'<table:table table:name="Data">{table}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>",
    }
    return write_archive(path, members)
