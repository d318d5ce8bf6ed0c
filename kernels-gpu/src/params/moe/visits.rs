//! Who visits whom, and the sort that brings each expert's rows together.

/// In place of a slot or a row, where a visit has none.
pub const NOWHERE: u32 = u32::MAX;

/// The threads of a block that sorts.
pub const SORT_THREADS: u32 = 256;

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
    /// The u32 first row of each slot, and then the end of the last: the prefix sums that a grouped product takes.
    pub starts: u64,
    /// The same for their tiles.
    pub first_tiles: u64,
    /// Four u32 for each tile: its slot, its first row, its count of rows, and 1 if it is its expert's only tile.
    pub tiles: u64,
    /// The u32 token of each row.
    pub tokens: u64,
    /// The tiles for which there is room.
    pub tile_room: u32,
    /// The base-2 logarithm of a whole tile's rows.
    pub tile_shift: u32,
}

/// The parameters of the sort. Every block counts all the visits, and places a portion of them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SortParams {
    /// What to sort.
    pub visits: Visits,
    /// Where the results go.
    pub sorted: Sorted,
    /// The visits that a block places.
    pub portion: u32,
}

/// The sort's shared memory: two words for each warp, and two for each slot and for one more.
pub const fn sort_shared_bytes(slots: u32) -> u32 {
    8 * (SORT_THREADS / 32 + slots + 1)
}
