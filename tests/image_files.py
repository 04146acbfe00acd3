"""Builds image and document files for tests."""

import io
import struct

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

LOCATION_MARKER = b"SECRET-LOCATION"


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_location_exif(orientation=1):
    """Return EXIF data whose GPS directory contains `LOCATION_MARKER`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSMapDatum: LOCATION_MARKER.decode()}
    return exif.tobytes()


def create_document(colors, image_format, size=(72, 144)):
    """Return a PDF or TIFF with one solid page for each of `colors`."""
    first_page, *other_pages = [Image.new("RGB", size, color) for color in colors]
    return encode_image(first_page, image_format, save_all=True, append_images=other_pages)


def create_text_pdf(page_texts, rotation=0):
    """Return a PDF of 300 by 200 points, with each of `page_texts` at the top left of its page."""
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"", b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"]
    for text in page_texts:
        content = b"BT /F1 20 Tf 20 160 Td (%b) Tj ET" % text.encode()
        objects.append(b"<</Length %d>>stream\n%b\nendstream" % (len(content), content))
        objects.append(
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Rotate %d/Contents %d 0 R"
            b"/Resources<</Font<</F1 3 0 R>>>>>>" % (rotation, len(objects))
        )
    page_references = b" ".join(b"%d 0 R" % number for number in range(5, len(objects) + 1, 2))
    objects[1] = b"<</Type/Pages/Count %d/Kids[%b]>>" % (len(page_texts), page_references)
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % entry for entry in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF\n"  # readers rebuild the cross-reference table


def create_icc_profile(rgb_to_xyz, gamma):
    """Return an ICC v2 matrix profile for the D50 matrix `rgb_to_xyz` and the exponent `gamma`."""

    def pack_xyz(values):
        return struct.pack(">3i", *(round(value * 65536) for value in values))

    white_point = pack_xyz((0.9642, 1.0, 0.8249))
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white_point}
    for channel, column in zip((b"r", b"g", b"b"), np.transpose(rgb_to_xyz), strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_xyz(column)
        tags[channel + b"TRC"] = struct.pack(">4s4xIH2x", b"curv", 1, round(gamma * 256))
    tag_table = struct.pack(">I", len(tags))
    tag_data = b""
    data_offset = 132 + 12 * len(tags)
    for signature, data in tags.items():
        tag_table += struct.pack(">4sII", signature, data_offset + len(tag_data), len(data))
        tag_data += data
    header = struct.pack(
        ">I4xI12s12x4s28x12s48x", data_offset + len(tag_data), 0x02100000, b"mntrRGB XYZ ", b"acsp", white_point
    )
    return header + tag_table + tag_data
