"""RETURNN's HDF files."""

from toolkit.datasets._hdf._dataset import HDFDataset
from toolkit.datasets._hdf._normalization import NormalizationData
from toolkit.datasets._hdf._simple_writer import SimpleHDFWriter
from toolkit.datasets._hdf._writer import HDFWriter

__all__ = ["HDFDataset", "HDFWriter", "NormalizationData", "SimpleHDFWriter"]
