//! Writes rows of packed weights as real numbers, so that one copy of a table serves as embeddings and as the output head.
//!
//! A thread works out one weight at a time, from the layout's own functions. A lookup reads few rows, so one plain kernel
//! takes every format. A function here is `unsafe` under one rule: the parameters are as `LookupParams` says.

use crate::arch::{self, load_global_u16, load_global_u32, load_global_u8};
use crate::layout::{e2m1_pair, sparse_metadata_bit, Channel, KQuant, Record, TILE_ROWS};
use crate::params::{LookupParams, Packed, Stored, LOOKUP_THREADS, ZERO_COLUMN};
use crate::prologue::{allow_next_kernel, wait_for_previous_kernel};
use crate::target::Card;
use crate::tile::divide;
use crate::tile::number::pack;

#[cfg_attr(target_os = "cuda", inline(always))]
pub unsafe fn rows<C: Card>(params: &LookupParams) {
    allow_next_kernel::<C>();
    wait_for_previous_kernel::<C>();
    let (mut token, stretch) = divide(arch::block_index(), params.stretches);
    let packed_column = stretch * LOOKUP_THREADS + arch::thread_index();
    if packed_column >= params.packed_columns {
        return;
    }
    let is_gathered = params.columns != 0;
    let column =
        if is_gathered { load_global_u32(params.columns + 4 * packed_column as u64) } else { packed_column };
    let y = &params.y.matrix;
    while token < params.m && column != ZERO_COLUMN {
        arch::keep_rolled();
        let row = row_of(params, token);
        let value = if row < params.n { weight(params, row, packed_column) } else { f32::NAN };
        if params.y.is_f32 != 0 {
            arch::store_global_u32(y.at(token, 0) + 4 * column as u64, value.to_bits());
        } else {
            arch::store_global_u16(y.at(token, column), pack(y.number, value, value));
        }
        token += divide(arch::block_count(), params.stretches).0;
    }
}

/// A negative id, or one of more than 32 bits, is past every row.
#[inline(always)]
unsafe fn row_of(params: &LookupParams, token: u32) -> u32 {
    let address = params.ids + ((token as u64) << params.id_shift);
    if params.ids == 0 {
        token
    } else if params.id_shift == 3 && load_global_u32(address + 4) != 0 {
        u32::MAX
    } else {
        load_global_u32(address)
    }
}

#[inline(always)]
unsafe fn weight(params: &LookupParams, row: u32, column: u32) -> f32 {
    let channel = params.packed.channels + row as u64 * core::mem::size_of::<Channel>() as u64;
    let unscaled = params.stored.specialized(
        #[inline(always)]
        |stored| Place::new(&params.packed, stored, row, column).value(),
    );
    unscaled * f32::from_bits(load_global_u32(channel))
}

/// Where one weight lies.
struct Place<'a> {
    packed: &'a Packed,
    stored: Stored,
    step: u64,
    record: u64,
    /// Within the step.
    row: u32,
    column: u32,
}

impl<'a> Place<'a> {
    #[inline(always)]
    fn new(packed: &'a Packed, stored: Stored, row: u32, column: u32) -> Self {
        let (format, tile) = (stored.format(), (row / TILE_ROWS) as u64);
        let step = tile * packed.tile_bytes as u64 + (column / format.step_k() * format.step_bytes()) as u64;
        let group = tile * packed.groups as u64 + (column >> packed.record.group_shift) as u64;
        Place {
            packed,
            stored,
            step: packed.codes + step,
            record: packed.records + group * packed.record.bytes as u64,
            row: row % TILE_ROWS,
            column: column % format.step_k(),
        }
    }

    /// All but the channel's scale.
    #[cfg_attr(target_os = "cuda", inline(always))]
    unsafe fn value(&self) -> f32 {
        match self.stored {
            Stored::Int4 | Stored::Int8 | Stored::W4A8 => self.integer(),
            Stored::Mxfp4 => self.e2m1() * f32::from_bits(self.block_byte(32) << 23),
            Stored::Nvfp4 => self.e2m1() * f32::from_bits((self.block_byte(16) * 16 + 0x7000) << 16),
            Stored::Q4K => self.k_quant(KQuant::Q4),
            Stored::Q5K => self.k_quant(KQuant::Q5),
            Stored::Q6K => self.k_quant(KQuant::Q6),
            Stored::Ternary => ((self.code(self.column) << 30) as i32 >> 30) as f32,
            // A layer with no records is given one of ones.
            Stored::Fp8 | Stored::Fp8A16 => e4m3(self.code(self.column)) * self.float(0),
            Stored::SparseFp8 => self.sparse(),
            Stored::W8A8 => self.code(self.column) as i8 as f32,
            Stored::F16 => arch::low_f16(self.code(self.column)),
            Stored::Bf16 => f32::from_bits(self.code(self.column) << 16),
        }
    }

