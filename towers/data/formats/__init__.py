"""Readers of arrays, image folders and TFRecord files. Each gives a `Table`; those of table files are in `tabular`."""
