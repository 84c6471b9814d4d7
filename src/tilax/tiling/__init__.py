"""The tiler. It cuts a dimension of a program into chunks, and a policy in each backend says which, and how small.

    Into        The field's name   Module             The chunks
    programs    tiling             split_dimensions   run in parallel, each on its own elements of the outputs
    a loop      strip-mining       strip_mine         run in order, and add to the totals that the loop carries
    partials    split-K            share_reductions   are trips of such a loop, in parallel, whose totals meet later

All three follow an axis from op to op with `analysis.axes`, and rewrite each op with `chunks.Cutter`.
"""
