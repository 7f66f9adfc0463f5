"""Flash attention and its gradient kernels, in Triton. `gpu.py` supplies the hooks.

A program owns a block of rows or of keys, and sweeps over the blocks of the other axis. A tile has the owned axis
first, so in the gradient of keys and values the scores are transposed.
"""

from hlocc.dsl.triton import Template

FORWARD = Template("""
    $find_own_block()
    row = own * $tile_rows + tl.arange(0, $tile_rows)
    $load_owned_matrices()
    $hoist_invariants()
    maximum = tl.full([$tile_rows], float('-inf'), tl.float32)
    total = tl.zeros([$tile_rows], tl.float32)
    if $has_sink:
        maximum = tl.where(split == 0, $sink(), maximum)
        total = tl.exp2(maximum - tl.where(maximum == float('-inf'), 0.0, maximum))
    $zero_sums()
    $find_live_blocks()

    # A row with no logit well above the fill, as when every key is masked, needs the skipped blocks too.
    # The bounds are not carried between the phases: Triton 3.6 would drop their update as unused.
    for phase in $phases:
        start, length = first, live
        if $can_skip:
            is_empty = (maximum <= $min_skipping_maximum) & (row < $rows)
            rest = tl.max(is_empty.to(tl.int32), 0) * ($swept_blocks - live)
            start, length = first + phase * live, tl.where(phase == 0, live, rest)
        for step in range(start + length * split // $splits, start + length * (split + 1) // $splits):
            block = tl.where(step < $swept_blocks, step, step - $swept_blocks) if $can_skip else step
            key = block * $tile_keys + tl.arange(0, $tile_keys)
            $load_swept_matrices()
            logit = $logit()
            highest = tl.maximum(maximum, tl.max(logit, 1))
            shift = tl.where(highest == float('-inf'), 0.0, highest)
            exponent = tl.exp2((logit - shift[:, None]) * $log2_e)
            decay = tl.exp2((maximum - shift) * $log2_e)
            total = tl.fma(total, decay, tl.sum(exponent, 1))
            maximum = highest
            sum0 *= decay[:, None]
            $add_products()
    if $normalized:
        sum0 *= (1 / total)[:, None]

    # Only a program with a row whose softmax is undefined sweeps over the guard again.
    if $is_guarded:
        is_undefined = ~(total > 0) & (row < $rows)
        # An empty row is empty in every split, so they share the sweep. A NaN may be in one alone.
        has_nan = tl.max((total != total).to(tl.int32), 0) > 0
        begin = tl.where(has_nan, 0, $swept_blocks * split // $splits)
        end = tl.where(has_nan, $swept_blocks, $swept_blocks * (split + 1) // $splits)
        passes = tl.zeros([$tile_rows], tl.int32)
        for block in range(begin, end * tl.max(is_undefined.to(tl.int32), 0)):
            key = block * $tile_keys + tl.arange(0, $tile_keys)
            passes |= tl.max($guard(), 1)
        undefined = tl.where(passes > 0, float('nan'), 0.0)
        sum0 = tl.where(is_undefined[:, None], undefined[:, None], sum0)
    elif not $normalized:
        sum0 *= tl.where(total > 0, 1.0, float('nan'))[:, None]

    $store_sums()
    tl.store(out1 + batch * $rows + row + split * $all_rows, maximum, $row_mask)
    tl.store(out2 + batch * $rows + row + split * $all_rows, total, $row_mask)
""")

QUERY_GRADIENT = Template("""
    $find_own_block()
    row = own * $tile_rows + tl.arange(0, $tile_rows)
    $load_owned_matrices()
    maximum = $saved(row-maximum)
    total = $saved(row-sum)
    delta = $row_delta()
    if $stores_delta:
        tl.store($last_result + batch * $rows + row, delta, $row_mask)
    if $has_products:
        $hoist_invariants()
        $zero_sums()
        $find_live_blocks()
        # A row with no logit well above the fill has weights in the skipped blocks too.
        if $can_skip:
            has_empty = tl.max(((maximum <= $min_skipping_maximum) & (row < $rows)).to(tl.int32), 0) > 0
            first, live = tl.where(has_empty, 0, first), tl.where(has_empty, $swept_blocks, live)
        for block in range(first + live * split // $splits, first + live * (split + 1) // $splits):
            key = block * $tile_keys + tl.arange(0, $tile_keys)
            $load_swept_matrices()
            $branch_on_mask()
            $add_products()
        $store_sums()
""")