    #[inline(always)]
    unsafe fn code(&self, column: u32) -> u32 {
        let format = self.stored.format();
        field(self.step, format.bit(self.row, column), format.coding.bits)
    }

    /// The row's scale or addend, from the array at this offset in its record.
    #[inline(always)]
    unsafe fn float(&self, offset: u32) -> f32 {
        let bytes = self.packed.record.float_bytes;
        let address = self.record + (offset + bytes * Record::slot(self.row)) as u64;
        if bytes == 2 {
            arch::low_f16(load_global_u16(address))
        } else {
            f32::from_bits(load_global_u32(address))
        }
    }

    #[inline(always)]
    unsafe fn integer(&self) -> f32 {
        let form = &self.packed.record;
        let mut zero_point = 1 << (self.stored.format().coding.bits - 1);
        if form.zero_points != 0 {
            zero_point = load_global_u8(self.record + (form.zero_points + Record::slot(self.row)) as u64);
        }
        let addend = if form.addends != 0 { self.float(form.addends) } else { 0.0 };
        arch::fma((self.code(self.column) as i32 - zero_point as i32) as f32, self.float(0), addend)
    }

    /// As small as it reads in a product.
    #[inline(always)]
    unsafe fn e2m1(&self) -> f32 {
        let bit = self.stored.format().bit(self.row, self.column);
        let pair = e2m1_pair(load_global_u32(self.step + (bit / 32 * 4) as u64), bit % 16 / 4);
        f32::from_bits(pair >> (bit & 16) << 16)
    }

    #[inline(always)]
    unsafe fn block_byte(&self, block: u32) -> u32 {
        load_global_u8(self.record + (2 * Record::slot(self.row) + self.column / block % 2) as u64)
    }

    #[inline(always)]
    unsafe fn k_quant(&self, kind: KQuant) -> f32 {
        let extra = field(
            self.record,
            kind.extra_bit(self.stored.format(), self.row, self.column),
            kind.extra_bits(),
        );
        let (code, at) =
            (kind.join(self.row, [self.code(self.column), extra]) as f32, self.column / kind.sub_block());
        let own = |index: u32| self.record + kind.row_field(index, self.row) as u64;
        let half = |address: u64| arch::low_f16(load_global_u16(address));
        if !kind.has_minimums() {
            let s = load_global_u8(own(0) + (at / 2 * 4 + at % 2) as u64) as f32 - 128.0;
            return half(own(1)) * s * (code - 32.0);
        }
        let multiples = load_global_u16(own(1));
        let s = multiples >> (6 * at) & 63;
        let t = multiples >> (8 + 2 * at) & 0x30 | load_global_u8(own(2)) >> (4 * at) & 15;
        arch::fma(half(own(0)) * s as f32, code, -half(own(0) + 4) * t as f32)
    }

    #[inline(always)]
    unsafe fn sparse(&self) -> f32 {
        let (places, place) =
            (field(self.step, sparse_metadata_bit(self.row, self.column), 4), self.column % 4);
        let value = e4m3(self.code(self.column / 4 * 2 + (places / 4 == place) as u32));
        if places % 4 == place || places / 4 == place {
            value
        } else {
            0.0
        }
    }
}

/// Bits that lie within one word.
#[inline(always)]
unsafe fn field(start: u64, first_bit: u32, bits: u32) -> u32 {
    load_global_u32(start + (first_bit / 32 * 4) as u64) >> (first_bit % 32) & ((1 << bits) - 1)
}

/// Just below f16's sign, its other bits read as 256 times too little.
#[inline(always)]
fn e4m3(code: u32) -> f32 {
    256.0 * arch::low_f16((code & 0x80) << 8 | (code & 0x7f) << 7)
}
