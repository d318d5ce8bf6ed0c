//! Ordinary loads and stores. Narrow values travel in the low bits of a `u32`.

use core::arch::asm;

macro_rules! scalar_access {
    ($load:ident, $store:ident, $suffix:literal, $address:ty, $register:ident) => {
        #[doc = concat!("`ld.", $suffix, "`.\n\n# Safety\n`address` is aligned, in bounds and written.")]
        #[inline(always)]
        pub unsafe fn $load(address: $address) -> u32 {
            let value;
            asm!(concat!("ld.", $suffix, " {}, [{}];"), out(reg32) value, in($register) address);
            value
        }

        #[doc = concat!("`st.", $suffix, "`.\n\n# Safety\n`address` is aligned and in bounds.")]
        #[inline(always)]
        pub unsafe fn $store(address: $address, value: u32) {
            asm!(concat!("st.", $suffix, " [{}], {};"), in($register) address, in(reg32) value);
        }
    };
}

macro_rules! vector_access {
    ($load:ident, $store:ident, $suffix:literal, $address:ty, $register:ident, $words:literal[$($i:tt)*], $list:literal) => {
        #[doc = concat!("`ld.", $suffix, "`.\n\n# Safety\n`address` is aligned to the vector, in bounds and written.")]
        #[inline(always)]
        pub unsafe fn $load(address: $address) -> [u32; $words] {
            let mut words = [0; $words];
            asm!(concat!("ld.", $suffix, " ", $list, ", [{}];"), $(out(reg32) words[$i],)* in($register) address);
            words
        }

        #[doc = concat!("`st.", $suffix, "`.\n\n# Safety\n`address` is aligned to the vector and in bounds.")]
        #[inline(always)]
        pub unsafe fn $store(address: $address, words: [u32; $words]) {
            asm!(concat!("st.", $suffix, " [{}], ", $list, ";"), in($register) address, $(in(reg32) words[$i],)*);
        }
    };
}

scalar_access!(load_global_u8, store_global_u8, "global.u8", u64, reg64);
scalar_access!(load_global_u16, store_global_u16, "global.u16", u64, reg64);
scalar_access!(load_global_u32, store_global_u32, "global.u32", u64, reg64);
scalar_access!(load_shared_u8, store_shared_u8, "shared.u8", u32, reg32);
scalar_access!(load_shared_u16, store_shared_u16, "shared.u16", u32, reg32);
scalar_access!(load_shared_u32, store_shared_u32, "shared.u32", u32, reg32);
vector_access!(load_global_u32x2, store_global_u32x2, "global.v2.u32", u64, reg64, 2[0 1], "{{{}, {}}}");
vector_access!(load_shared_u32x2, store_shared_u32x2, "shared.v2.u32", u32, reg32, 2[0 1], "{{{}, {}}}");
vector_access!(load_global_u32x4, store_global_u32x4, "global.v4.u32", u64, reg64, 4[0 1 2 3], "{{{}, {}, {}, {}}}");
vector_access!(load_shared_u32x4, store_shared_u32x4, "shared.v4.u32", u32, reg32, 4[0 1 2 3], "{{{}, {}, {}, {}}}");

/// Loads four 8 x 8 matrices of 16-bit elements. Lane `8i + r` gives the address of matrix i's row r, and
/// lane l receives elements `2 (l % 4)` and the next of each matrix's row `l / 4`.
///
/// # Safety
/// The whole warp calls it together; each row is 16 aligned, written bytes of shared memory.
#[inline(always)]
pub unsafe fn load_matrices(row_address: u32) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row_address,
    );
    [a, b, c, d]
}

/// [`load_matrices`], but lane l receives element `l / 4` of each matrix's rows `2 (l % 4)` and the next.
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn load_matrices_transposed(row_address: u32) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) row_address,
    );
    [a, b, c, d]
}

