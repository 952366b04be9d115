"""Read the stored histograms of the rows of the summary table."""

from collections import defaultdict

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.scoring.histogram_measures import RowHistograms
from mcstudy.scoring.histograms import merge_histograms
from mcstudy.storage.aggregation import MergedTallies, TallyReader


def read_histograms(reader: TallyReader, summary: MergedTallies) -> list[RowHistograms]:
    """Return the merged histograms of each row of `summary`, whose tallies are from `reader`."""
    histograms: defaultdict[tuple[object, ...], dict[str, FloatArray]] = defaultdict(dict)
    for stored in reader.iterate_parts():
        row_indices = reader.find_table_rows(stored, "histograms")
        for ids, values in zip(stored.ids[row_indices], stored.rows["values"].take(row_indices), strict=True):
            key = reader.tally_keys[ids["key"]]
            name = str(key.name)
            by_name = histograms[ids["cell"], ids["track"], key.scale, key.estimand, key.against, key.level]
            pieces = [by_name[name]] if name in by_name else []
            by_name[name] = merge_histograms([*pieces, values.values.to_numpy()])
    rows: list[RowHistograms] = []
    for cell, track, key_index in zip(summary.cell_indices, summary.track_indices, summary.key_indices, strict=True):
        key = reader.tally_keys[key_index]
        row_id = (cell, track, key.scale, key.estimand, key.against)
        rows.append(histograms[*row_id, None] | histograms[*row_id, key.level])
    return rows
