//! Reads packed weights back one at a time, by the layout's definition, and compares them with the logical ones.

use lowbit_formats::cases::{Case, Data, Op, Spec};
use lowbit_formats::pack::{PADDING, Packed, pack};
use lowbit_formats::quantize::{Granularity, Scheme, quantize};
use lowbit_formats::{E4m3, Fp8Scales, Fp8Weights, Groups, IntWeights, PlainWeights, Weights, bf16, f16};
use lowbit_kernels::catalog::formats::{
    FP8, FP8_A16, INT4, INT8, MXFP4, NVFP4, PLAIN_BF16, PLAIN_F16, SPARSE_FP8, TERNARY, W4A8, W8A8,
};
use lowbit_kernels::layout::{KQuant, Record, Scaling, e2m1_pair, gated_row, sparse_metadata_bit};
use proptest::prelude::*;

use crate::{assert_refused, seeded, specs};

fn field(step: &[u8], bit: u32, bits: u32) -> u8 {
    step[bit as usize / 8] >> (bit % 8) & (u8::MAX >> (8 - bits))
}

/// A K-quant's scale and addend. Its code's extra bits count as a zero point.
fn k_quant_entry(packed: &Packed, kind: KQuant, record: &[u8], [row, column]: [u32; 2]) -> (f64, f64, f64) {
    let at = |index: u32, offset: u32| &record[(kind.row_field(index, row) + offset) as usize..];
    let short = |index, offset| u16::from_le_bytes(at(index, offset)[..2].try_into().unwrap());
    let half = |index, offset| f64::from(f16::from_bits(short(index, offset)));
    let extra = match kind.extra_bits() {
        0 => 0.0,
        bits => f64::from(field(record, kind.extra_bit(packed.format, row, column), bits)),
    };
    // In a strip's last eight rows they are the code's lowest.
    let (step, extra) =
        if row % 16 < 8 { (1.0, 16.0 * extra) } else { (f64::from(1 << kind.extra_bits()), extra) };
    let block = column / kind.sub_block();
    if kind == KQuant::Q6 {
        let s = f64::from(at(0, block / 2 * 4 + block % 2)[0]) - 128.0;
        return (half(1, 0) * s * step, 0.0, (32.0 - extra) / step);
    }
    let s = short(1, 0) >> (6 * block) & 63;
    let t = (short(1, 0) >> (12 + 2 * block) & 3) << 4 | u16::from(field(at(2, 0), 4 * block, 4));
    (half(0, 0) * f64::from(s) * step, -half(0, 4) * f64::from(t), -extra / step)
}

/// The scale, addend and zero point of a weight. `row` counts through all experts.
fn entry(packed: &Packed, row: u32, column: u32) -> (f64, f64, f64) {
    let (record, slot) = (packed.record, Record::slot(row % 64));
    let middle = f64::from(1 << (packed.format.coding.bits - 1));
    if record.float_bytes == 0 || packed.format.scaling == Scaling::Channels {
        return (1.0, 0.0, middle);
    }
    let groups = record.groups(packed.steps * packed.format.step_k());
    let bytes =
        &packed.records[((row / 64 * groups + (column >> record.group_shift)) * record.bytes()) as usize..];
    if let Scaling::SubBlocks(kind) = packed.format.scaling {
        return k_quant_entry(packed, kind, bytes, [row % 64, column % KQuant::RECORD_COLUMNS]);
    }
    if packed.format.scaling == Scaling::BlockPairs {
        let byte = bytes[(2 * slot + (column >> (record.group_shift - 1)) % 2) as usize];
        let mx = 2f64.powi(i32::from(byte) - 253);
        let nv = f64::from(f16::from_bits(u16::from(byte) << 7)) / 16384.0;
        return (if packed.format == MXFP4 { mx } else { nv }, 0.0, middle);
    }
    let float = |offset: u32| {
        let bytes = &bytes[(offset + slot * record.float_bytes) as usize..];
        let value = match record.float_bytes {
            2 => f16::from_le_bytes(bytes[..2].try_into().unwrap()).to_f32(),
            _ => f32::from_le_bytes(bytes[..4].try_into().unwrap()),
        };
        assert!(!record.exact_in_bf16 || value.to_bits() as u16 == 0);
        assert!(packed.format == FP8 || value.abs() < 128.0, "{value} could overflow f16");
        f64::from(value)
    };
    let addend = if record.has_addends { float(record.addends_offset()) } else { 0.0 };
    let point = record.has_zero_points.then(|| bytes[(record.zero_points_offset() + slot) as usize]);
    (float(0), addend, point.map_or(middle, f64::from))
}

