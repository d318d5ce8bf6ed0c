//! int4 without zero points.

use lowbit_formats::quantize::{int4_symmetric, relative_error};
use lowbit_formats::{Groups, PlainWeights};
use rand::{Rng, SeedableRng};

#[test]
fn all_16_codes_are_used() {
    let steps: Vec<f32> = (-8..8).map(|step| step as f32 / 4.0).collect();
    let original = PlainWeights::new([1, 16], steps).unwrap();
    let exact = int4_symmetric(&original, Groups::PerChannel).unwrap();
    assert_eq!((exact.scales(), exact.zero_points()), (&[0.25][..], None));
    assert_eq!(relative_error(&original, &exact.into()), 0.0);
}

#[test]
fn any_groups_have_no_zero_points() {
    let mut rng = rand::rngs::SmallRng::seed_from_u64(3);
    let bell = (0..64 * 300).map(|_| ((0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0) * 0.02);
    let original = PlainWeights::new([64, 300], bell.collect::<Vec<_>>()).unwrap();
    let interleaved = Groups::Indexed { count: 3, index: (0..300).map(|column| column % 3).collect() };
    for groups in [Groups::PerChannel, Groups::Size(128), interleaved] {
        let weights = int4_symmetric(&original, groups.clone()).unwrap();
        assert_eq!((weights.groups(), weights.zero_points()), (&groups, None));
        // 16 steps over about three deviations each way, and an error of a step over sqrt(12).
        assert!(relative_error(&original, &weights.into()) < 0.115);
    }
}
