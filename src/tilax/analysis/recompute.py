"""The former names of what is now in `dataflow` and `rematerialise`."""

from tilax.analysis import dataflow, rematerialise

Recipe = rematerialise.ChunkSlice


class Dataflow(dataflow.Dataflow):
    recipe = rematerialise.chunk_slice