fn weight(packed: &Packed, row: u32, column: u32) -> f64 {
    let (format, r, c) = (packed.format, row % 64, column % packed.format.step_k());
    let step = &packed.codes[(row / 64 * format.tile_bytes(packed.steps)
        + column / format.step_k() * format.step_bytes()) as usize..];
    let code = |c| field(step, format.bit(r, c), format.coding.bits);
    let e4m3 = |c| f64::from(E4m3::from_bits(code(c)).to_f32());
    let two_bytes = || step[format.bit(r, c) as usize / 8..][..2].try_into().unwrap();
    let (scale, addend, zero_point) = entry(packed, row, column);
    let value = match format {
        INT4 | INT8 | W4A8 => f64::from(code(c)) - zero_point,
        _ if matches!(format.scaling, Scaling::SubBlocks(_)) => f64::from(code(c)) - zero_point,
        W8A8 => f64::from(code(c) as i8),
        PLAIN_F16 => f16::from_le_bytes(two_bytes()).into(),
        PLAIN_BF16 => bf16::from_le_bytes(two_bytes()).into(),
        MXFP4 | NVFP4 => {
            let bit = format.bit(r, c);
            let word = u32::from_le_bytes(step[bit as usize / 32 * 4..][..4].try_into().unwrap());
            let bits = e2m1_pair(word, bit % 16 / 4) >> (bit & 16) << 16;
            f64::from(f32::from_bits(bits)) * 2f64.powi(126)
        }
        TERNARY => [0.0, 1.0, -2.0, -1.0][usize::from(code(c))],
        FP8 | FP8_A16 => e4m3(c),
        SPARSE_FP8 => {
            let nibble = u32::from(field(step, sparse_metadata_bit(r, c / 4 * 4), 4));
            assert!([4, 8, 9, 12, 13, 14].contains(&nibble), "invalid metadata {nibble}");
            let slot = [nibble & 3, nibble >> 2].iter().position(|&place| place == c % 4);
            slot.map_or(0.0, |slot| e4m3(c / 4 * 2 + slot as u32))
        }
        other => panic!("this test cannot read {} back", other.name),
    };
    (value * scale + addend) * f64::from(packed.channels[row as usize].scale)
}

fn check(up: &[Weights], gate: Option<&[Weights]>) -> Packed {
    let packed = pack(up, gate).unwrap();
    let (rows, padded_k) = (packed.row_tiles * 64, packed.steps * packed.format.step_k());
    for row in 0..packed.experts * rows {
        for column in 0..padded_k {
            assert!(weight(&packed, row, column).is_finite());
            let scale = |row: u32| entry(&packed, row, column).0;
            let is_padding = packed.channels[row as usize].scale == 0.0 && scale(row) == 0.0;
            let shared = scale(row) == scale(row / 128 * 128 + (row & 8));
            assert!(shared || is_padding || !packed.record.uniform_scales);
        }
    }
    let gather = packed.gather.clone().unwrap_or_else(|| (0..packed.k).collect());
    let mut used: Vec<u32> = gather.iter().copied().filter(|&column| column != PADDING).collect();
    used.sort_unstable();
    assert!(used.into_iter().eq(0..up[0].k() as u32) && gather.len() == packed.k as usize);

    let parts = up.iter().enumerate().map(|up| (up, false));
    for ((expert, weights), is_gate) in
        parts.chain(gate.unwrap_or(&[]).iter().enumerate().map(|gate| (gate, true)))
    {
        for channel in 0..packed.n {
            let row = expert as u32 * rows + if packed.gated { gated_row(channel, is_gate) } else { channel };
            let logical = weights.dequantize_row(channel as usize);
            for (at, &column) in (0..).zip(&gather).filter(|pair| *pair.1 != PADDING) {
                assert_eq!(
                    weight(&packed, row, at),
                    logical[column as usize],
                    "row {channel}, column {column}"
                );
                if let Weights::Int(int) = weights {
                    let factor = packed.act_scale.as_ref().map(|factors| factors[at as usize]);
                    assert_eq!(factor, int.act_scale().map(|factors| factors[column as usize]));
                }
            }
            assert_eq!(
                packed.channels[row as usize].bias,
                weights.bias().map_or(0.0, |bias| bias[channel as usize])
            );
        }
    }
    packed
}

