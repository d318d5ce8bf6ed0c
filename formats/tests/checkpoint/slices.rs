//! A rank that reads only its slice gets what slicing the whole layer gives.

use lowbit_formats::checkpoint::{Checkpoint, Dtype};
use lowbit_formats::quantize::{Scheme, quantize};
use lowbit_formats::{Slice, Weights};

use crate::model::{LAYER, Tensor, assert_error, check_slices};
use crate::samples::{WHOLE, bytes, every_variant, int4};

#[test]
fn every_variant_gives_the_wholes_slices() {
    for (case, _, model) in every_variant(40) {
        let folder = model.save();
        check_slices(&Checkpoint::open(folder.path()).unwrap(), LAYER, case);
    }
}

#[test]
fn a_slice_whose_zero_points_are_all_in_the_middle_still_has_them() {
    let points = Tensor::integers(Dtype::I8, &[16, 1], (0..16).map(|row| i64::from(row == 15)));
    let folder = int4([16, 32], 32).with_unpacked_zero_points().with("weight_zero_point", points).save();
    check_slices(&Checkpoint::open(folder.path()).unwrap(), LAYER, "one odd zero point");
}

#[test]
fn factors_for_x_are_cut_with_the_columns() {
    let factors = Tensor::floats(Dtype::F32, &[64], &Vec::from_iter((1..=64u8).map(f32::from)));
    let layer = int4([16, 64], 32).awq();
    let folder = layer.clone().and("mlp.fc2", &layer).beside("mlp.act.scales", factors).save();
    check_slices(&Checkpoint::open(folder.path()).unwrap(), "mlp.fc2", "a scaled activation");
}

#[test]
fn damage_shows_only_in_its_own_slice_and_at_its_place_in_the_file() {
    let nan = |weight: &mut Tensor| weight.bytes[11 * 64 + 40] = 0x7f;
    let folder = bytes([16, 64], [1, WHOLE]).float_quantized().edit("weight", nan).save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for (sound, damaged) in [(Slice::N(0..8), Slice::N(8..16)), (Slice::K(0..32), Slice::K(32..64))] {
        checkpoint.linear_slice(LAYER, &sound).unwrap();
        assert_error(checkpoint.linear_slice(LAYER, &damaged), &["row 11", "column 40"]);
    }
}

#[test]
fn a_quantised_slice_has_the_codes_and_scales_of_the_whole() {
    let folder = bytes([256, 296], [1, 8]).plain(Dtype::BF16).with_bias().save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let Weights::Plain(plain) = checkpoint.linear(LAYER).unwrap() else { panic!("it is quantised") };
    let grouped = [(Scheme::Int4, Some(32)), (Scheme::Int8, Some(64)), (Scheme::Fp8, Some(128))];
    for (scheme, group_size) in Scheme::ALL.iter().map(|&scheme| (scheme, None)).chain(grouped) {
        let whole = quantize(&plain, scheme, group_size).unwrap();
        let ranges = [0..128, 128..256, 32..96, 64..128, 8..24].into_iter();
        for slice in ranges.clone().map(Slice::N).chain(ranges.map(Slice::K)).chain([Slice::K(256..296)]) {
            let part = checkpoint.quantized_slice(LAYER, &slice, scheme, group_size);
            assert!(part == whole.sliced(&slice), "{scheme} in groups of {group_size:?}: {slice:?}");
        }
    }
}
