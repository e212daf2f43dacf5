"""The Triton kernels: plan the shares, attend over each share, merge the KV splits.

A *share* is a run of tiles that one program walks for one KV head. Where it overlaps a request it
is a KV split of it, and leaves a partial output and LSE (base 2) in slot `share + request`. Both
numbers only grow along the run, so slots are unique and a request's slots are consecutive.

Sizes are not specialised on: a new batch, page size or query length compiles nothing.
"""

import triton
import triton.language as tl

# The row max starts finite, so that a row that sees no key computes no inf - inf.
LOWEST = tl.constexpr(-3.0e38)
# A run of this many tokens (the smallest page) has one page number. Addresses are worked out once
# a run, on scalars: doing it for each token made the loop half as long again.
RUN = tl.constexpr(16)


# Triton has wrappers of these two instructions, but those of release 3.4 do not compile.
@triton.jit
def wait_for_previous_kernel() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def let_next_kernel_start() -> None:
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def wait_and_release(DEPENDENT: tl.constexpr) -> None:
    """Programmatic dependent launch: comes before a kernel reads what the previous one writes."""
    if DEPENDENT:
        wait_for_previous_kernel()
        # The release follows the wait, so that the next kernel overlaps none but this one.
        let_next_kernel_start()


@triton.jit
def tiles_of(length: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """A request's tiles. An empty one takes one too, so that every request has a KV split."""
    return (tl.maximum(length, 1) - 1) // TILE + 1


@triton.jit
def load_costs(
    lengths: tl.tensor,
    requests: tl.tensor,
    batch: tl.tensor,
    TILE: tl.constexpr,
    REQUEST_COST: tl.constexpr,
) -> tl.tensor:
    """What each request takes of the line that is shared out: a gap, then its tiles."""
    tiles = tiles_of(tl.load(lengths + requests, mask=requests < batch, other=0), TILE)
    return tl.where(requests < batch, REQUEST_COST + tiles, 0).to(tl.int64)


@triton.jit(do_not_specialize=["lengths", "batch"])
def plan_kernel(
    lengths: tl.tensor,
    share_map: tl.tensor,
    request_map: tl.tensor,
    batch: tl.tensor,
    TILE: tl.constexpr,
    REQUEST_COST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per share. `reference.fill_plan` is the same in torch."""
    share = tl.program_id(0)
    total = tl.zeros([], tl.int64)
    for block in range(0, batch, BLOCK):
        total += tl.sum(load_costs(lengths, block + tl.arange(0, BLOCK), batch, TILE, REQUEST_COST))
    size = tl.cdiv(total, tl.num_programs(0))
    cut = share * size
    begin = tl.minimum(cut, total - 1)

    passed = tl.zeros([], tl.int64)
    count = tl.zeros([], tl.int64)
    for block in range(0, batch, BLOCK):
        requests = block + tl.arange(0, BLOCK)
        costs = load_costs(lengths, requests, batch, TILE, REQUEST_COST)
        ends = passed + tl.cumsum(costs)
        tiles = tl.maximum(costs - REQUEST_COST, 0)
        starts = ends - tiles
        passed += tl.sum(costs)
        count += tl.sum(tl.maximum(tl.minimum(ends, cut + size) - tl.maximum(starts, cut), 0))

        begins_here = (ends - costs <= begin) & (begin < ends)
        entry = share_map + 3 * share + tl.zeros_like(requests)
        tl.store(entry, requests, mask=begins_here)
        tl.store(entry + 1, tl.maximum(begin - starts, 0), mask=begins_here)

        if share == 0:
            entry = request_map + 3 * requests
            tl.store(entry, tiles, mask=requests < batch)
            tl.store(entry + 1, starts // size, mask=requests < batch)
            tl.store(entry + 2, (ends - 1) // size - starts // size + 1, mask=requests < batch)
    tl.store(share_map + 3 * share + 2, count)


@triton.jit
def look_up_pages(
    table: tl.tuple, request: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The page of each run of a tile, as a tuple of scalars; -1 past the end of the table."""
    entries, stride, page_bits, end = table
    # The lookup ignores the request's length: `present_tokens` leaves unused entries out.
    pages: tl.tuple = ()
    for run in tl.static_range(TILE // RUN):
        token = tile * TILE + run * RUN
        entry = entries + request.to(tl.int64) * stride + (token >> page_bits)
        pages += (tl.load(entry, mask=token < end, other=-1),)
    return pages


@triton.jit
def present_tokens(
    pages: tl.tuple, tile: tl.tensor, end: tl.tensor, page_count: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Which of a tile's tokens lie before `end`, on a page that the cache has."""
    tokens = tl.arange(0, TILE)
    limits = tl.zeros([TILE], tl.int32)
    for run in tl.static_range(TILE // RUN):
        in_cache = (pages[run] >= 0) & (pages[run] < page_count)
        limits = tl.where(tokens // RUN == run, tl.where(in_cache, end - tile * TILE, 0), limits)
    return tokens < limits


@triton.jit
def load_tile(
    channels: tl.tensor,
    strides: tl.tuple,
    pages: tl.tuple,
    page_bits: tl.tensor,
    tile: tl.tensor,
    present: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Load a tile of K or V. Absent tokens read as zeros, whatever the cache holds there."""
    tokens = tl.arange(0, TILE)
    starts = tl.zeros([TILE], tl.int64)
    for run in tl.static_range(TILE // RUN):
        slot = (tile * TILE + run * RUN) & ((1 << page_bits) - 1)
        start = pages[run].to(tl.int64) * strides[0] + slot.to(tl.int64) * strides[1]
        starts = tl.where(tokens // RUN == run, start, starts)
    in_run = channels[None, :] + (tokens % RUN).to(tl.int64)[:, None] * strides[1]
    return tl.load(in_run + starts[:, None], mask=present[:, None], other=0.0)


@triton.jit(
    do_not_specialize=[
        "page_table", "lengths", "table_stride", "capacity", "page_count", "page_bits",
        "q_len", "heads", "group", "splits",
    ]
)  # fmt: skip
def attend_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    page_table: tl.tensor,
    lengths: tl.tensor,
    share_map: tl.tensor,
    request_map: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    page_bits: tl.tensor,
    q_len: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program per (share, KV head, block of query rows). `splits` is 0 when there is a plan."""
    # Heads vary fastest: programs that start together then read the same pages together.
    row_blocks = tl.cdiv(q_len * group, ROWS)
    kv_heads = heads // group
    share = tl.program_id(0) // (row_blocks * kv_heads)
    kv_head = (tl.program_id(0) // row_blocks % kv_heads).to(tl.int64)
    rows = tl.program_id(0) % row_blocks * ROWS + tl.arange(0, ROWS)
    query = rows // group
    head = kv_head * group + rows % group
    is_query = query < q_len
    channels = tl.arange(0, HEAD_DIM)
    q_offsets = query.to(tl.int64) * q_strides[1] + head * q_strides[2]
    q_rows = q + q_offsets[:, None] + channels[None, :]
    k_channels = k_cache + kv_head * k_strides[2] + channels
    v_channels = v_cache + kv_head * v_strides[2] + channels
    table = (page_table, table_stride, page_bits, capacity)

    # Each branch waits for itself: ptxas would lift one wait above the divisions before it.
    if splits == 0:
        wait_and_release(DEPENDENT)
        request = tl.load(share_map + 3 * share)
        tile = tl.load(share_map + 3 * share + 1)
        count = tl.load(share_map + 3 * share + 2)
        tiles = tl.load(request_map + 3 * request)
        length = tl.load(lengths + request)
    else:
        request = share // splits
        wait_and_release(DEPENDENT)
        length = tl.load(lengths + request)
        tiles = tiles_of(length, TILE)
        size = tl.cdiv(tiles, splits)
        tile = share % splits * size
        count = tl.minimum(size, tiles - tile)

    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    pages = look_up_pages(table, request, tile, TILE)

    # One flat loop, with Q read anew for each tile: the loads then run ahead across the ends of
    # requests, instead of starting the pipeline again for each.
    for step in range(count):
        present = present_tokens(pages, tile, tl.minimum(length, capacity), page_count, TILE)
        queries = tl.load(
            q_rows + request.to(tl.int64) * q_strides[0], is_query[:, None], other=0.0
        )
        keys = load_tile(k_channels, k_strides, pages, page_bits, tile, present, TILE)
        values = load_tile(v_channels, v_strides, pages, page_bits, tile, present, TILE)

        tokens = tile * TILE + tl.arange(0, TILE)
        visible = present[None, :] & (tokens[None, :] <= (length - q_len + query)[:, None])
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * scale_log2, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)
        p = tl.exp2(scores - new_max[:, None]).to(values.dtype)
        # Summing the rounded weights keeps an offset in V exact.
        row_sum = row_sum * rescale + tl.sum(p.to(tl.float32), 1)
        out = tl.dot(p, values, out * rescale[:, None])
        row_max = new_max

        request_ends = tile + 1 == tiles
        share_ends = step + 1 == count
        if request_ends | share_ends:
            slot = ((share + request).to(tl.int64) * q_len + query) * heads + head
            divisor = tl.where(row_sum == 0, 1.0, row_sum)
            target = partial_out + slot[:, None] * HEAD_DIM + channels[None, :]
            tl.store(target, out * (1 / divisor)[:, None], mask=is_query[:, None])
            tl.store(partial_lse + slot, row_max + tl.log2(divisor), mask=is_query)
            row_max = tl.full([ROWS], LOWEST, tl.float32)
            row_sum = tl.zeros([ROWS], tl.float32)
            out = tl.zeros([ROWS, HEAD_DIM], tl.float32)

        moves_on = request_ends & ~share_ends
        request += moves_on.to(tl.int32)
        tile = tl.where(request_ends, 0, tile + 1)
        tiles = tl.load(request_map + 3 * request, mask=moves_on, other=tiles)
        length = tl.load(lengths + request, mask=moves_on, other=length)
        # Pages are looked up an iteration early, so that the loads of K and V never wait for them.
        pages = look_up_pages(table, request, tile, TILE)


@triton.jit(do_not_specialize=["lengths", "rows", "splits"])
def merge_kernel(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    lengths: tl.tensor,
    request_map: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    MERGED_SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program per output row, of which a request has `rows`."""
    request = tl.program_id(0) // rows
    row = tl.program_id(0) % rows
    channels = tl.arange(0, HEAD_DIM)

    # These loads may precede the wait: attend_kernel releases this kernel only once their data is
    # ready.
    tiles = tiles_of(tl.load(lengths + request), TILE)
    if splits == 0:
        covered = tl.load(request_map + 3 * request) >= tiles
        first = tl.load(request_map + 3 * request + 1)
        count = tl.load(request_map + 3 * request + 2)
    else:
        covered = tiles > 0
        first = request * splits
        count = tl.cdiv(tiles, tl.cdiv(tiles, splits))
    wait_and_release(DEPENDENT)

    row_max = tl.full([], LOWEST, tl.float32)
    row_sum = tl.zeros([], tl.float32)
    merged = tl.zeros([HEAD_DIM], tl.float32)
    for block in range(0, count, MERGED_SPLITS):
        index = block + tl.arange(0, MERGED_SPLITS)
        slot = (first + request + index).to(tl.int64) * rows + row
        lse = tl.load(partial_lse + slot, mask=index < count, other=float("-inf"))
        source = partial_out + slot[:, None] * HEAD_DIM + channels[None, :]
        parts = tl.load(source, mask=(index < count)[:, None], other=0.0)
        new_max = tl.maximum(row_max, tl.max(lse))
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(lse - new_max)
        row_sum = row_sum * rescale + tl.sum(weights)
        merged = merged * rescale + tl.sum(parts * weights[:, None], 0)
        row_max = new_max

    # A request that has outgrown its plan lost its last keys: make that plain to see.
    merged = tl.where(covered, merged / row_sum, float("nan"))
    tl.store(out + tl.program_id(0).to(tl.int64) * HEAD_DIM + channels, merged)
