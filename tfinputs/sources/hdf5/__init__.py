"""HDF5 files as a source: h5py finds where the data lies, and mostly we read it ourselves."""
