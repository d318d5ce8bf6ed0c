//! The records of GGUF's Q4_K, Q5_K and Q6_K.
//!
//! Four bits of each code [lie](KQuant::cut) as int4's do. All else that a step needs is in its record, strip after strip:
//!
//! | Bytes of a strip | Q4_K and Q5_K | Q6_K |
//! |---|---|---|
//! | 128 for each further bit of a code | Those bits, lane after lane | The same |
//! | 8 for each pair of rows | Both rows' d, then their m | The four s plus 128, a byte each |
//! | 4 for each pair | Each row's two s, then the top two bits of each t | Both rows' d |
//! | 2 for each pair | The low four bits of each row's two t | Nothing |

use super::Format;

/// One of the three types. A weight is `d s q - m t`, or in Q6_K `d s (q - 32)`. Each sub-block has its own s and t.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KQuant {
    /// Q4_K.
    Q4,
    /// Q5_K.
    Q5,
    /// Q6_K.
    Q6,
}

/// The rows that a warp multiplies, and their pairs.
const STRIP: u32 = 16;
const PAIRS: u32 = STRIP / 2;

impl KQuant {
    /// The columns of a record.
    pub const RECORD_COLUMNS: u32 = 64;

    /// The bits of a code, less four.
    #[inline(always)]
    pub const fn extra_bits(self) -> u32 {
        match self {
            KQuant::Q4 => 0,
            KQuant::Q5 => 1,
            KQuant::Q6 => 2,
        }
    }

    /// Whether there are m and t.
    #[inline(always)]
    pub const fn has_minimums(self) -> bool {
        match self {
            KQuant::Q4 | KQuant::Q5 => true,
            KQuant::Q6 => false,
        }
    }

    /// The columns of a sub-block.
    #[inline(always)]
    pub const fn sub_block(self) -> u32 {
        16 << self.has_minimums() as u32
    }

    /// The bytes of a strip's part of a record.
    #[inline(always)]
    pub const fn strip_bytes(self) -> u32 {
        self.field(2, 0) + 2 * PAIRS * self.has_minimums() as u32
    }

    /// The bytes of a record for each of its rows.
    pub const fn row_bytes(self) -> u32 {
        self.strip_bytes() / STRIP
    }

    /// Where a pair of rows has its field of 8, 4 or 2 bytes within a strip, for an `index` of 0, 1 or 2.
    #[inline(always)]
    pub const fn field(self, index: u32, pair: u32) -> u32 {
        128 * self.extra_bits() + PAIRS * (16 - (16 >> index)) + (8 >> index) * pair
    }

    /// A code's nibble, and its extra bits. A thread's first row has the low nibbles of its bytes, and the second the high
    /// ones. The extra bits belong on the side where the byte has room, so that no nibble has to move.
    #[inline(always)]
    pub const fn cut(self, row: u32, code: u32) -> [u32; 2] {
        if row % STRIP < PAIRS {
            [code & 15, code >> 4]
        } else {
            [code >> self.extra_bits(), code & ((1 << self.extra_bits()) - 1)]
        }
    }

    /// The reverse of [`KQuant::cut`].
    #[inline(always)]
    pub const fn join(self, row: u32, [nibble, extra]: [u32; 2]) -> u32 {
        if row % STRIP < PAIRS {
            extra << 4 | nibble
        } else {
            nibble << self.extra_bits() | extra
        }
    }

    /// Where a code's extra bits start within a record. One rotation brings those of all a word's codes beside their nibbles.
    #[inline(always)]
    pub const fn extra_bit(self, format: Format, row: u32, column: u32) -> u32 {
        let nibble = format.bit(row, column);
        let (lane, word, byte, second_row) =
            (nibble / 128 % 32, nibble / 32 % 4, nibble / 8 % 4, nibble / 4 % 2);
        let before = 2 * word * self.extra_bits();
        8 * (row / STRIP * self.strip_bytes() + 4 * self.extra_bits() * lane)
            + before / 8 * 32
            + (8 * byte + 4 - second_row * self.extra_bits() + before % 8) % 32
    }

    /// Where a row's own bytes of a field start within a record. It has two of the first two fields, and one of the last.
    /// The first field then has its m, or its last two s, four bytes on.
    #[inline(always)]
    pub const fn row_field(self, index: u32, row: u32) -> u32 {
        let second = row % STRIP / PAIRS;
        row / STRIP * self.strip_bytes()
            + self.field(index, row % PAIRS)
            + if index == 2 { second } else { 2 * second }
    }

    /// Writes a row's d and m, which are f16, and its multiples: both s and then both t, or Q6_K's four s.
    pub fn write_scales(self, record: &mut [u8], row: u32, [d, m]: [u16; 2], multiples: [i8; 4]) {
        let mut write = |field: u32, offset: u32, bytes: &[u8]| {
            let at = (self.row_field(field, row) + offset) as usize;
            record[at..at + bytes.len()].copy_from_slice(bytes);
        };
        if self.has_minimums() {
            let [s0, s1, t0, t1] = multiples.map(|multiple| multiple as u16);
            write(0, 0, &d.to_le_bytes());
            write(0, 4, &m.to_le_bytes());
            write(1, 0, &(s0 | s1 << 6 | t0 >> 4 << 12 | t1 >> 4 << 14).to_le_bytes());
            write(2, 0, &[(t0 & 15 | t1 << 4) as u8]);
        } else {
            let biased = multiples.map(|multiple| multiple as u8 ^ 0x80);
            write(0, 0, &biased[..2]);
            write(0, 4, &biased[2..]);
            write(1, 0, &d.to_le_bytes());
        }
    }
}