proptest! {
    #![proptest_config(seeded(200))]
    #[test]
    fn packing_loses_nothing(spec in specs()) {
        let case = Case::generate(&spec).unwrap();
        check(&case.weights, case.gate.as_deref());
    }
}

fn int4(groups: Groups, k: usize, size: f32) -> Weights {
    let values: Vec<u8> = (0..3 * k).map(|at| (at * 7 % 16) as u8).collect();
    let scales = (0..3 * groups.count(k)).map(|at| size * (at + 1) as f32).collect();
    IntWeights::new(lowbit_formats::Codes::from_unsigned(4, [3, k], &values).unwrap(), groups, scales)
        .unwrap()
        .into()
}

#[test]
fn any_groups_can_be_packed() {
    for (size, gathered) in [(16, true), (48, true), (96, false), (256, false)] {
        assert_eq!(check(&[int4(Groups::Size(size), 600, 1.0)], None).gather.is_some(), gathered);
    }
    let ragged = Groups::Indexed { count: 9, index: (0..300).map(|column| column * column % 7).collect() };
    check(&[int4(ragged, 300, 1.0)], None);
}

#[test]
fn tiny_and_huge_scales_are_kept() {
    for size in [0.0, 1e-40, 1e-23, 1e30] {
        check(&[int4(Groups::Size(32), 100, size)], None);
    }
}

#[test]
fn ordinary_layers_get_the_fastest_records_and_little_overhead() {
    let plain =
        PlainWeights::new([128, 512], (0..128 * 512).map(|at| (at as f32).sin() / 50.0).collect::<Vec<_>>());
    let packed = check(&[quantize(&plain.unwrap(), Scheme::Int4, None).unwrap()], None);
    assert!(packed.record.exact_in_bf16 && packed.record.float_bytes == 2);
    assert_eq!((packed.codes.len(), packed.records.len()), (128 * 512 / 2, 128 * 4 * 3));

    let mut spec = Spec::new(Op::Fp8, [1, 133, 300], Data::Real, 0);
    spec.weight_scales = Granularity::Block;
    assert!(check(&Case::generate(&spec).unwrap().weights, None).record.uniform_scales);
}

#[test]
fn scales_are_uniform_only_if_two_row_tiles_share_them() {
    let is_uniform = |height: usize| {
        let grid: Vec<f32> = (1..=256 / height).map(|block| block as f32).collect();
        let scales = Fp8Scales::from_blocks([256, 256], [height, 256], &grid).unwrap();
        let weights = Fp8Weights::new([256, 256], vec![E4m3::from_f32(1.0); 256 * 256], scales).unwrap();
        check(&[weights.into()], None).record.uniform_scales
    };
    assert_eq!([64, 128].map(is_uniform), [false, true]);
}

#[test]
fn f32_weights_are_refused() {
    assert_refused(
        pack(&[PlainWeights::new([1, 1], vec![1f32]).unwrap().into()], None),
        "quantise them first",
    );
}
