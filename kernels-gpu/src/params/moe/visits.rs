//! Who visits whom, and the sort that brings each expert's rows together.

/// In place of a slot or a row, where a visit has none.
pub const NOWHERE: u32 = u32::MAX;

/// The most threads of a block that sorts.
pub const MOST_SORT_THREADS: u32 = 1024;

/// A call's visits. Those of the shared expert come first, one for each token, and then the `[M, top_k]` others.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Visits {
    /// The `[M, top_k]` ids.
    pub ids: u64,
    /// The u32 slot of each expert that is held, or 0 where they follow the shared expert's in order. It never changes.
    pub slots: u64,
    /// The u32 row of each visit, once they are sorted, or 0 where each is its own row.
    pub rows: u64,
    /// The base-2 logarithm of an id's bytes: 2 or 3.
    pub id_shift: u32,
    /// The tokens.
    pub m: u32,
    /// The ids of each.
    pub top_k: u32,
    /// The visits of the shared expert: M or 0.
    pub shared: u32,
    /// The experts that ids number.
    pub experts: u32,
    /// The id of the first that is held.
    pub first_held: u32,
    /// How many are held.
    pub held: u32,
}

impl Visits {
    /// How many there are.
    #[inline(always)]
    pub const fn count(&self) -> u32 {
        self.shared + self.m * self.top_k
    }

    /// How many each token has.
    #[inline(always)]
    pub const fn per_token(&self) -> u32 {
        self.top_k + (self.shared != 0) as u32
    }

    /// The slots on the card.
    #[inline(always)]
    pub const fn slot_count(&self) -> u32 {
        self.held + (self.shared != 0) as u32
    }
}

/// The slots of the experts that one launch serves.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Slots {
    /// The first.
    pub first: u32,
    /// How many there are.
    pub count: u32,
}

/// What a sort writes, besides each visit's row. An expert's rows come in any order, on which no result depends.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sorted {
    /// The u32 first tile of each slot, and then the end of the last.
    pub first_tiles: u64,
    /// [`COUNTER_BYTES`] of zeros for each slot, for the queued product to count in.
    pub counters: u64,
    /// Four u32 for each tile: its slot, that expert's first row and count of rows, and its place among that expert's.
    pub tiles: u64,
    /// The u32 token of each row.
    pub tokens: u64,
    /// The tiles for which there is room.
    pub tile_room: u32,
    /// The most rows of a tile.
    pub tile_tokens: u32,
}

/// A slot's counters: its finished items of gate and up, and the next job of each launch whose first slot it is.
pub const COUNTER_BYTES: u32 = 16;

impl Sorted {
    /// The address of the count of a slot's finished items of gate and up.
    #[inline(always)]
    pub const fn finished_items(&self, slot: u32) -> u64 {
        self.counters + (COUNTER_BYTES * slot) as u64
    }

    /// The address of the next job's number, in the launch that starts with these experts' gate and up, or with their down.
    pub const fn next_job(&self, slots: Slots, starts_with_down: bool) -> u64 {
        self.finished_items(slots.first) + 4 + 4 * starts_with_down as u64
    }
}

/// The parameters of the sort. Every block counts all the visits, and places its own.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SortParams {
    /// What to sort.
    pub visits: Visits,
    /// Where the results go.
    pub sorted: Sorted,
    /// The threads of a block, which are whole warps. Each places one visit.
    pub threads: u32,
    /// The slots that each lays out. Between them they have one more than there are.
    pub slot_run: u32,
}

/// The sort's shared memory: two words for each warp, and two for each slot and for one more.
pub const fn sort_shared_bytes(slots: u32) -> u32 {
    8 * (MOST_SORT_THREADS / 32 + slots + 1)
}
