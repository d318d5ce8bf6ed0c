//! The parameters of the Hopper products. The `mma` products take the same, but for the tensor maps.

use super::{Problem, Scales, MOST_GIVERS};

/// Which rows of x belong to which expert.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Routing {
    /// The i32 prefix sums or counts, or 0 when one expert takes every row.
    pub table: u64,
    /// A u32 that is set to 1 if the table decreases or passes the buffers.
    pub status: u64,
    /// The experts.
    pub experts: u32,
    /// The rows that each expert has room for when the table holds counts, or 0 for prefix sums.
    pub capacity: u32,
}

/// A number that a kernel divides by. A true division would keep its workings in registers that the sums need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct WholeDivisor {
    /// The number.
    pub value: u32,
    reciprocal: u32,
}

impl WholeDivisor {
    /// Zero stands for none, and nothing may be divided by it.
    #[inline(always)]
    pub fn new(value: u32) -> Self {
        WholeDivisor { value, reciprocal: u32::MAX.checked_div(value).unwrap_or(0) }
    }

    /// `dividend / self.value`, for a dividend under 2^31. The estimate is then at most one short.
    #[inline(always)]
    pub const fn quotient(self, dividend: u32) -> u32 {
        let estimate = ((dividend as u64 * self.reciprocal as u64) >> 32) as u32;
        estimate + (dividend - estimate * self.value >= self.value) as u32
    }
}

/// How the work is divided.
///
/// ```text
///             K ->   rank 0           rank 1         a cluster's `k_blocks` blocks take a slice each
/// row tile 0   | wg0 wg1 wg0 wg1 | wg0 wg1 wg0 wg1 |   `2^k_shift` warpgroups take turns in the slice
/// row tile 1   | wg2 wg3 wg2 wg3 | wg2 wg3 wg2 wg3 |   and a block has `row_tiles` such sets
/// ```
///
/// The warpgroups that share a row tile are its slots. With one slot, blocks take tile after tile; with
/// more, the grid has a cluster for every tile.
///
/// A *balanced* schedule lays the steps of its last tiles end to end, and gives each cluster an equal *stint* of them.
/// The cluster that has a tile's last step adds the others' sums to its own.
///
/// ```text
/// tiles    | 0           | 1           | 2           |
/// stints   | cluster 0        | cluster 1        | 2 |
/// ```
///
/// On Hopper, a *gang* of neighbouring clusters takes the same stint of as many neighbouring tiles. Those have the same rows, so
/// each weight leaves memory once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Split {
    /// The row tiles of a block. A swapped one may have only half of its first or its last.
    pub row_tiles: u32,
    /// The base-2 logarithm of the warpgroups on each of them.
    pub k_shift: u32,
    /// The multiplying warpgroups of a block. In a swapped product they divide its tokens.
    pub warpgroups: u32,
    /// The blocks of a cluster that divide K, from 1 to 8.
    pub k_blocks: u32,
    /// The base-2 logarithm of the blocks, on different rows, that load a part of x each for the whole
    /// cluster. K is then not divided.
    pub share_shift: u32,
    /// The sets of rows that clusters take.
    pub row_sets: u32,
    /// `ceil(2^31 / cluster())`, which divides any block's number below [`super::MOST_BLOCKS`] exactly.
    pub cluster_reciprocal: u32,
    /// The clusters of the grid.
    pub clusters: u32,
    /// The clusters' tiles that are taken whole. Any after them would leave most SMs idle, so they are dealt
    /// out in stints, or else cut into single row tiles. Only wide tiles are cut, and experts' are always whole.
    pub whole_tiles: u32,
    /// The clusters of a gang, which divide both the clusters and the tiles.
    pub gang: WholeDivisor,
    /// The pairs of steps in a stint, or 0 where the schedule is not balanced.
    pub stint_pairs: WholeDivisor,
    /// Those in a tile.
    pub tile_pairs: WholeDivisor,
    /// Those in all the stints together.
    pub balanced_pairs: u32,
    /// The pairs of steps in the shortest slice of K.
    pub slice_pairs: u32,
    /// Tiles are visited in bands this many token tiles wide, so that x stays in L2.
    pub band: u32,
    /// The stages of the ring.
    pub stages: u32,
    /// The steps in a stage, which are one burst for each turn.
    pub stage_steps: u32,
    /// 1 where all the reads of a weight come at about the same time, so that L2 need not keep it.
    pub streaming: u32,
    /// The rows that each block loads for a tile that M cuts short, or 0 to load a whole one. TMA is slow to
    /// fill rows with zeros, so the tile's other tokens keep whatever was there. They are never stored.
    pub tail_rows: u32,
    /// The lanes that arrive for a warp: 1, after the warp has synchronised, or all 32.
    pub arriving_lanes: u32,
}

/// What a Hopper launch works out beforehand, since each step of finding a block's first tile delays its first load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Shortcuts {
    /// No cluster has a tile of this number or later.
    pub end: u32,
    /// The tiles of the first band, or 0 where only the device knows them.
    pub first_band_tiles: u32,
    /// Its width in token tiles.
    pub first_band: WholeDivisor,
}