KEY_GRADIENT = Template("""
    $find_own_block()
    key = own * $tile_keys + tl.arange(0, $tile_keys)
    $load_owned_matrices()
    $hoist_invariants()
    $zero_sums()
    $find_live_blocks()
    # A row with no logit well above the fill has weights in the skipped blocks too.
    if $can_skip:
        is_empty = tl.zeros([$scanned_rows], tl.int32)
        for start in range(0, $rows, $scanned_rows):
            scanned = tl.minimum(start + tl.arange(0, $scanned_rows), $rows - 1)
            is_empty |= (tl.load(in0 + batch * $rows + scanned) <= $min_skipping_maximum).to(tl.int32)
        has_empty = tl.max(is_empty, 0) > 0
        first, live = tl.where(has_empty, 0, first), tl.where(has_empty, $swept_blocks, live)
    # If this loop's start came from the loop above, Triton 3.9 would know no alignment in it, and load by elements.
    begin = live * split // $splits
    for step in range(live * (split + 1) // $splits - begin):
        block = first + begin + step
        row = block * $tile_rows + tl.arange(0, $tile_rows)
        $load_swept_matrices()
        maximum = $saved(row-maximum)
        total = $saved(row-sum)
        delta = $row_delta()
        $branch_on_mask()
        $add_products()
    $store_sums()
""")

# A program owns one tile, and sums it over a run of matrices.
MATRIX_GRADIENT = Template("""
    key = tl.program_id(0) % $swept_blocks * $tile_keys + tl.arange(0, $tile_keys)
    row = tl.program_id(0) // $swept_blocks % $owned_blocks * $tile_rows + tl.arange(0, $tile_rows)
    run = (tl.program_id(0) // ($swept_blocks * $owned_blocks)).to($index_type)
    stored = tl.zeros([$tile_rows, $tile_keys], tl.float32)
    for repeat in range($repeats):
        batch = run * $repeats + repeat
        $load_owned_matrices()
        $load_swept_matrices()
        maximum = $saved(row-maximum)
        total = $saved(row-sum)
        delta = $row_delta()
        stored += $stored_weight()
    tl.store(out0 + (run * $rows + row[:, None]) * $swept_extent + key[None, :], stored, $tile_mask)
""")

# Under a causal mask the last rows and the first keys have most to do, so they start first: those of all the
# matrices of a group, whose swept operands share the cache.
OWN_BLOCK = Template("""
    number = $program_id()
    part = number % $parts
    split = number // $parts % $splits
    program = number // ($parts * $splits)
    first_batch = program // ($group * $owned_blocks) * $group
    members = tl.minimum($batches - first_batch, $group) if $batches % $group else $group
    turn = program % ($group * $owned_blocks)
    batch = (first_batch + turn % members).to($index_type)
    own = $owned_blocks - 1 - turn // members if $owns_rows else turn // members
""")

# Finds the shortest run of `live` swept blocks, from `first`, outside which all can be skipped.
LIVE_BLOCKS = Template("""
    blocks = tl.arange(0, $tested_blocks)
    first_owned = own * $tile_owned
    last_owned = tl.minimum(first_owned + $tile_owned, $owned_extent) - 1
    first_swept = blocks * $tile_swept
    last_swept = tl.minimum(first_swept + $tile_swept, $swept_extent) - 1
    is_live = (blocks < $swept_blocks) & ~$skips()
    first = tl.min(tl.where(is_live, blocks, $swept_blocks), 0)
    live = tl.maximum(tl.max(tl.where(is_live, blocks + 1, 0), 0) - first, 0)
    if $branches_on_mask:
        is_idle = $mask_is_idle()
        first_idle = tl.min(tl.where(is_idle, blocks, $swept_blocks), 0)
        end_idle = tl.min(tl.where(~is_idle & (blocks >= first_idle), blocks, $swept_blocks), 0)
""")

MASK_BRANCH = Template("""
    masked = $unmasked
    if (block < first_idle) | (block >= end_idle):
        masked = $masked()
    # For AMD, Triton lays out two products for each other only if it sees that one feeds the other, and it does not
    # look into branches. It drops this select after that.
    if $is_amd:
        masked = tl.where(tl.program_id(0) >= 0, masked, $unmasked)
""")

# LLVM would unroll a loop whose count it knew and hold every chunk in registers, so `one` is a parameter.
CHUNKED_DOT = Template("""
    $total = tl.zeros($shape, tl.float32)
    for offset in range(0, $depth * one, $chunk):
        $total = tl.dot($owned(), tl.trans($swept()), $total, input_precision='$precision')
""")
