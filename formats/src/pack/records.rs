//! Splits each row's scales between its records and its channel.

use half::f16;
use lowbit_kernels::layout::{Channel, GATE_RUN, Record};
use rayon::prelude::*;

use super::{Columns, Source, TILE, zeroed};
use crate::quantize::absmax;
use crate::{ActivationScaling, FP8_BLOCK, Fp8Scales, Groups, IntWeights, Result, Weights};

/// A row's largest scale or addend is brought to between 2^6 and 2^7.
const TOP_POWER: f32 = 64.0;

/// What a record holds for one row.
#[derive(Clone, Copy)]
struct Entry {
    scale: f32,
    addend: f32,
    zero_point: u8,
}

/// A packed row's scales.
#[derive(Clone, Copy)]
struct Row<'a> {
    source: Source<'a>,
    channel_scale: f32,
    /// One for each logical group. Where one of these is empty, the records need none of it.
    scales: &'a [f32],
    addends: &'a [f32],
    zero_points: &'a [u8],
    /// The zero point where there are no `zero_points`.
    middle_code: u8,
    /// The power of two that takes `channel_scale` out of `scales` and `addends`.
    factor: f32,
}

impl<'a> Row<'a> {
    fn new(source: Source<'a>) -> Self {
        let row = source.row;
        let scaled_by = |channel_scale| Self {
            source,
            channel_scale,
            scales: &[],
            addends: &[],
            zero_points: &[],
            middle_code: 0,
            factor: 1.0,
        };
        match source.weights {
            Weights::Int(weights) => {
                let groups = row * weights.group_count()..(row + 1) * weights.group_count();
                let scales = &weights.scales()[groups.clone()];
                let addends = weights.zeros().map_or(&[][..], |zeros| &zeros[groups.clone()]);
                let zero_points = weights.zero_points().map_or(&[][..], |points| &points[groups]);
                let whole = Self { zero_points, middle_code: weights.middle_code(), ..scaled_by(scales[0]) };
                if scales_after_sum(weights) {
                    return whole;
                }
                let largest = absmax(scales).max(absmax(addends));
                let power = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
                let channel_scale =
                    if largest == 0.0 { 1.0 } else { (power / TOP_POWER).max(f32::MIN_POSITIVE) };
                Self { channel_scale, scales, addends, factor: channel_scale.recip(), ..whole }
            }
            Weights::Fp8(weights) => match weights.scales() {
                Fp8Scales::Block(scales) => {
                    let blocks = weights.shape()[1].div_ceil(FP8_BLOCK);
                    Self { scales: &scales[row * blocks..][..blocks], ..scaled_by(1.0) }
                }
                _ => scaled_by(weights.scale(row, 0)),
            },
            Weights::Ternary(weights) => scaled_by(weights.scales()[row]),
            Weights::Sparse(weights) => scaled_by(weights.scales()[row]),
            Weights::Plain(_) => scaled_by(1.0),
        }
    }

    #[inline]
    fn entry(&self, group: usize) -> Entry {
        Entry {
            scale: self.scales.get(group).map_or(1.0, |scale| scale * self.factor),
            addend: self.addends.get(group).map_or(0.0, |addend| addend * self.factor),
            zero_point: self.zero_points.get(group).copied().unwrap_or(self.middle_code),
        }
    }
}

fn scales_after_sum(weights: &IntWeights) -> bool {
    *weights.groups() == Groups::PerChannel && weights.zeros().is_none()
}

pub(super) fn pack(
    sources: &[Option<Source>],
    columns: &Columns,
    padded_k: u32,
) -> Result<(Record, Vec<u8>, Vec<Channel>)> {
    let rows: Vec<Option<Row>> = sources.par_iter().map(|source| source.map(Row::new)).collect();
    let channel = |Row { source, channel_scale, .. }| Channel {
        scale: channel_scale,
        bias: source.weights.bias().map_or(0.0, |bias| bias[source.row]),
    };
    let channels = rows.iter().map(|row| row.map_or_else(Channel::default, channel)).collect();
    let record = choose_form(&rows, columns);
    if record.float_bytes == 0 {
        return Ok((record, Vec::new(), channels));
    }

    let tile_bytes = record.groups(padded_k) as usize * record.bytes() as usize;
    let mut records = zeroed(rows.len() / TILE * tile_bytes)?;
    records.par_chunks_mut(tile_bytes).zip(rows.par_chunks(TILE)).for_each(|(records, rows)| {
        for (at, row) in rows.iter().enumerate() {
            let Some(row) = row else { continue };
            for (bytes, &group) in records.chunks_mut(record.bytes() as usize).zip(&columns.groups) {
                write_entry(&record, bytes, Record::slot(at as u32) as usize, row.entry(group));
            }
        }
    });
    Ok((record, records, channels))
}

/// The first row of a row's pair of tiles that is in the same half of an up and gate pair.
fn leader(row: usize) -> usize {
    row / (2 * TILE) * (2 * TILE) + (row & GATE_RUN as usize)
}

fn choose_form(rows: &[Option<Row>], columns: &Columns) -> Record {
    let any_matrix = |test: fn(&Weights) -> bool| rows.iter().flatten().any(|row| test(row.source.weights));
    let in_f16 = if any_matrix(|weights| matches!(weights, Weights::Int(_))) {
        every_float(rows, columns, |value| value == 0.0 || f16::from_f32(value).to_f32() == value)
    } else if any_matrix(is_scaled_by_block) {
        false
    } else {
        return Record::default();
    };
    let shares_scales = |at: usize| match (rows[at], rows[leader(at)]) {
        (Some(a), Some(b)) => {
            columns.groups.iter().all(|&group| a.entry(group).scale == b.entry(group).scale)
        }
        _ => true,
    };
    Record {
        float_bytes: if in_f16 { 2 } else { 4 },
        group_shift: columns.group_shift,
        has_addends: any_matrix(|weights| matches!(weights, Weights::Int(int) if int.zeros().is_some())),
        has_zero_points: any_matrix(
            |weights| matches!(weights, Weights::Int(int) if int.zero_points().is_some()),
        ),
        exact_in_bf16: in_f16 && every_float(rows, columns, |value| value.to_bits() as u16 == 0),
        uniform_scales: (0..rows.len()).into_par_iter().all(shares_scales),
    }
}

fn every_float(rows: &[Option<Row>], columns: &Columns, test: impl Fn(f32) -> bool + Sync) -> bool {
    let passes = |entry: Entry| test(entry.scale) && test(entry.addend);
    rows.par_iter().flatten_iter().all(|row| columns.groups.iter().all(|&group| passes(row.entry(group))))
}

/// Where only x has block scales, the block-scaled kernel still runs, with records of ones.
fn is_scaled_by_block(weights: &Weights) -> bool {
    matches!(weights, Weights::Fp8(fp8) if matches!(fp8.scales(), Fp8Scales::Block(_)))
        || weights.activations() == Some(ActivationScaling::Block)
}

#[inline]
fn write_entry(record: &Record, bytes: &mut [u8], slot: usize, entry: Entry) {
    let mut write_float = |offset: u32, value: f32| {
        let out = &mut bytes[offset as usize + slot * record.float_bytes as usize..];
        match record.float_bytes {
            2 => out[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            _ => out[..4].copy_from_slice(&value.to_le_bytes()),
        }
    };
    write_float(0, entry.scale);
    if record.has_addends {
        write_float(record.addends_offset(), entry.addend);
    }
    if record.has_zero_points {
        bytes[record.zero_points_offset() as usize + slot] = entry.zero_point;
    }
}
