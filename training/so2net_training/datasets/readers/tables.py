"""Image files that are labeled by a CSV or TSV table. `label_tables.py` parses each table."""

from pathlib import Path

from so2net.errors import So2netError
from so2net.progress import log_message
from so2net_training.datasets.label_tables import ImageIndex, LabelTable, is_pixel_table, is_table
from so2net_training.datasets.readers import DIRECTORY_READERS, FILE_READERS, DirectorySource
from so2net_training.datasets.samples import Sample, report_unlabeled_images
from so2net_training.datasets.tree import File, scan_tree


@DIRECTORY_READERS.register(order=10)
def read_label_tables(source: DirectorySource) -> list[Sample] | None:
    """Class directories take precedence, unless a table assigns different classes, which is an error."""
    has_classes = source.has_class_directories
    files = [file for file in source.directory.files if is_table(file) and not is_pixel_table(file)]
    if not files:
        return None
    index = ImageIndex(file for file in source.directory.walk_files() if file.suffix not in (".csv", ".json"))
    samples: dict[str, Sample] = {}
    for file in files:
        try:
            table = LabelTable(file, index)
            if table.file_column is None or (has_classes and table.label_column is None):
                continue
            for sample in table.read_items(source.split):
                if (label := samples.get(sample.name, sample).target) != sample.target and not has_classes:
                    raise So2netError(
                        f"{file.path} labels {sample.name} {sample.target!r}, but another table labels it {label!r}. "
                        "Pass one table as --data."
                    )
                samples[sample.name] = sample
        except So2netError as error:
            if not has_classes:
                raise
            log_message(f"{file.path} is ignored, and the directories give the classes. {error}")
    if not has_classes:
        return list(samples.values()) or None
    pairs = {(name.rpartition("/")[0].rpartition("/")[2], sample.target) for name, sample in samples.items()}
    if any(directory_name == label for directory_name, label in pairs) or len(pairs) == len(dict(pairs)):
        return None
    raise So2netError(
        f"The subdirectories and {files[0].path} assign different classes. Pass the table as --data to use its labels, "
        "or remove it to use the directories."
    )


@FILE_READERS.register(order=40)
def read_label_table_file(path: Path) -> list[Sample]:
    root = scan_tree(path.parent)
    table = LabelTable(File.from_path(path), ImageIndex(root.walk_files()))
    if table.file_column is None:
        raise So2netError(f"{path} contains no rows of pixels, and names no images in or below its directory.")
    samples = table.read_items("train")
    report_unlabeled_images(root, samples)
    return samples