/// Stores four matrices held as [`load_matrices`] leaves them.
///
/// # Safety
/// The whole warp calls it together; each row is 16 aligned bytes of shared memory. Hopper only.
#[inline(always)]
pub unsafe fn store_matrices(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Stores their transposes.
///
/// # Safety
/// As for [`store_matrices`].
#[inline(always)]
pub unsafe fn store_matrices_transposed(row_address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) row_address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Stores 16 bytes at `address` in block `rank` of the cluster, and counts them on that block's `barrier`.
///
/// # Safety
/// `rank` is another block, which has set the mbarrier up and calls `mbarrier_wait_for_sends` on it before it
/// ends. The sender may end at once. Hopper only.
#[inline(always)]
pub unsafe fn send_u32x4(rank: u32, address: u32, [a, b, c, d]: [u32; 4], barrier: u32) {
    asm!(
        "{{ .reg .b32 to, done; mapa.shared::cluster.u32 to, {1}, {0}; mapa.shared::cluster.u32 done, {2}, {0};",
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {{{3}, {4}, {5}, {6}}}, [done]; }}",
        in(reg32) rank, in(reg32) address, in(reg32) barrier, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Raises the word at `address` to `value`, atomically, if it is smaller.
///
/// # Safety
/// `address` is aligned, in bounds and written.
#[inline(always)]
pub unsafe fn raise_global_u32(address: u64, value: u32) {
    asm!("red.global.max.u32 [{}], {};", in(reg64) address, in(reg32) value);
}

/// Adds `value` to the word at `address` in shared memory, atomically, and gives what it held before.
///
/// # Safety
/// `address` is aligned, in bounds and written.
#[inline(always)]
pub unsafe fn add_shared_u32(address: u32, value: u32) -> u32 {
    let before;
    asm!("atom.shared.add.u32 {}, [{}], {};", out(reg32) before, in(reg32) address, in(reg32) value);
    before
}

/// Adds `value` to the word at `address`, atomically, and gives what it held before. It orders nothing.
///
/// # Safety
/// `address` is aligned, in bounds and written.
#[inline(always)]
pub unsafe fn add_global_u32(address: u64, value: u32) -> u32 {
    let before;
    asm!("atom.global.add.u32 {}, [{}], {};", out(reg32) before, in(reg64) address, in(reg32) value);
    before
}

/// Adds 1 to the word at `address`. Whoever sees that by [`wait_for_count`] also sees every store that is ordered before.
///
/// # Safety
/// `address` is aligned, in bounds and written.
#[inline(always)]
pub unsafe fn count_up(address: u64) {
    asm!("red.release.gpu.global.add.u32 [{}], 1;", in(reg64) address);
}

/// Waits until the word at `address` is at least `count`.
///
/// # Safety
/// `address` is aligned, in bounds and written, and blocks that are running will [`count_up`] that far.
#[inline(always)]
pub unsafe fn wait_for_count(address: u64, count: u32) {
    asm!(
        "{{ .reg .pred p; .reg .b32 seen; L: ld.acquire.gpu.global.u32 seen, [{}]; setp.lt.u32 p, seen, {}; @p bra L; }}",
        in(reg64) address, in(reg32) count,
    );
}

/// Stores `value`. Whoever sees that by [`wait_for_flag`] also sees every store that is ordered before.
///
/// # Safety
/// `address` is 8 aligned bytes in bounds.
#[inline(always)]
pub unsafe fn raise_flag(address: u64, value: u64) {
    asm!("st.release.gpu.global.u64 [{}], {};", in(reg64) address, in(reg64) value);
}

/// Waits until the 8 bytes at each lane's `address` are `value`. The vote tells ptxas that the lanes stay together.
///
/// # Safety
/// The whole warp calls it together. `address` is aligned and in bounds, and a block that has started will [`raise_flag`] there.
#[inline(always)]
pub unsafe fn wait_for_flag(address: u64, value: u64) {
    asm!(
        "{{ .reg .pred p; .reg .b64 seen; L: ld.acquire.gpu.global.u64 seen, [{}]; setp.ne.u64 p, seen, {};",
        "vote.sync.any.pred p, p, -1; @p bra.uni L; }}",
        in(reg64) address, in(reg64) value,
    );
}

/// Says that these shared bytes may be read before anything writes them, because no result depends on them.
/// The emulator fills them with NaN, to hold the kernel to that.
///
/// # Safety
/// Address and size are multiples of 16 and in bounds, and a barrier comes before any other use of them.
#[inline(always)]
pub unsafe fn abandon_shared(_address: u32, _bytes: u32) {}
