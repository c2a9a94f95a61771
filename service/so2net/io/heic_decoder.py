"""A script that decodes HEIC from standard input. It writes a line with the dtype and shape, then the pixels."""

import sys

import pillow_heif

if __name__ == "__main__":
    image = pillow_heif.open_heif(sys.stdin.buffer.read(), convert_hdr_to_8bit=False)
    if image.size[0] * image.size[1] > int(sys.argv[1]):
        sys.exit("The image is larger than its header says.")
    array = image.__array_interface__
    print(array["typestr"], *array["shape"], flush=True)
    sys.stdout.buffer.write(array["data"])
