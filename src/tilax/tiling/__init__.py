"""The tiler. `axis_graph` finds the dimensions of a program, and `cut` cuts them into chunks.

    Into       The field's name   Chosen by          Emitted by         The chunks
    programs   tiling             split_programs     split_dimensions   run in parallel, each on its own outputs
    a loop     strip-mining       fit_tiles          strip_mine         run in order, and add to the loop's totals
    partials   split-K            share_reductions   partials           run in parallel, and their totals meet later

Each backend's `tiling.py` is the policy that says which to cut, and how small. `chunks.Cutter` rewrites each op.
"""
