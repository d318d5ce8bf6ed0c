//! Splits each row's scales between its records and its channel.

use half::f16;
use lowbit_kernels::layout::{Channel, GATE_RUN, Record, Scaling};
use rayon::prelude::*;

use super::{Columns, Source, TILE};
use crate::format::{Description, RowScales};
use crate::{ActivationScaling, Result, buffer, threads};

/// What a record holds for one row.
#[derive(Clone, Copy)]
struct Entry {
    scale: f32,
    addend: f32,
    zero_point: Option<u8>,
}

impl Entry {
    #[inline]
    fn of(row: &RowScales, group: usize) -> Self {
        Self {
            scale: row.scales.get(group).map_or(1.0, |scale| scale * row.factor),
            addend: row.addends.get(group).map_or(0.0, |addend| addend * row.factor),
            zero_point: row.zero_points.get(group).copied(),
        }
    }
}

pub(super) fn pack(
    description: &Description,
    sources: &[Option<Source>],
    columns: &Columns,
    padded_k: u32,
) -> Result<(Record, Vec<u8>, Vec<Channel>)> {
    let scales_of = |source: &Option<_>| source.map(|Source { matrix, row, .. }| matrix.row_scales(row));
    let rows = buffer::try_collect_parallel(sources.par_iter().map(scales_of))?;
    let channel = |(source, row): (&Option<Source>, &Option<RowScales>)| Channel {
        scale: row.map_or(0.0, |row| row.channel_scale),
        bias: source.map_or(0.0, |source| source.bias),
    };
    let channels = buffer::try_collect(rows.len(), sources.iter().zip(&rows).map(channel))?;
    let record = choose_form(description, &rows, columns);
    if record.float_bytes == 0 {
        return Ok((record, Vec::new(), channels));
    }

    let middle_code = 1 << (description.format.coding.bits.min(8) - 1);
    let has_entries = match description.format.scaling {
        Scaling::Groups | Scaling::ChannelsOrBlocks => true,
        Scaling::Channels | Scaling::BlockPairs | Scaling::SubBlocks(_) => false,
    };
    let write_tile = |(records, rows, sources): (&mut [u8], &[Option<RowScales>], &[Option<Source>])| {
        for (at, pair) in rows.iter().zip(sources).enumerate() {
            let (Some(row), Some(source)) = pair else { continue };
            let slot = Record::slot(at as u32) as usize;
            if !has_entries {
                source.matrix.write_records(source.row, at as u32, records);
                continue;
            }
            for (bytes, &group) in records.chunks_mut(record.bytes() as usize).zip(&columns.groups) {
                write_entry(&record, bytes, slot, Entry::of(row, group), middle_code);
            }
        }
    };
    let tile_bytes = record.groups(padded_k) as usize * record.bytes() as usize;
    let mut records = buffer::try_zeroed(rows.len() / TILE * tile_bytes)?;
    let tiles = (records.par_chunks_mut(tile_bytes), rows.par_chunks(TILE), sources.par_chunks(TILE));
    threads::run(|| tiles.into_par_iter().for_each(write_tile));
    Ok((record, records, channels))
}

/// The first row of a row's pair of tiles that is in the same half of an up and gate pair.
fn leader(row: usize) -> usize {
    row / (2 * TILE) * (2 * TILE) + (row & GATE_RUN as usize)
}

fn choose_form(description: &Description, rows: &[Option<RowScales>], columns: &Columns) -> Record {
    let any_row = |test: fn(&RowScales) -> bool| rows.iter().flatten().any(test);
    let own = |float_bytes| Record {
        float_bytes,
        group_shift: columns.group_shift,
        exact_in_bf16: true,
        ..Record::default()
    };
    let in_f16 = match description.format.scaling {
        Scaling::Channels if description.int8_x.is_some_and(|x| x.fixed_zero_point() != 0) => return own(4),
        Scaling::Channels => return Record::default(),
        Scaling::Groups => {
            every_float(rows, columns, |value| value == 0.0 || f16::from_f32(value).to_f32() == value)
        }
        Scaling::BlockPairs => return own(2),
        Scaling::SubBlocks(kind) => return own(kind.row_bytes()),
        Scaling::ChannelsOrBlocks => {
            // Where only x has block scales, the block-scaled kernel still runs, with records of ones.
            let x_by_block = description.activations == Some(ActivationScaling::Block);
            if !x_by_block && !any_row(|row| !row.scales.is_empty()) {
                return Record::default();
            }
            false
        }
    };
    let shares_scales = |at: usize| match (&rows[at], &rows[leader(at)]) {
        (Some(a), Some(b)) => {
            columns.groups.iter().all(|&group| Entry::of(a, group).scale == Entry::of(b, group).scale)
        }
        _ => true,
    };
    Record {
        float_bytes: if in_f16 { 2 } else { 4 },
        group_shift: columns.group_shift,
        has_addends: any_row(|row| !row.addends.is_empty()),
        has_zero_points: any_row(|row| !row.zero_points.is_empty()),
        exact_in_bf16: in_f16 && every_float(rows, columns, |value| value.to_bits() as u16 == 0),
        uniform_scales: threads::run(|| (0..rows.len()).into_par_iter().all(shares_scales)),
    }
}

fn every_float(rows: &[Option<RowScales>], columns: &Columns, test: impl Fn(f32) -> bool + Sync) -> bool {
    let passes = |entry: Entry| test(entry.scale) && test(entry.addend);
    let row_passes = |row: &RowScales| columns.groups.iter().all(|&group| passes(Entry::of(row, group)));
    threads::run(|| rows.par_iter().flatten_iter().all(row_passes))
}

#[inline]
fn write_entry(record: &Record, bytes: &mut [u8], slot: usize, entry: Entry, middle_code: u8) {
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
        bytes[record.zero_points_offset() as usize + slot] = entry.zero_point.unwrap_or(middle_code);
    }
}