impl Split {
    /// Deals `tiles` out to its clusters, in stints of at least `least_pairs`. All but the last whole wave is taken whole, so
    /// where there is one, no tile has more than two pieces, and the first is done long before the second.
    #[inline(always)]
    pub fn deal(&mut self, tiles: u32, least_pairs: u32) {
        let (clusters, tile_pairs) = (self.clusters.max(1), self.tile_pairs.value);
        self.whole_tiles = (tiles / clusters).saturating_sub(1) * clusters;
        self.balanced_pairs = (tiles - self.whole_tiles) * tile_pairs;
        let least_pairs = least_pairs.min(tile_pairs).max((tile_pairs + MOST_GIVERS - 1) / MOST_GIVERS);
        self.stint_pairs =
            WholeDivisor::new(((self.balanced_pairs + clusters - 1) / clusters).max(least_pairs));
    }

    /// The warpgroups, across the cluster, that share a row tile.
    #[inline(always)]
    pub const fn slots(&self) -> u32 {
        self.k_blocks << self.k_shift
    }

    /// The blocks of a cluster.
    #[inline(always)]
    pub const fn cluster(&self) -> u32 {
        self.k_blocks << self.share_shift
    }
}

/// Where things lie in shared memory. The ring starts at 0.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SharedLayout {
    /// The size of a stage, a multiple of 1024. It starts with x, step after step, unless x is resident.
    pub stage_bytes: u32,
    /// Within a stage: each row tile's codes, with room for `stage_steps` steps.
    pub codes: u32,
    /// Within a stage: each row tile's records, with room for `record_room` bytes.
    pub records: u32,
    /// The most bytes of records that one row tile has in a stage.
    pub record_room: u32,
    /// A ring of steps' token scales, for block scaling, each of [`super::scale_pitch`] bytes. A swapped product keeps
    /// each token's [`super::SCALE_STEPS`] together.
    pub token_scales: u32,
    /// One less than the steps in that ring, which are a power of two.
    pub scale_mask: u32,
    /// 1 where TMA can bring those scales.
    pub has_scale_map: u32,
    /// The block's slice of x, if the kernel quantises it, at a multiple of 1024.
    pub resident: u32,
    /// Each warpgroup's buffers for TMA stores, at a multiple of 1024. Where K is divided, they are its inbox.
    pub staging: u32,
    /// The bytes from one warpgroup's buffers to the next one's.
    pub staging_pitch: u32,
    /// The buffers of each warpgroup, each for a chunk: 2 or 4, or 0 in a narrow tile. A swapped one has 1 for all its outputs, or 0.
    pub staging_buffers: u32,
    /// 1 where y is aligned for TMA.
    pub has_y_map: u32,
    /// The partial sums that other slots send.
    pub inbox: u32,
    /// How much of a tile each slot finishes, in turn: this many warps' sums if it is narrow, or else chunks.
    pub portion: u32,
    /// `ceil(256 / portion)`, which divides the few numbers of warps and chunks exactly.
    pub portion_reciprocal: u32,
    /// [`super::RESIDENT_SCRATCH_BYTES`], if the kernel quantises x.
    pub scratch: u32,
    /// The inbox's mbarrier, then two for each stage.
    pub barriers: u32,
}

/// Where the blocks of a balanced schedule leave their sums for one another. It may hold anything beforehand.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Handover {
    /// For each block, the 32-bit sums of each of its multiplying threads.
    pub sums: u64,
    /// For each block, 8 bytes for each of [`super::MOST_MULTIPLYING_WARPS`].
    pub flags: u64,
    /// What a flag holds from when its sums are there until they are taken. It is random, so that nothing else left it.
    pub raised: u64,
}

/// What only the swapped products' epilogue is told.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SwappedOutput {
    /// Where y's block scales go, if it has any. y is then e4m3 and aligned, and the product is gated and double.
    pub y_scales: Scales,
    /// 1 where every channel's scale is one and its bias zero.
    pub has_unit_channels: u32,
    /// 1 where y's rows start and end at multiples of 16 bytes.
    pub y_is_aligned: u32,
    /// The same of c.
    pub c_is_aligned: u32,
}

/// What the Hopper product is told, apart from its tensor maps.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GemmParams {
    /// What to compute.
    pub problem: Problem,
    /// Whose rows of x are whose.
    pub routing: Routing,
    /// Who computes what.
    pub split: Split,
    /// How they find it quickly.
    pub shortcuts: Shortcuts,
    /// Where they keep it.
    pub shared: SharedLayout,
    /// Where they hand it over.
    pub handover: Handover,
    /// The rest of a swapped product's epilogue.
    pub swapped: SwappedOutput,
}

/// The parameters of the Hopper products.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct HopperParams {
    /// x, in boxes of one step by one token tile, or by one block's part where a cluster shares x. Then the
    /// same with [`Split::tail_rows`] rows.
    pub x_maps: [[u64; 16]; 2],
    /// y, if it is aligned, in boxes of one row tile's channels by [`super::box_tokens`].
    pub y_map: [u64; 16],
    /// A swapped product's scales of x, in boxes of [`super::SCALE_STEPS`] by one token tile, if it has such a map.
    pub scale_map: [u64; 16],
    /// The rest.
    pub gemm: GemmParams,
}
